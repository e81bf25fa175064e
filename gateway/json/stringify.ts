import { randomUUID } from 'node:crypto';

// Node 20 has no JSON.rawJSON, so raw text goes in as an unguessable string and is put in its place afterwards.
const placeholder = randomUUID();
let pending: string[] = [];

/** JSON text that `stringifyJson` writes as it is: with its floats, its key order and its 64-bit integers. */
export class RawJson {
  constructor(readonly text: string) {}

  toJSON(): string {
    pending.push(this.text);
    return placeholder;
  }
}

export function stringifyJson(value: unknown): string {
  pending = [];
  const json = JSON.stringify(value);
  if (pending.length === 0) return json;
  const texts = pending.values();
  pending = [];
  return json.replaceAll(`"${placeholder}"`, () => texts.next().value as string);
}

/** Serializes now, so that the result can be used many times. */
export function toRawJson(value: unknown): RawJson {
  return new RawJson(stringifyJson(value));
}
