import { ApiError } from '../errors.js';
import { limits } from '../limits.js';
import { type JsonPath, SourceIndex } from './source-index.js';
import { RawJson } from './stringify.js';

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

export const excesses = {
  items: `has a list that exceeds any context length; the limit is ${limits.listItems} items`,
  members: `has an object with more than ${limits.objectMembers} members`,
  values: `holds more than ${limits.jsonValues} JSON values besides lists' numbers`,
};

/**
 * JSON from a client. JSON.parse turns 1.0 into 1, reorders integer-like keys and rounds large integers, and each of
 * those changes a prompt or a sample. So `value` holds integers beyond 2^53 as bigints, and `source` gives any part as
 * it was written.
 */
export class JsonDocument {
  readonly value: unknown;
  private index: SourceIndex | undefined;
  private values = 0;

  /** `name` is what errors call the document. One that was parsed elsewhere is decoded only if its text is needed. */
  constructor(
    private written: string | { value: unknown; decode(): string },
    private readonly name: string,
  ) {
    try {
      this.value = typeof written === 'string' ? JSON.parse(written) : written.value;
    } catch (error) {
      throw new ApiError('invalid', `${name} is not valid JSON: ${(error as Error).message}`);
    }
    if (typeof written === 'string') this.inspect(this.value, []);
  }

  get text(): string {
    if (typeof this.written !== 'string') this.written = this.written.decode();
    return this.written;
  }

  /** The value at `path`, before validation has dropped nulls and unknown fields. */
  at(path: JsonPath): unknown {
    return path.reduce((value, key) => (value as Record<string | number, unknown> | undefined)?.[key], this.value);
  }

  /** The value at `path` as it was written, on one line. Undefined if it is absent or null. */
  source(path: JsonPath): RawJson | undefined {
    if ((this.at(path) ?? null) === null) return undefined;
    this.index ??= new SourceIndex(this.text);
    const written = this.index.find(path);
    return written === undefined ? undefined : new RawJson(written.replace(/[\r\n]/g, ''));
  }

  private inspect(value: unknown, path: JsonPath): void {
    if (typeof value !== 'object' || value === null) return;
    if (path.length >= limits.jsonDepth) this.refuse(`is nested more than ${limits.jsonDepth} levels deep`);
    const holder = value as Record<string | number, unknown>;
    const keys = Array.isArray(value) ? undefined : Object.keys(value);
    const { length } = keys ?? (value as unknown[]);
    if (length > limits.listItems) this.refuse(excesses.items);
    if (keys && length > limits.objectMembers && path.at(-1) !== 'logit_bias') this.refuse(excesses.members);
    for (let at = 0; at < length; at++) {
      const key = keys ? (keys[at] as string) : at;
      const item = holder[key];
      const exact = typeof item === 'number' && Math.abs(item) <= Number.MAX_SAFE_INTEGER;
      if (exact && !keys) continue;
      if (++this.values > limits.jsonValues) this.refuse(excesses.values);
      path.push(key);
      const written = typeof item === 'number' && !exact ? this.source(path)?.text : undefined;
      if (written && /^-?\d{1,40}$/.test(written)) holder[key] = BigInt(written);
      this.inspect(item, path);
      path.pop();
    }
  }

  private refuse(problem: string): never {
    throw new ApiError('invalid', `${this.name} ${problem}`);
  }
}
