// Knows which tokens each slot holds. It touches no tensor: it notes the copies that the runner has to make.
import type { SlotCopy } from '../model/runner.js';

interface Slot {
  /** The tokens whose keys and values are in the slot. They stay after a release, as a prefix for others. */
  tokens: number[];
  /** Undefined if the tokens may serve nobody but the sequence that holds the slot. */
  salt?: string;
  held: boolean;
  usedAt: number;
}

/** Fewer tokens than this are not worth a copy of the whole slot to save them. */
const leastWorthSaving = 32;
/** Saved prefixes may use this many more slots than were ever held at once. The rest stay untouched. */
const spareSlots = 16;

export class KvCache {
  readonly #slots: Slot[];
  #copies: SlotCopy[] = [];
  #clock = 0;
  #mostHeld = 0;

  constructor(slots: number) {
    this.#slots = Array.from({ length: slots }, () => ({ tokens: [], held: false, usedAt: 0 }));
  }

  length(slot: number): number {
    return this.#at(slot).tokens.length;
  }

  lowestFree(): number | undefined {
    const slot = this.#slots.findIndex(({ held }) => !held);
    return slot < 0 ? undefined : slot;
  }

  /** What the slot holds stays on offer until `seed`. */
  hold(slot: number): void {
    this.#at(slot).held = true;
    this.#mostHeld = Math.max(this.#mostHeld, slot + 1);
  }

  release(slot: number): void {
    const entry = this.#at(slot);
    entry.held = false;
    if (entry.salt === undefined) this.#clear(slot);
  }

  /** Makes the slot hold the longest prefix of `tokens` that any slot has under this salt, and returns its length. */
  seed(slot: number, tokens: number[], salt: string): number {
    let [source, length] = [slot, this.#match(slot, tokens, salt)];
    for (const other of this.#slots.keys()) {
      const match = this.#match(other, tokens, salt);
      if (match > length) [source, length] = [other, match];
    }
    this.#save(slot, tokens, salt, source);
    this.#copy(source, slot, length);
    Object.assign(this.#at(slot), { salt, usedAt: ++this.#clock });
    return length;
  }

  append(slot: number, tokens: number[]): void {
    const entry = this.#at(slot);
    entry.tokens.push(...tokens);
    entry.usedAt = ++this.#clock;
  }

  /** Moves a held slot's tokens to a free slot, which is then the held one. */
  move(from: number, to: number): void {
    const { tokens, salt } = this.#at(from);
    this.hold(to);
    this.#save(to, tokens, salt, from);
    this.#copy(from, to, tokens.length);
    this.#clear(from);
    this.release(from);
  }

  /** What the slot holds now, and what is appended before its next `seed`, will never serve as a prefix. */
  withdraw(slot: number): void {
    const entry = this.#at(slot);
    entry.salt = undefined;
    if (!entry.held) this.#clear(slot);
  }

  flush(): void {
    for (const slot of this.#slots.keys()) this.withdraw(slot);
  }

  /** The copies that must be made, in this order, before the model next runs. */
  takeCopies(): SlotCopy[] {
    return this.#copies.splice(0);
  }

  #at(slot: number): Slot {
    return this.#slots[slot] as Slot;
  }

  #clear(slot: number): void {
    Object.assign(this.#at(slot), { tokens: [], salt: undefined, usedAt: 0 });
  }

  #match(slot: number, tokens: number[], salt: string | undefined): number {
    const entry = this.#at(slot);
    if (salt === undefined || entry.salt !== salt) return 0;
    let length = 0;
    while (length < tokens.length && entry.tokens[length] === tokens[length]) length++;
    return length;
  }

  /** Leaves `to` with the first `length` tokens of `from`. Those that it has already are not copied. */
  #copy(from: number, to: number, length: number): void {
    const { salt, usedAt } = this.#at(from);
    const tokens = this.#at(from).tokens.slice(0, length);
    const start = this.#match(to, tokens, salt);
    if (start < length) this.#copies.push({ from, to, start, end: length });
    Object.assign(this.#at(to), { tokens, salt, usedAt });
  }

  /**
   * Low slots are always taken first, so without this two conversations in turns would evict each other. Before
   * `incoming` replaces what `slot` holds, that is copied over the stalest free slot other than `source`.
   */
  #save(slot: number, incoming: number[], incomingSalt: string | undefined, source: number): void {
    const { tokens, salt, usedAt } = this.#at(slot);
    const lost = tokens.length - this.#match(slot, incoming, incomingSalt);
    if (salt === undefined || lost < leastWorthSaving) return;
    let [refuge, stalest] = [slot, usedAt];
    for (const [other, entry] of this.#slots.slice(0, this.#mostHeld + spareSlots).entries()) {
      if (other === slot) continue;
      if (this.#match(other, tokens, salt) === tokens.length) return;
      if (!entry.held && other !== source && entry.usedAt < stalest) [refuge, stalest] = [other, entry.usedAt];
    }
    if (refuge !== slot) this.#copy(slot, refuge, tokens.length);
  }
}
