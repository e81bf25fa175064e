/** Records whose keys start with this can be listed, and their eviction is remembered. */
export const LISTED = 'session:';

/** A list that has an item from a listed record's eviction until a record's lifetime after that, or its last append. */
export const LOST = 'lost';

export interface AppendOptions {
  requires?: string;
  unless?: string;
  /** Whether the record is evicted before all that are not. It holds until it is given again. */
  expendable?: boolean;
}

/**
 * Everything that outlives a request. A record is a set of append-only lists of one-line strings, which expires, is
 * evicted and is deleted as a whole. Keys and list names are any text.
 *
 * While the store cannot be reached, every call rejects quickly with an `unavailable` ApiError.
 */
export interface Store {
  /**
   * Adds one item to each of the named lists, all or nothing, and starts the record's expiry again. Returns false, and
   * changes nothing, if the list `requires` is empty or the list `unless` is not. Rejects with a `tooLarge` ApiError
   * if the record would pass its size limit.
   */
  append(key: string, items: Map<string, string>, options?: AppendOptions): Promise<boolean>;
  /** The items of each named list, oldest first. A list that does not exist is empty. */
  read(key: string, lists: string[]): Promise<string[][]>;
  /** The listed keys that start with `prefix` and have a record or are lost, in some fixed order, from past `after`. */
  keys(prefix: string, after: string | undefined, limit: number): Promise<string[]>;
  /** Forgets an eviction too. Returns whether there was such a record, or a lost one. */
  delete(key: string): Promise<boolean>;
  /** A register is one value that never expires and is never evicted. */
  getRegister(name: string): Promise<string | undefined>;
  /** Sets a register if it still holds `expected`, and returns whether it did. */
  swapRegister(name: string, expected: string | undefined, value: string): Promise<boolean>;
  close(): Promise<void>;
}
