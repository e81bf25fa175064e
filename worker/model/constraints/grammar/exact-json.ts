// JSON.parse rounds large integers and moves integer-like keys to the front. Either would change what a grammar allows.
import { readExactly } from '../../../../json/exact.js';

/** Integers beyond 2^53 become bigints, and objects keep their keys as written. */
export function parseExact(text: string): unknown {
  // Only this refuses what is not JSON.
  JSON.parse(text);
  const integer = (written: string) => (Number.isSafeInteger(Number(written)) ? Number(written) : BigInt(written));
  return readExactly<unknown>(text, { integer, object: orderedObject });
}

export function stringifyExact(value: unknown): string {
  if (typeof value === 'bigint') return String(value);
  if (typeof value !== 'object' || value === null) return JSON.stringify(value) ?? 'null';
  if (Array.isArray(value)) return `[${value.map(stringifyExact)}]`;
  const members = Object.entries(value).filter(([, member]) => member !== undefined);
  return `{${members.map(([key, member]) => `${JSON.stringify(key)}:${stringifyExact(member)}`)}}`;
}

type Entry = [string, unknown];

/** `Object.fromEntries`, but it lists its keys in the order given. It must not be changed, and a copy loses the order. */
export function orderedObject(entries: Entry[]): Record<string, unknown> {
  const object = Object.fromEntries(entries);
  const keys = [...new Set(entries.map(([key]) => key))];
  return keys.some((key) => /^\d+$/.test(key)) ? new Proxy(object, { ownKeys: () => keys }) : object;
}
