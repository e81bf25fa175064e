import { type JSONPath, type Node, parseTree } from 'jsonc-parser';
import { ApiError } from '../errors.js';
import { limits } from '../limits.js';
import { RawJson } from './stringify.js';

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

/**
 * JSON from a client. JSON.parse turns 1.0 into 1, reorders integer-like keys and rounds large integers, and each of
 * those changes a prompt or a sample. So `value` holds integers beyond 2^53 as bigints, and `source` gives any part as
 * it was written. The slower parse that this takes is done only for a document that needs it.
 */
export class JsonDocument {
  readonly value: unknown;
  private tree: Node | undefined;
  private readonly members = new Map<Node, Map<string, Node>>();
  private values = 0;

  /** `name` is what errors call the document. */
  constructor(
    readonly text: string,
    private readonly name: string,
  ) {
    try {
      this.value = JSON.parse(text);
    } catch (error) {
      throw new ApiError('invalid', `${name} is not valid JSON: ${(error as Error).message}`);
    }
    const rounded: [Record<string | number, unknown>, JSONPath][] = [];
    this.inspect(this.value, [], rounded);
    for (const [holder, path] of rounded) {
      const written = this.source(path)?.text ?? '';
      if (/^-?\d{1,40}$/.test(written)) holder[path.at(-1) as string | number] = BigInt(written);
    }
  }

  /** The value at `path`, before validation has dropped nulls and unknown fields. */
  at(path: JSONPath): unknown {
    return path.reduce((value, key) => (value as Record<string | number, unknown> | undefined)?.[key], this.value);
  }

  /** The value at `path` as it was written, on one line. Undefined if it is absent or null. */
  source(path: JSONPath): RawJson | undefined {
    this.tree ??= parseTree(this.text) as Node;
    const node = path.reduce((parent: Node | undefined, key) => parent && this.child(parent, key), this.tree);
    if (!node || node.type === 'null') return undefined;
    return new RawJson(this.text.slice(node.offset, node.offset + node.length).replace(/[\r\n]/g, ''));
  }

  /** Of two equal keys the last counts, as it does in `value`. */
  private child(parent: Node, key: string | number): Node | undefined {
    if (parent.type !== 'object') return parent.children?.[key as number];
    let members = this.members.get(parent);
    if (!members) {
      const pairs = (parent.children as Node[]).map((property) => property.children as [Node, Node]);
      members = new Map(pairs.map(([name, value]) => [name.value, value]));
      this.members.set(parent, members);
    }
    return members.get(key as string);
  }

  private inspect(value: unknown, path: JSONPath, rounded: [object, JSONPath][]): void {
    if (++this.values > limits.jsonValues) {
      throw new ApiError('invalid', `${this.name} holds more than ${limits.jsonValues} JSON values besides numbers`);
    }
    if (typeof value !== 'object' || value === null) return;
    if (path.length >= limits.jsonDepth) {
      throw new ApiError('invalid', `${this.name} is nested more than ${limits.jsonDepth} levels deep`);
    }
    for (const key of Array.isArray(value) ? value.keys() : Object.keys(value)) {
      const item = (value as Record<string | number, unknown>)[key];
      if (typeof item === 'number' && Math.abs(item) <= Number.MAX_SAFE_INTEGER) continue;
      path.push(key);
      if (typeof item === 'number') rounded.push([value, [...path]]);
      this.inspect(item, path, rounded);
      path.pop();
    }
  }
}
