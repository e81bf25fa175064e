// Finds blocks by their tokens. It is a tree: a block hangs under the full block before it, or under its cache salt.
// Tokens themselves are compared, so a hit is never a collision, and part of a block can be a hit too.

/** A cache salt, or a block's number. */
export type Parent = string | number;

interface Entry {
  block: number;
  parent: Parent;
  tokens: number[];
}

export function commonLength(a: number[], b: number[]): number {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

export class PrefixIndex {
  /** Each parent's children in dictionary order, where the best match for any tokens is next to their place. */
  private readonly children = new Map<Parent, Entry[]>();
  private readonly entries = new Map<number, Entry>();

  constructor(private readonly blockSize: number) {}

  has(block: number): boolean {
    return this.entries.has(block);
  }

  /** How many of a block's tokens are listed. */
  lengthOf(block: number): number {
    return this.entries.get(block)?.tokens.length ?? 0;
  }

  /** Whether blocks can hang under it. */
  isParent(parent: Parent): boolean {
    return typeof parent === 'string' || this.lengthOf(parent) === this.blockSize;
  }

  /** The blocks whose parent is gone. There should be none. */
  orphans(): number[] {
    return [...this.entries.values()].flatMap(({ block, parent }) => (this.isParent(parent) ? [] : block));
  }

  /** The child that starts with the most of `tokens`, if any starts with the first. */
  find(parent: Parent, tokens: number[]): { block: number; length: number } | undefined {
    const children = this.children.get(parent) ?? [];
    const place = placeOf(children, tokens);
    let best: { block: number; length: number } | undefined;
    for (const { block, tokens: own } of children.slice(Math.max(place - 1, 0), place + 1)) {
      const length = commonLength(own, tokens);
      if (length > (best?.length ?? 0)) best = { block, length };
    }
    return best;
  }

  /** No other child of this parent may have the same tokens. */
  add(block: number, parent: Parent, tokens: number[]): void {
    this.delete(block);
    const entry = { block, parent, tokens };
    const children = this.children.get(parent) ?? [];
    children.splice(placeOf(children, tokens), 0, entry);
    this.children.set(parent, children);
    this.entries.set(block, entry);
  }

  /** The block must be a leaf. */
  delete(block: number): void {
    const entry = this.entries.get(block);
    if (!entry) return;
    if (this.children.has(block)) throw new Error(`Block ${block} left the index before the blocks that follow it.`);
    const children = this.children.get(entry.parent) as Entry[];
    children.splice(placeOf(children, entry.tokens), 1);
    if (children.length === 0) this.children.delete(entry.parent);
    this.entries.delete(block);
  }

  clear(): void {
    this.children.clear();
    this.entries.clear();
  }
}

/** How many entries come before `tokens`. */
function placeOf(entries: Entry[], tokens: number[]): number {
  let low = 0;
  let high = entries.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    const own = (entries[middle] as Entry).tokens;
    const at = commonLength(own, tokens);
    if ((own[at] ?? -1) < (tokens[at] ?? -1)) low = middle + 1;
    else high = middle;
  }
  return low;
}
