import { randomUUID } from 'node:crypto';

// Node 20 has no JSON.rawJSON, so such a part goes in as an unguessable string and is put in its place afterwards.
const placeholder = randomUUID();
let deferred: Deferred[] = [];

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

/** A list whose items are built only as they are written, so that a huge reply never exists as a whole. */
export class LazyList<Source> extends Deferred {
  constructor(
    private readonly sources: readonly Source[],
    private readonly build: (source: Source, index: number) => unknown,
  ) {
    super();
  }

  *pieces(): Generator<string> {
    yield '[';
    for (const [index, source] of this.sources.entries()) {
      if (index > 0) yield ',';
      yield* jsonPieces(this.build(source, index));
    }
    yield ']';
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

/** Serializes now, so that the result can be used many times. */
export function toRawJson(value: unknown): RawJson {
  return new RawJson(stringifyJson(value));
}
