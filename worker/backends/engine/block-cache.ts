// Knows which tokens each block of the KV cache holds, and who uses it. It touches no tensor.
//
// A block is held by tables, or idle (in the index, for whoever needs that prefix next), or empty. Whoever holds a block
// holds all before it, and lets go of the last one first. So the idle block that is next to go is always a leaf.
//
// A hybrid's table has recurrent states too, and can start only at one of the state cache's snapshots.

import type { BlockCopy } from '../../devices/device.js';
import { spareBlocks } from '../../model/decoder/feeds.js';
import { expectCount, Pool } from './pool.js';
import { type Parent, PrefixIndex } from './prefix-index.js';
import { type Recurrence, type Snapshot, type SnapshotKind, StateCache } from './state-cache.js';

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
  /** How far the keys and values reach. Only a hybrid's match can be shorter, as it ends at its `snapshot`. */
  known: number;
  snapshot?: Snapshot;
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
  /** That of the match that it started with. */
  readonly known: number;
  /** A hybrid's states, unless they are lost. */
  recurrence?: Recurrence;
}

export class BlockCache {
  /** Only a hybrid has any. */
  readonly states?: StateCache;
  private readonly index: PrefixIndex;
  private readonly pool: Pool;
  private readonly tables = new Set<Table>();
  private readonly copies: BlockCopy[] = [];

  constructor(
    readonly blocks: number,
    readonly blockSize: number,
    states = 0,
  ) {
    if (states > 0) this.states = new StateCache(states);
    this.index = new PrefixIndex(blockSize);
    this.pool = new Pool('block', blocks, {
      has: (block) => this.index.has(block),
      delete: (block) => {
        this.index.delete(block);
        this.states?.forgetUnder(block);
      },
    });
  }

  /** How many blocks no table holds. */
  get available(): number {
    return this.pool.available;
  }

  /** How many blocks tables hold. A hybrid's states may run out first, and then it is their share of all blocks. */
  get used(): number {
    const { size = 1, available = 1 } = this.states ?? {};
    return Math.max(this.blocks - this.available, Math.ceil((this.blocks * (size - available)) / size));
  }

  blocksFor(tokens: number): number {
    return Math.ceil(tokens / this.blockSize);
  }

  /** Looks for the first `limit` tokens at most. */
  match(text: Text, salt: string, limit: number): Match {
    const match: Match = { text, salt, length: 0, known: 0, whole: [] };
    while (match.length < limit) {
      const tokens = text.tokens(match.length, Math.min(match.length + this.blockSize, limit));
      const found = this.index.find(match.whole.at(-1) ?? salt, tokens);
      match.length += found?.length ?? 0;
      if (found?.length !== this.blockSize) {
        match.partial = found?.block;
        break;
      }
      match.whole.push(found.block);
    }
    match.known = match.length;
    return this.states ? this.backToSnapshot(match, this.states) : match;
  }

  /** How many available blocks a table of this match would take, with room for `tokens`. */
  cost({ whole }: Match, tokens: number): number {
    return this.blocksFor(tokens) - whole.filter((block) => this.pool.holdersOf(block)).length;
  }

  /** A table that starts with the match. Its cost must be available, and for a hybrid a state. */
  open({ text, salt, length, whole, partial, known, snapshot }: Match): Table {
    const table: Table = { text, salt, length, blocks: [...whole], listed: whole.length, known };
    table.recurrence = this.states?.open(snapshot);
    for (const block of whole) this.pool.hold(block);
    this.tables.add(table);
    if (partial === undefined) return table;
    // The table is about to write into its last block, so that must be its own.
    const continues = !this.pool.holdersOf(partial) && this.index.lengthOf(partial) === length % this.blockSize;
    const own = continues ? this.pool.hold(partial) : this.pool.take();
    if (own !== partial) this.copies.push({ from: partial, to: own });
    table.blocks.push(own);
    return table;
  }

  /** Makes room for `tokens` in all, or returns false and changes nothing. */
  reserve({ blocks }: Table, tokens: number): boolean {
    const missing = this.blocksFor(tokens) - blocks.length;
    if (missing > this.available) return false;
    for (let count = 0; count < missing; count++) blocks.push(this.pool.take());
    return true;
  }

  /** The copies that must be made, in this order, before the model next runs. */
  takeCopies(): BlockCopy[] {
    return this.copies.splice(0);
  }

  /** Notes that the table now has `length` tokens, and offers its full blocks to others. */
  advance(table: Table, length: number): void {
    table.length = length;
    if (table.recurrence) this.states?.advance(table.recurrence);
    while (table.salt !== undefined && (table.listed + 1) * this.blockSize <= length) {
      const own = table.blocks[table.listed] as number;
      const twin = this.offer(table);
      if (twin !== undefined) {
        table.blocks[table.listed] = this.pool.hold(twin);
        this.index.delete(own);
        this.pool.letGo(own);
      }
      table.listed++;
    }
  }

  /** Offers what the table has in its last block too. */
  offerRest(table: Table): void {
    if (table.salt !== undefined && table.length > table.listed * this.blockSize) this.offer(table);
  }

  /** Leaves a snapshot of a hybrid's table as it is now. */
  save({ text, blocks, listed, length, salt, recurrence }: Table, kind: SnapshotKind): void {
    if (!recurrence || salt === undefined || length === 0) return;
    const tail = text.tokens(listed * this.blockSize, length);
    this.states?.save(recurrence, { position: length, parent: blocks[listed - 1] ?? salt, tail }, kind);
  }

  /** For a span that has run in part. Returns whether it can run again. If not, the table must be released next. */
  interrupt(table: Table): boolean {
    const { recurrence, length } = table;
    if (!recurrence || recurrence.from !== recurrence.to || length === 0) return true;
    this.states?.release(recurrence);
    table.recurrence = undefined;
    return false;
  }

  /** What the table holds stays as a prefix, until its blocks are needed: the longer, the greater its `chance` of use. */
  release(table: Table, chance = 0): void {
    this.offerRest(table);
    this.save(table, 'end');
    if (table.recurrence) this.states?.release(table.recurrence);
    for (const block of table.blocks.toReversed()) this.pool.letGo(block, chance);
    this.tables.delete(table);
  }

  /** Forgets every prefix. Open tables go on with what they have, but nothing of theirs will ever serve as one. */
  flush(): void {
    this.index.clear();
    for (const table of this.tables) this.withhold(table);
    this.pool.flush();
    this.states?.flush();
  }

  /** Nothing more of the table will serve as a prefix. */
  withhold(table: Table): void {
    table.salt = undefined;
  }

  /** Has the blocks that only this table holds zeroed. It must be released next, and after a flush. */
  erase({ blocks }: Table): void {
    const { blank } = spareBlocks(this.blocks);
    for (const block of blocks) if (this.pool.holdersOf(block) === 1) this.copies.push({ from: blank, to: block });
  }

  /** Counts everything again, and throws if a block or a state is lost or is in two places. */
  audit(): void {
    const tables = [...this.tables];
    this.pool.audit(tables.flatMap(({ blocks }) => blocks));
    const [orphan] = this.index.orphans();
    expectCount(orphan === undefined, `block ${orphan} has no parent`);
    const recurrences = tables.flatMap(({ recurrence }) => recurrence ?? []);
    this.states?.audit(recurrences, (parent) => this.index.isParent(parent));
  }

  /** Shortens a match to its last snapshot. */
  private backToSnapshot(match: Match, states: StateCache): Match {
    const { text, salt, known, whole } = match;
    for (let count = whole.length; count >= 0; count--) {
      const start = count * this.blockSize;
      const rest = () => text.tokens(start, Math.min(start + this.blockSize, known));
      const snapshot = states.find(whole[count - 1] ?? salt, rest);
      if (!snapshot) continue;
      const partial = snapshot.position > start ? (whole[count] ?? match.partial) : undefined;
      return { ...match, length: snapshot.position, whole: whole.slice(0, count), partial, snapshot };
    }
    return { text, salt, known, length: 0, whole: [] };
  }

  /** Lists the table's first block that is not yet listed in full, or returns another that has all its tokens. */
  private offer({ text, blocks, listed, length, salt }: Table): number | undefined {
    const parent = (blocks[listed - 1] ?? salt) as Parent;
    const tokens = text.tokens(listed * this.blockSize, Math.min((listed + 1) * this.blockSize, length));
    const found = this.index.find(parent, tokens);
    if (found?.length === tokens.length) return found.block;
    this.index.add(blocks[listed] as number, parent, tokens);
    return undefined;
  }
}
