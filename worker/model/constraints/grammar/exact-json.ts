// JSON.parse rounds large integers and moves integer-like keys to the front. Either would change what a grammar allows.
import { type Node, parseTree } from 'jsonc-parser';

/** Integers beyond 2^53 become bigints, and objects keep their keys as written. */
export function parseExact(text: string): unknown {
  // The tree's parser forgives errors.
  JSON.parse(text);
  const read = ({ type, children = [], value, offset, length }: Node): unknown => {
    if (type === 'array') return children.map(read);
    if (type === 'object') return orderedObject(children.map((member) => member.children?.map(read) as Entry));
    if (type !== 'number' || Number.isSafeInteger(value)) return value;
    const written = text.slice(offset, offset + length);
    return /^-?\d+$/.test(written) ? BigInt(written) : value;
  };
  return read(parseTree(text) as Node);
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
