import { partitionPoint } from '../../ground/partition-point.js';
import {
  itemBytes,
  keyBytes,
  LOST_KEYS,
  OPENING_SHARE,
  recordLost,
  recordTooLarge,
  type StoreLimits,
  storeFull,
} from './limits.js';
import { type AppendOptions, KEPT_CHANGES, LISTED, type RecordView, type Store } from './store.js';

interface StoredRecord {
  lists: Map<string, string[]>;
  /** As Redis would count it, and what it takes of the heap. */
  bytes: number;
  heapBytes: number;
  deadline: number;
  stamp: number;
  lost: boolean;
  /** These, like `deadline`, are on `performance`'s clock. */
  created: number;
  lease?: { holder: string; until: number };
  /** The keys of the records that go with it. */
  owned?: string[];
}

/** What V8 takes for a record, a list and an item, besides their texts. */
const OVERHEAD = { record: 500, list: 130, item: 40 };

/** One character past Latin-1 makes all of a string's two bytes wide. */
const textBytes = (text: string) => text.length * (/[\u0100-\uffff]/.test(text) ? 2 : 1);

/** By how much a write makes a record grow. */
function growth(key: string, record: StoredRecord | undefined, items: Map<string, string>, replace = false) {
  let bytes = itemBytes(items) + (record ? 0 : keyBytes(key));
  let heapBytes = record ? 0 : OVERHEAD.record + textBytes(key);
  for (const [name, item] of items) {
    const [first] = record?.lists.get(name) ?? [];
    heapBytes += OVERHEAD.item + textBytes(item);
    if (first === undefined) heapBytes += OVERHEAD.list + textBytes(name);
    else if (replace) {
      bytes -= itemBytes(new Map([[name, first]]));
      heapBytes -= OVERHEAD.item + textBytes(first);
    }
  }
  return { bytes, heapBytes };
}

/** The store of a single gateway. It ends with the process. */
export class MemoryStore implements Store {
  /** These two are in the order of their deadlines. */
  private readonly records = new Map<string, StoredRecord>();
  private readonly lostUntil = new Map<string, number>();
  /** What may be evicted, in this order. */
  private readonly exported = new Set<string>();
  private readonly unlisted = new Set<string>();
  /** The listed keys that have a record or are lost, sorted. */
  private readonly names: string[] = [];
  private readonly registers = new Map<string, string>();
  /** The last changes, and how many came before them. */
  private readonly changed: string[] = [];
  private forgotten = 0;
  private heapBytes = 0;
  private writes = 0;

  constructor(private readonly limits: StoreLimits) {}

  async append(key: string, items: Map<string, string>, options: AppendOptions = {}) {
    const { requires, unless, replace, owner } = options;
    const { limits } = this;
    if (itemBytes(items) > limits.recordBytes) throw recordTooLarge(limits);
    const now = this.expire();
    const deadline = now + limits.ttlMs;
    const found = this.records.get(key);
    const lost = this.isLost(key);
    if (lost && options.intact) throw recordLost();
    if (requires !== undefined && !found?.lists.has(requires)) return false;
    if (unless !== undefined && found?.lists.has(unless)) return false;
    if (owner !== undefined && !this.records.has(owner)) return false;

    const added = growth(key, found, items, replace);
    const begun = found !== undefined || lost || owner !== undefined;
    const admitted = begun && options.admitted;
    const record = found ?? { lists: new Map(), bytes: 0, heapBytes: 0, deadline, stamp: 0, lost, created: now };
    if (!admitted && !replace && record.bytes + added.bytes > limits.recordBytes) throw recordTooLarge(limits);
    const ceiling = limits.totalBytes * (begun ? 1 : OPENING_SHARE) - added.heapBytes;
    if (!this.evictDownTo(ceiling, [key, owner], deadline) && !admitted) throw storeFull(limits);

    for (const [name, item] of items)
      if (replace || !record.lists.get(name)?.push(item)) record.lists.set(name, [item]);
    record.bytes += added.bytes;
    record.heapBytes += added.heapBytes;
    record.deadline = deadline;
    record.stamp = ++this.writes;
    this.heapBytes += added.heapBytes;
    for (const each of [this.records, this.lostUntil, this.exported, this.unlisted]) each.delete(key);
    this.records.set(key, record);
    const keeper = owner === undefined ? undefined : this.records.get(owner);
    if (keeper && !keeper.owned?.push(key)) keeper.owned = [key];
    if (!keeper && !key.startsWith(LISTED)) this.unlisted.add(key);
    this.index(key);
    return true;
  }

  async checkRoom(key: string, bytes: number) {
    const { limits } = this;
    this.expire();
    const record = this.records.get(key);
    if ((record?.bytes ?? 0) + bytes > limits.recordBytes) throw recordTooLarge(limits);
    const over = this.heapBytes > limits.totalBytes * (record ? 1 : OPENING_SHARE);
    if (over && this.exported.size + this.unlisted.size === 0) throw storeFull(limits);
  }

  async read(key: string, lists: string[]) {
    return (await this.inspect(key, lists)).lists;
  }

  async inspect(key: string, lists: string[]) {
    return this.view(key, lists, this.expire(), (items) => items.slice());
  }

  async skim(keys: string[], lists: string[]) {
    const now = this.expire();
    const ends = (items: string[]) => items.slice(0, 1).concat(items.length > 1 ? items.slice(-1) : []);
    return keys.map((key) => this.view(key, lists, now, ends));
  }

  async changes(cursor: string | undefined) {
    this.expire();
    const start = Number(cursor ?? -1) - this.forgotten;
    const keys = start < 0 ? undefined : this.changed.slice(start);
    return { cursor: String(this.forgotten + this.changed.length), keys };
  }

  async lease(holder: string, stamps: Map<string, string>, ms: number) {
    const now = this.expire();
    for (const [key, stamp] of stamps) {
      const record = this.records.get(key);
      if (!record || record.lost || String(record.stamp) !== stamp || (record.lease?.until ?? 0) > now) return false;
    }
    this.setLeases([...stamps.keys()], { holder, until: now + ms });
    return true;
  }

  async renew(holder: string, keys: string[], ms: number) {
    const now = this.expire();
    const held = keys.filter((key) => this.records.get(key)?.lease?.holder === holder);
    this.setLeases(held, { holder, until: now + ms });
    return held.length === keys.length;
  }

  async deleteLeased(holder: string, keys: string[]) {
    this.expire();
    const found = [...new Set(keys)].filter((key) => this.records.has(key));
    if (found.some((key) => this.records.get(key)?.lease?.holder !== holder)) return undefined;
    for (const key of found) this.remove(key);
    return found.length;
  }

  async setExported(key: string, stamp: string, exported: boolean) {
    if (this.records.get(key)?.stamp.toString() !== stamp) return;
    if (exported) this.exported.add(key);
    else this.exported.delete(key);
  }

  async keys(prefix: string, after: string | undefined, limit: number) {
    this.expire();
    let start = this.placeOf(after !== undefined && after > prefix ? after : prefix);
    if (this.names[start] === after) start++;
    return this.names.slice(start, start + limit).filter((key) => key.startsWith(prefix));
  }

  async delete(key: string) {
    this.expire();
    const found = this.lostUntil.delete(key) || this.records.has(key);
    this.remove(key);
    return found;
  }

  async getRegister(name: string) {
    return this.registers.get(name);
  }

  async swapRegister(name: string, expected: string | undefined, value: string) {
    if (this.registers.get(name) !== expected) return false;
    this.registers.set(name, value);
    return true;
  }

  async close() {
    this.records.clear();
  }

  private view(key: string, lists: string[], now: number, copy: (items: string[]) => string[]): RecordView {
    const record = this.records.get(key);
    return {
      lists: lists.map((name) => copy(record?.lists.get(name) ?? [])),
      lost: this.isLost(key),
      bytes: record?.bytes ?? 0,
      stamp: record?.stamp.toString(),
      created: record && performance.timeOrigin + record.created,
      updated: record && performance.timeOrigin + record.deadline - this.limits.ttlMs,
      leasedMs: Math.max(0, (record?.lease?.until ?? 0) - now),
    };
  }

  private setLeases(keys: string[], lease: StoredRecord['lease']): void {
    for (const key of keys) {
      (this.records.get(key) as StoredRecord).lease = lease;
      this.exported.delete(key);
      this.index(key);
    }
  }

  private isLost(key: string): boolean {
    return this.records.get(key)?.lost ?? this.lostUntil.has(key);
  }

  /** Returns the time. */
  private expire(): number {
    const now = performance.now();
    for (const [key, { deadline }] of this.records) {
      if (deadline > now) break;
      this.lose(key, deadline + this.limits.ttlMs);
    }
    for (const [key, deadline] of this.lostUntil) {
      if (deadline > now && this.lostUntil.size <= LOST_KEYS) break;
      this.lostUntil.delete(key);
      this.index(key);
    }
    return now;
  }

  /** Returns whether the total is now within the ceiling. */
  private evictDownTo(ceiling: number, spared: (string | undefined)[], lostUntil: number): boolean {
    for (const candidates of [this.exported, this.unlisted]) {
      for (const key of candidates) {
        if (this.heapBytes <= ceiling) return true;
        if (!spared.includes(key)) this.lose(key, lostUntil);
      }
    }
    return this.heapBytes <= ceiling;
  }

  private lose(key: string, until: number): void {
    if (key.startsWith(LISTED)) this.lostUntil.set(key, until);
    this.remove(key);
  }

  private remove(key: string): void {
    const record = this.records.get(key);
    this.heapBytes -= record?.heapBytes ?? 0;
    for (const each of [this.records, this.exported, this.unlisted]) each.delete(key);
    this.index(key);
    for (const owned of record?.owned ?? []) this.remove(owned);
  }

  /** Follows every change to a record. */
  private index(key: string): void {
    if (!key.startsWith(LISTED)) return;
    if (this.changed.push(key) > KEPT_CHANGES) this.forgotten += this.changed.splice(0, KEPT_CHANGES / 10).length;
    const place = this.placeOf(key);
    const has = this.names[place] === key;
    const wanted = this.records.has(key) || this.lostUntil.has(key);
    if (wanted && !has) this.names.splice(place, 0, key);
    if (has && !wanted) this.names.splice(place, 1);
  }

  /** The place of the first name that does not come before the key. */
  private placeOf(key: string): number {
    return partitionPoint(this.names, (name) => name < key);
  }
}
