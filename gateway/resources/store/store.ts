/** Records whose keys start with this can be listed, are evicted only once exported, and are `lost` if they go. */
export const LISTED = 'session:';

export interface AppendOptions {
  /** A list that must have an item, and one that must not. */
  requires?: string;
  unless?: string;
  /** Each item takes the place of its list's only one. Such lists cannot grow, so the record's limit does not apply. */
  replace?: boolean;
  /** It finishes what an earlier write was admitted for, so a record that exists takes it past either limit. */
  admitted?: boolean;
  /** Rejects with `session_lost` if the record is lost. */
  intact?: boolean;
  /** Such a write usually follows others. If it finds no record just after Redis has lost writes, the record is lost. */
  follows?: boolean;
  /** Bookkeeping: the record is not lost for want of it. */
  note?: boolean;
  /** For a new record that is not listed: the listed one that it goes with. It is not evicted on its own. */
  owner?: string;
}

/** How many changes a store remembers. A reader that falls further behind starts again. */
export const KEPT_CHANGES = 50_000;

export interface RecordFacts {
  /** Something that was acknowledged may be missing. Only a deletion ends this. */
  lost: boolean;
  bytes: number;
  /** Changes with every write. Undefined if there is no record. */
  stamp: string | undefined;
  /** Its first and last write, in Unix milliseconds. A record of release 0.1.0 has no `created`. */
  created: number | undefined;
  updated: number | undefined;
  /** How much longer it is leased, or 0. */
  leasedMs: number;
}

export interface RecordView extends RecordFacts {
  /** The items of each list that was asked for. */
  lists: string[][];
}

export interface Changes {
  /** Where the next call goes on. */
  cursor: string;
  /** Undefined if any record may have changed. */
  keys: string[] | undefined;
}

/**
 * Everything that outlives a request. A record is a set of lists of one-line strings, which expires, is evicted and is
 * deleted as a whole. Keys and list names are any text.
 *
 * While the store cannot be reached, every call rejects quickly with an `unavailable` ApiError.
 */
export interface Store {
  /**
   * Adds one item to each of the named lists, all or nothing, and starts the record's expiry again. Returns false, and
   * changes nothing, if `requires` or `unless` does not hold. Rejects with `record_too_large` if the record would pass
   * its limit, and with `store_full` if eviction cannot make room.
   */
  append(key: string, items: Map<string, string>, options?: AppendOptions): Promise<boolean>;
  /** Rejects if this many bytes would take the record past its limit, or the store is full already. It changes nothing. */
  checkRoom(key: string, bytes: number): Promise<void>;
  /** The items of each named list, oldest first. A list that does not exist is empty. */
  read(key: string, lists: string[]): Promise<string[][]>;
  /** As `read`, with what the store knows of the record at that moment. */
  inspect(key: string, lists: string[]): Promise<RecordView>;
  /** As `inspect` for many records, but of a longer list only the first and the last item. */
  skim(keys: string[], lists: string[]): Promise<RecordView[]>;
  /** The listed keys that have been written, leased, lost or deleted since an earlier call gave this cursor. */
  changes(cursor: string | undefined): Promise<Changes>;
  /** Leases records, all or none. Each must be intact, have its stamp still, and be under no running lease. */
  lease(holder: string, stamps: Map<string, string>, ms: number): Promise<boolean>;
  /**
   * Makes those of the leases that are the holder's end in `ms`, and returns whether all were. One that has run out is
   * still its holder's until another takes it.
   */
  renew(holder: string, keys: string[], ms: number): Promise<boolean>;
  /** Deletes records at once, and returns how many there were. Undefined, with none deleted, if one is not the holder's. */
  deleteLeased(holder: string, keys: string[]): Promise<number | undefined>;
  /** Says whether a listed record may be evicted until its next write. It does nothing if the stamp is out of date. */
  setExported(key: string, stamp: string, exported: boolean): Promise<void>;
  /** The listed keys that start with `prefix` and have a record or are lost, in some fixed order, from past `after`. */
  keys(prefix: string, after: string | undefined, limit: number): Promise<string[]>;
  /** Returns whether there was such a record, or a lost one. */
  delete(key: string): Promise<boolean>;
  /** A register is one value that never expires and is never evicted. */
  getRegister(name: string): Promise<string | undefined>;
  /** Sets a register if it still holds `expected`, and returns whether it did. */
  swapRegister(name: string, expected: string | undefined, value: string): Promise<boolean>;
  close(): Promise<void>;
}
