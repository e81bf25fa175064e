import { getHeapStatistics } from 'node:v8';
import type { Logger } from 'pino';
import { MIB, STORE_DEFAULTS } from './limits.js';
import { MemoryStore } from './memory-store.js';
import { type RedisAddressOptions, redisAddress } from './redis-address.js';
import { RedisStore } from './redis-store.js';
import type { Store } from './store.js';

export type StoreOptions = RedisAddressOptions & Partial<typeof STORE_DEFAULTS>;

/** Redis if the options name one, or else memory. Throws on bad options, but not for a Redis that is down. */
export function openStore(options: StoreOptions, logger: Pick<Logger, 'info' | 'warn'>): Store {
  const { storeTtl, storeRecordMib, storeTotalMib, redisPrefix, redisTimeout } = { ...STORE_DEFAULTS, ...options };
  const address = redisAddress(options);
  // A gateway that ran out of heap would take every session with it.
  const totalBytes = Math.ceil(
    Math.min(storeTotalMib * MIB, address ? Infinity : getHeapStatistics().heap_size_limit / 4),
  );
  const limits = {
    ttlMs: Math.ceil(storeTtl * 1000),
    recordBytes: Math.min(Math.ceil(storeRecordMib * MIB), totalBytes),
    totalBytes,
  };
  if (!address) return new MemoryStore(limits);
  return new RedisStore({ address, prefix: redisPrefix, timeoutMs: Math.ceil(redisTimeout * 1000), limits }, logger);
}
