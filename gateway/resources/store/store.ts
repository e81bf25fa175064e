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

export interface RecordView {
  /** The items of each list that was asked for. */
  lists: string[][];
  /** Something that was acknowledged may be missing. Only a deletion ends this. */
  lost: boolean;
  bytes: number;
  /** Changes with every write. Undefined if there is no record. */
  stamp: string | undefined;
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
