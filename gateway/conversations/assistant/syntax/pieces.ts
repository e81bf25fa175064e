// A call is described as a row of pieces. Each piece knows how to read itself, and what a grammar allows in its place.
import type { Tool } from '../../../resources/text/conversation.js';
import { optional, regex, type Shape } from './shapes.js';
import type { Reading, TextCursor } from './text-cursor.js';

/** A call while it is being read. */
export interface Draft {
  name: string;
  /** The ID that the model wrote, if any. */
  id: string | undefined;
  /** The tool of that name, if there is one. */
  readonly tool: Tool | undefined;
  /** Whether a grammar holds, so that there are no slips to look for. */
  readonly enforced: boolean;
  /** Adds to the JSON text of the arguments. The name and the ID must be known. */
  write(text: string): void;
}

export interface Piece {
  /** False if the text is no call. */
  read(input: TextCursor, call: Draft): Reading<boolean>;
  shapes(tool: Tool): (Shape | string)[];
  /** The fixed texts that it reads. Special tokens in them must reach the parser. */
  markers: string[];
}

/** A string stands for itself. A grammar has its white space as it is, and the parser takes any or none. */
export type Syntax = (Piece | string)[];

const wordsOf = (text: string) => text.match(/\S+/g) ?? [];

export function* readAll(syntax: Syntax, input: TextCursor, call: Draft): Reading<boolean> {
  for (const piece of syntax) {
    if (!(yield* typeof piece === 'string' ? readWords(piece, input) : piece.read(input, call))) return false;
  }
  return true;
}

export function* readWords(text: string, input: TextCursor): Reading<boolean> {
  for (const word of wordsOf(text)) if (!(yield* input.eat(word))) return false;
  return true;
}

export const shapesOf = (syntax: Syntax, tool: Tool) =>
  syntax.flatMap((piece) => (typeof piece === 'string' ? piece : piece.shapes(tool)));

export const markersOf = (syntax: Syntax) =>
  syntax.flatMap((piece) => (typeof piece === 'string' ? piece : piece.markers));

/** Text that a grammar has, and that a model may leave out or replace by one of `others`. */
export function usually(text: string, ...others: string[]): Piece {
  const markers = [text, ...others].map((each) => each.trim()).filter(Boolean);
  return {
    *read(input) {
      yield* input.eat(...markers);
      return true;
    },
    shapes: () => [text],
    markers,
  };
}

/** Text that a model may add, and that a grammar does not have. */
export const sometimes = (...texts: string[]) => usually('', ...texts);

/** Templates of one format differ on whether a newline follows a call. A model must be free to end after it. */
export const lineEnd: Piece = { ...sometimes(), shapes: () => [optional('\n')] };

/** A call's last marker. It may be missing at the end of the output, or before one of `followers`. */
export function closing(text: string, ...followers: string[]): Piece {
  const marker = text.trim();
  return {
    *read(input) {
      return Boolean(
        (yield* input.eat(marker)) || (yield* input.peek(...followers)) || (yield* input.endsWithin(marker)),
      );
    },
    shapes: () => [text],
    markers: [marker],
  };
}

export const name: Piece = {
  *read(input, call) {
    yield* input.span(/^\s+/);
    call.name = yield* input.span(/^[^\s<>[\](){}"',]+/);
    return call.name !== '';
  },
  shapes: (tool) => [tool.name],
  markers: [],
};

/** An ID that the model writes after `marker`. */
export function writtenId(marker: string, pattern: string): Piece {
  const whole = new RegExp(`^${pattern}$`);
  return {
    *read(input, call) {
      const id = (yield* input.eat(marker)) && (yield* input.span(/^[\w-]+/));
      if (id && whole.test(id)) call.id = id;
      return true;
    },
    shapes: () => [marker, regex(pattern)],
    markers: [marker],
  };
}
