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
  /** At least `recordBytes`. */
  totalBytes: number;
}

/** New records may fill this share of the total. The rest is for those that have begun. */
export const OPENING_SHARE = 0.75;

/** The keys of lost records are kept for a record's lifetime, but no more of them than this. */
export const LOST_KEYS = 500_000;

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

export function storeFull({ totalBytes }: StoreLimits): ApiError {
  const message =
    `The store's ${Math.round(totalBytes / MIB)} MiB are taken by sessions that have not been exported. ` +
    'Export them (GET /trajectories?prefix=...), delete them (DELETE /sessions?prefix=...), or raise --store-total-mib.';
  return new ApiError('storeFull', message, null, 'store_full');
}

export function recordLost(): ApiError {
  const message =
    'Turns or settings of this session may be missing: it expired or was evicted, or Redis came back with less than it ' +
    'had. Play the episode again under a new ID, or delete the session first.';
  return new ApiError('conflict', message, null, 'session_lost');
}
