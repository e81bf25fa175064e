import { randomUUID } from 'node:crypto';

// Node 20 has no JSON.rawJSON, so such a part goes in as an unguessable string and is put in its place afterwards.
const placeholder = randomUUID();
let deferred: Deferred[] = [];
const pieceLength = 4096;

/** A part that writes its own JSON text. */
abstract class Deferred {
  abstract pieces(): Iterable<string>;

  toJSON(): string {
    deferred.push(this);
    return placeholder;
  }
}

/** JSON text that is written as it is: with its floats, its key order and its 64-bit integers. */
export class RawJson extends Deferred {
  constructor(readonly text: string) {
    super();
  }

  pieces(): string[] {
    return [this.text];
  }
}

/** JSON text that is made only as it is written. */
export class LazyText extends Deferred {
  constructor(readonly pieces: () => Iterable<string>) {
    super();
  }
}

/** A list whose items are built only as they are written, so that a huge reply never exists as a whole. */
export class LazyList<Source> extends Deferred {
  constructor(
    readonly sources: readonly Source[],
    private readonly build: (source: Source, index: number) => unknown,
  ) {
    super();
  }

  *pieces(): Generator<string> {
    let text = '[';
    for (const [index, source] of this.sources.entries()) {
      const pieces = jsonPieces(this.build(source, index));
      text += index > 0 ? ',' : '';
      // A piece for each small item would cost more than building it.
      for (const piece of pieces) {
        text += piece;
        if (text.length < pieceLength) continue;
        yield text;
        text = '';
      }
    }
    yield `${text}]`;
  }
}

/** The JSON text of a value, in pieces. */
export function jsonPieces(value: unknown): Iterable<string> {
  deferred = [];
  const json = JSON.stringify(value);
  return deferred.length === 0 ? [json] : interleave(json.split(`"${placeholder}"`), deferred.splice(0));
}

function* interleave(texts: string[], parts: Deferred[]): Generator<string> {
  for (const [index, text] of texts.entries()) {
    yield text;
    yield* parts[index]?.pieces() ?? [];
  }
}

export function stringifyJson(value: unknown): string {
  let json = '';
  for (const piece of jsonPieces(value)) json += piece;
  return json;
}

let postponed: Postponed | undefined;

/** Long lists that wait to be written, while texts that hold their places are put together. */
export class Postponed {
  private readonly lists = new Map<number, Deferred>();
  private count = 0;

  /** Within `build`, `stringifyLater` leaves its long lists to this. */
  collect(build: () => string): string {
    postponed = this;
    try {
      return build();
    } finally {
      postponed = undefined;
    }
  }

  /** A text that was collected, with its lists. */
  pieces(text: string): Generator<string> | string {
    if (this.lists.size === 0 || !text.includes(placeholder)) return text;
    const parts = text.split(placeholder);
    const keys = parts.filter((_, at) => at % 2 === 1).map(Number);
    const lists = keys.map((key) => this.lists.get(key) as Deferred);
    for (const key of keys) this.lists.delete(key);
    return interleave(
      parts.filter((_, at) => at % 2 === 0),
      lists,
    );
  }

  hold(part: Deferred): string {
    this.lists.set(++this.count, part);
    return `${placeholder}${this.count}${placeholder}`;
  }
}

/** As `stringifyJson`, unless a `Postponed` is collecting. */
export function stringifyLater(value: unknown): string {
  deferred = [];
  const json = JSON.stringify(value);
  if (deferred.length === 0) return json;
  const parts = deferred.splice(0);
  let next = 0;
  return json.replaceAll(`"${placeholder}"`, () => {
    const part = parts[next++] as Deferred;
    return postponed && part instanceof LazyList && part.sources.length > 32
      ? postponed.hold(part)
      : [...part.pieces()].join('');
  });
}

/** The next `length` characters or so, or the empty text at the end. */
export function takeChunk(pieces: Iterator<string>, length: number): string {
  let chunk = '';
  for (let piece = pieces.next(); !piece.done; piece = pieces.next()) {
    chunk += piece.value;
    if (chunk.length >= length) break;
  }
  return chunk;
}

/** Serializes now, so that the result can be used many times. */
export function toRawJson(value: unknown): RawJson {
  return new RawJson(stringifyJson(value));
}
