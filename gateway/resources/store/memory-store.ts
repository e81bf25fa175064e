import { LRUCache } from 'lru-cache';
import { itemBytes, keyBytes, recordTooLarge, type StoreLimits } from './limits.js';
import type { Store } from './store.js';

interface StoredRecord {
  lists: Map<string, string[]>;
  bytes: number;
}

/** The store of a single gateway. It ends with the process. */
export class MemoryStore implements Store {
  /** Only ever peeked at, since reading must not save a record from eviction. */
  private readonly records: LRUCache<string, StoredRecord>;
  private readonly registers = new Map<string, string>();

  constructor(private readonly limits: StoreLimits) {
    this.records = new LRUCache({
      ttl: limits.ttlMs,
      ttlAutopurge: true,
      maxSize: limits.totalBytes,
      sizeCalculation: (record) => record.bytes,
    });
  }

  async append(key: string, items: Map<string, string>, conditions: { requires?: string; unless?: string } = {}) {
    const record: StoredRecord = this.records.peek(key) ?? { lists: new Map(), bytes: keyBytes(key) };
    const { lists } = record;
    if (conditions.requires !== undefined && !lists.has(conditions.requires)) return false;
    if (conditions.unless !== undefined && lists.has(conditions.unless)) return false;
    const bytes = record.bytes + itemBytes(items);
    if (bytes > this.limits.recordBytes) throw recordTooLarge(this.limits);

    for (const [name, item] of items) {
      const list = lists.get(name) ?? [];
      list.push(item);
      lists.set(name, list);
    }
    this.records.set(key, { lists, bytes });
    return true;
  }

  async read(key: string, lists: string[]) {
    const record = this.records.peek(key);
    return lists.map((name) => record?.lists.get(name)?.slice() ?? []);
  }

  async delete(key: string) {
    return this.records.has(key) && this.records.delete(key);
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
}
