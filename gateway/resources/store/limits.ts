import { ApiError } from '../../ground/errors.js';

export const MIB = 2 ** 20;

/** Durations are in seconds. */
export const STORE_DEFAULTS = {
  storeTtl: 86_400,
  storeRecordMib: 64,
  storeTotalMib: 1024,
  redisPrefix: 'tokenwire',
  redisTimeout: 2,
};

/** What bounds a store. Registers are outside all three. */
export interface StoreLimits {
  /** How long a record lasts after its last append. */
  ttlMs: number;
  recordBytes: number;
  /** Past this, the records that were appended to longest ago are evicted. At least `recordBytes`. */
  totalBytes: number;
}

/** Stands for a store's own bookkeeping, so that a flood of empty items is bounded too. */
const OVERHEAD_BYTES = 64;

/** What a record counts before it has any item. */
export function keyBytes(key: string): number {
  return OVERHEAD_BYTES + Buffer.byteLength(key);
}

/** What an append adds to a record's size. */
export function itemBytes(items: Map<string, string>): number {
  let bytes = 0;
  for (const [list, item] of items) bytes += keyBytes(list) + Buffer.byteLength(item);
  return bytes;
}

export function recordTooLarge({ recordBytes }: StoreLimits): ApiError {
  const message = `A session or stored response may hold at most ${recordBytes} bytes (--store-record-mib).`;
  return new ApiError('tooLarge', message, null, 'record_too_large');
}
