import { itemBytes, keyBytes, recordTooLarge, type StoreLimits } from './limits.js';
import { type AppendOptions, LISTED, LOST, type Store } from './store.js';

interface StoredRecord {
  lists: Map<string, string[]>;
  /** As Redis would count it, and what it takes of the heap. */
  bytes: number;
  heapBytes: number;
  deadline: number;
}

/** What V8 takes for a record, a list and an item, besides their texts. */
const OVERHEAD = { record: 500, list: 130, item: 40 };

/** One character past Latin-1 makes all of a string's two bytes wide. */
const textBytes = (text: string) => text.length * (/[\u0100-\uffff]/.test(text) ? 2 : 1);

/** The store of a single gateway. It ends with the process. */
export class MemoryStore implements Store {
  /** These three are in the order of their last appends, and so of their deadlines. */
  private readonly records = new Map<string, StoredRecord>();
  private readonly expendable = new Set<string>();
  private readonly lostUntil = new Map<string, number>();
  /** The listed keys that have a record or are lost, sorted. */
  private readonly names: string[] = [];
  private readonly registers = new Map<string, string>();
  private heapBytes = 0;

  constructor(private readonly limits: StoreLimits) {}

  async append(key: string, items: Map<string, string>, { requires, unless, expendable }: AppendOptions = {}) {
    const deadline = this.expire() + this.limits.ttlMs;
    const record = this.records.get(key) ?? { lists: new Map(), bytes: keyBytes(key), heapBytes: 0, deadline };
    const { lists } = record;
    if (requires !== undefined && !lists.has(requires)) return false;
    if (unless !== undefined && lists.has(unless)) return false;
    const bytes = record.bytes + itemBytes(items);
    if (bytes > this.limits.recordBytes) throw recordTooLarge(this.limits);

    let added = record.heapBytes > 0 ? 0 : OVERHEAD.record + textBytes(key);
    for (const [name, item] of items) {
      added += OVERHEAD.item + textBytes(item) + (lists.has(name) ? 0 : OVERHEAD.list + textBytes(name));
      if (!lists.get(name)?.push(item)) lists.set(name, [item]);
    }
    this.heapBytes += added;
    const wasExpendable = this.expendable.delete(key);
    this.records.delete(key);
    while (this.heapBytes > this.limits.totalBytes && this.records.size > 0) {
      const [oldest = ''] = this.expendable.size > 0 ? this.expendable : this.records.keys();
      if (oldest.startsWith(LISTED)) this.markLost(oldest, deadline);
      this.remove(oldest);
    }
    this.records.set(key, { lists, bytes, heapBytes: record.heapBytes + added, deadline });
    if (expendable ?? wasExpendable) this.expendable.add(key);
    if (this.lostUntil.has(key)) this.markLost(key, deadline);
    this.index(key);
    return true;
  }

  async read(key: string, lists: string[]) {
    this.expire();
    const record = this.records.get(key);
    return lists.map((name) =>
      name === LOST && this.lostUntil.has(key) ? [''] : (record?.lists.get(name)?.slice() ?? []),
    );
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

  /** Returns the time. */
  private expire(): number {
    const now = performance.now();
    for (const [key, { deadline }] of this.records) {
      if (deadline > now) break;
      this.remove(key);
    }
    for (const [key, deadline] of this.lostUntil) {
      if (deadline > now) break;
      this.lostUntil.delete(key);
      this.index(key);
    }
    return now;
  }

  private markLost(key: string, deadline: number): void {
    this.lostUntil.delete(key);
    this.lostUntil.set(key, deadline);
  }

  private remove(key: string): void {
    this.heapBytes -= this.records.get(key)?.heapBytes ?? 0;
    this.records.delete(key);
    this.expendable.delete(key);
    this.index(key);
  }

  private index(key: string): void {
    if (!key.startsWith(LISTED)) return;
    const place = this.placeOf(key);
    const [has, wanted] = [this.names[place] === key, this.records.has(key) || this.lostUntil.has(key)];
    if (wanted && !has) this.names.splice(place, 0, key);
    if (has && !wanted) this.names.splice(place, 1);
  }

  /** The place of the first name that does not come before the key. */
  private placeOf(key: string): number {
    let [low, high] = [0, this.names.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if ((this.names[middle] as string) < key) low = middle + 1;
      else high = middle;
    }
    return low;
  }
}
