// Knows which tokens each block of the KV cache holds, and who uses it. It touches no tensor.
//
// A block is held by tables, or idle (in the index, for whoever needs that prefix next), or empty. Whoever holds a block
// holds all before it, and lets go of the last one first. So the idle block that was used longest ago is always a leaf.

import type { BlockCopy } from '../../devices/device.js';
import { spareBlocks } from '../../model/decoder/feeds.js';
import { Queue } from '../queue.js';
import { type Parent, PrefixIndex } from './prefix-index.js';

export interface Text {
  tokens(start: number, end: number): number[];
}

/** The longest start of a text that the cache has. It holds until the cache next changes. */
export interface Match {
  text: Text;
  salt: string;
  length: number;
  /** The blocks that match in full. */
  whole: number[];
  /** A block that starts with the rest of the match. */
  partial?: number;
}

/** One sequence's blocks. Only the cache changes it. */
export interface Table {
  readonly text: Text;
  readonly blocks: number[];
  /** How many tokens have their keys and values in the blocks. */
  length: number;
  /** Undefined if what the table holds may serve nobody else. */
  salt?: string;
  /** How many of its first blocks are full and in the index. */
  listed: number;
}

export class BlockCache {
  readonly #index = new PrefixIndex();
  readonly #tables = new Set<Table>();
  /** For each block that has ever been used, how many tables hold it. The others' memory stays untouched. */
  readonly #holders: number[] = [];
  readonly #releasedAt: number[] = [];
  readonly #idle = new Queue<number>((a, b) => (this.#releasedAt[a] as number) < (this.#releasedAt[b] as number));
  readonly #empty: number[] = [];
  readonly #copies: BlockCopy[] = [];
  #clock = 0;

  constructor(
    readonly blocks: number,
    readonly blockSize: number,
  ) {}

  /** How many blocks no table holds. */
  get available(): number {
    return this.blocks - this.#holders.length + this.#empty.length + this.#idle.size;
  }

  blocksFor(tokens: number): number {
    return Math.ceil(tokens / this.blockSize);
  }

  /** Looks for the first `limit` tokens at most. */
  match(text: Text, salt: string, limit: number): Match {
    const match: Match = { text, salt, length: 0, whole: [] };
    while (match.length < limit) {
      const tokens = text.tokens(match.length, Math.min(match.length + this.blockSize, limit));
      const found = this.#index.find(match.whole.at(-1) ?? salt, tokens);
      match.length += found?.length ?? 0;
      if (found?.length !== this.blockSize) return { ...match, partial: found?.block };
      match.whole.push(found.block);
    }
    return match;
  }

  /** How many available blocks a table of this match would take, with room for `tokens`. */
  cost({ whole }: Match, tokens: number): number {
    return this.blocksFor(tokens) - whole.filter((block) => this.#holders[block]).length;
  }

  /** A table that starts with the match. Its cost must be available. */
  open({ text, salt, length, whole, partial }: Match): Table {
    const table: Table = { text, salt, length, blocks: [...whole], listed: whole.length };
    for (const block of whole) this.#hold(block);
    this.#tables.add(table);
    if (partial === undefined) return table;
    // The table is about to write into its last block, so that must be its own.
    const continues = !this.#holders[partial] && this.#index.lengthOf(partial) === length % this.blockSize;
    const own = continues ? this.#hold(partial) : this.#take();
    if (own !== partial) this.#copies.push({ from: partial, to: own });
    table.blocks.push(own);
    return table;
  }

  /** Makes room for `tokens` in all, or returns false and changes nothing. */
  reserve({ blocks }: Table, tokens: number): boolean {
    const missing = this.blocksFor(tokens) - blocks.length;
    if (missing > this.available) return false;
    for (let count = 0; count < missing; count++) blocks.push(this.#take());
    return true;
  }

  /** The copies that must be made, in this order, before the model next runs. */
  takeCopies(): BlockCopy[] {
    return this.#copies.splice(0);
  }

  /** Notes that the table now has `length` tokens, and offers its full blocks to others. */
  advance(table: Table, length: number): void {
    table.length = length;
    while (table.salt !== undefined && (table.listed + 1) * this.blockSize <= length) {
      const [own, twin] = [table.blocks[table.listed] as number, this.#offer(table)];
      if (twin !== undefined) {
        table.blocks[table.listed] = this.#hold(twin);
        this.#index.delete(own);
        this.#letGo(own);
      }
      table.listed++;
    }
  }

  /** Offers what the table has in its last block too. */
  offerRest(table: Table): void {
    if (table.salt !== undefined && table.length > table.listed * this.blockSize) this.#offer(table);
  }

  /** What the table holds stays as a prefix, until its blocks are needed. */
  release(table: Table): void {
    this.offerRest(table);
    for (const block of table.blocks.toReversed()) this.#letGo(block);
    this.#tables.delete(table);
  }

  /** Forgets every prefix. Open tables go on with what they have, but nothing of theirs will ever serve as one. */
  flush(): void {
    this.#index.clear();
    for (const table of this.#tables) this.withhold(table);
    for (let block = this.#idle.first(); block !== undefined; block = this.#idle.first()) {
      this.#idle.delete(block);
      this.#empty.push(block);
    }
  }

  /** Nothing more of the table will serve as a prefix. */
  withhold(table: Table): void {
    table.salt = undefined;
  }

  /** Has the blocks that only this table holds zeroed. It must be released next, and after a flush. */
  erase({ blocks }: Table): void {
    const { blank } = spareBlocks(this.blocks);
    for (const block of blocks) if (this.#holders[block] === 1) this.#copies.push({ from: blank, to: block });
  }

  /** Counts everything again, and throws if a block is lost or is in two places. */
  audit(): void {
    const expect = (condition: boolean, block: number, fault: string) => {
      if (!condition) throw new Error(`The KV cache's counts are wrong: block ${block} ${fault}.`);
    };
    const holders = this.#holders.map(() => 0);
    const empty = new Set(this.#empty);
    for (const { blocks } of this.#tables) for (const block of blocks) holders[block] = (holders[block] as number) + 1;
    for (const [block, count] of holders.entries()) {
      expect(count === this.#holders[block], block, `has ${count} holders, not ${this.#holders[block]}`);
      const places = Number(count > 0) + Number(this.#idle.has(block)) + Number(empty.has(block));
      expect(places === 1, block, `is in ${places} places`);
      const parent = this.#index.parentOf(block);
      expect(count > 0 || this.#idle.has(block) === (parent !== undefined), block, 'is listed and empty, or neither');
      expect(typeof parent !== 'number' || this.#index.lengthOf(parent) === this.blockSize, block, 'has no parent');
    }
    expect(empty.size === this.#empty.length, this.#empty[0] as number, 'or another is empty twice');
  }

  /** Lists the table's first block that is not yet listed in full, or returns another that has all its tokens. */
  #offer({ text, blocks, listed, length, salt }: Table): number | undefined {
    const parent = (blocks[listed - 1] ?? salt) as Parent;
    const tokens = text.tokens(listed * this.blockSize, Math.min((listed + 1) * this.blockSize, length));
    const found = this.#index.find(parent, tokens);
    if (found?.length === tokens.length) return found.block;
    this.#index.add(blocks[listed] as number, parent, tokens);
    return undefined;
  }

  /** An empty block if there is one, and otherwise the idle one that was used longest ago. */
  #take(): number {
    const unused = this.#holders.length < this.blocks ? this.#holders.length : undefined;
    const block = this.#empty.pop() ?? unused ?? (this.#idle.first() as number);
    this.#index.delete(block);
    return this.#hold(block);
  }

  #hold(block: number): number {
    this.#idle.delete(block);
    this.#holders[block] = (this.#holders[block] ?? 0) + 1;
    return block;
  }

  #letGo(block: number): void {
    this.#holders[block] = (this.#holders[block] as number) - 1;
    if (this.#holders[block] > 0) return;
    this.#releasedAt[block] = ++this.#clock;
    if (this.#index.lengthOf(block) > 0) this.#idle.add(block);
    else this.#empty.push(block);
  }
}
