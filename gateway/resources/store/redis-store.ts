import type { RedisOptions } from 'ioredis';
import type { Logger } from 'pino';
import { itemBytes, keyBytes, recordLost, recordTooLarge, type StoreLimits, storeFull } from './limits.js';
import { CHANGES, DELETE_LEASED, LEASE, SKIM } from './redis-batch-scripts.js';
import { RedisConnection } from './redis-connection.js';
import { RedisHistory } from './redis-history.js';
import { quote, RedisKeys } from './redis-layout.js';
import { APPEND, CHECK_ROOM, DELETE, INSPECT, KEYS, REJOIN, SET_EXPORTED, SWAP } from './redis-scripts.js';
import type { AppendOptions, RecordView, Store } from './store.js';
import type { Write } from './witness.js';

export interface RedisStoreSettings {
  /** Where Redis is and how to log in. */
  address: RedisOptions;
  prefix: string;
  /** How long Redis may stay silent before it counts as down. */
  timeoutMs: number;
  limits: StoreLimits;
}

type Text = string | null | false;
type Facts = [lost: number, bytes: number, stamp: Text, created: Text, updated: Text, leasedMs: number];

function viewOf(lists: string[][], [lost, bytes, stamp, created, updated, leasedMs]: Facts): RecordView {
  const time = (text: Text) => (text ? Number(text) : undefined);
  const times = { created: time(created), updated: time(updated) };
  return { lists, lost: lost === 1, bytes, stamp: stamp || undefined, ...times, leasedMs };
}

/** The store that gateways share. */
export class RedisStore implements Store {
  private readonly connection: RedisConnection;
  private readonly history: RedisHistory;
  private readonly names: RedisKeys;
  private readonly limits: StoreLimits;

  constructor({ address, prefix, timeoutMs, limits }: RedisStoreSettings, logger: Pick<Logger, 'info' | 'warn'>) {
    this.limits = limits;
    this.names = new RedisKeys(prefix);
    this.connection = new RedisConnection(address, timeoutMs, logger);
    this.history = new RedisHistory(this.connection, this.names, { ttlMs: limits.ttlMs, timeoutMs }, logger);
  }

  async append(key: string, items: Map<string, string>, options: AppendOptions = {}) {
    const { requires, unless, owner } = options;
    const given = {
      ...options,
      requires: requires === undefined ? undefined : quote(requires),
      unless: unless === undefined ? undefined : quote(unless),
      owner: owner === undefined ? undefined : this.names.record(owner),
      keyBytes: keyBytes(key),
      itemBytes: itemBytes(items),
    };
    if (given.itemBytes > this.limits.recordBytes) throw recordTooLarge(this.limits);
    const args = [...items].flatMap(([list, item]) => [quote(list), `${keyBytes(list)}`, item]);
    return (await this.run(APPEND, key, given, args, 'write')) !== 'refused';
  }

  async checkRoom(key: string, bytes: number) {
    await this.run(CHECK_ROOM, key, { bytes });
  }

  async read(key: string, lists: string[]) {
    return (await this.inspect(key, lists)).lists;
  }

  async inspect(key: string, names: string[]) {
    const reply = await this.run(INSPECT, key, {}, names.map(quote));
    return viewOf(...(reply as [string[][], Facts]));
  }

  async skim(keys: string[], names: string[]) {
    if (keys.length === 0) return [];
    const views: [Text[], Facts][] = JSON.parse(
      (await this.runOnAll(SKIM, keys, { lists: names.map(quote) })) as string,
    );
    const itemsOf = (ends: Text) => (typeof ends === 'string' ? ends.split('\n') : []);
    return views.map(([lists, facts]) => viewOf(lists.map(itemsOf), facts));
  }

  async changes(since: string | undefined) {
    const [cursor, records] = (await this.runOnAll(CHANGES, [], { cursor: since })) as [string, string[]?];
    return { cursor, keys: records?.map((record) => this.names.keyOf(record)) };
  }

  async lease(holder: string, stamps: Map<string, string>, ms: number) {
    return (await this.runOnAll(LEASE, [...stamps.keys()], { holder, ms, stamps: [...stamps.values()] })) === 1;
  }

  async renew(holder: string, keys: string[], ms: number) {
    return (await this.runOnAll(LEASE, keys, { holder, ms })) === 1;
  }

  async deleteLeased(holder: string, keys: string[]) {
    const { witness } = this.history;
    const writes = (await this.runOnAll(DELETE_LEASED, keys, { holder })) as number[] | null;
    for (const [at, count] of writes?.entries() ?? []) {
      const record = this.names.record(keys[at] as string);
      if (count > 0) witness.remember({ epoch: witness.epoch, count, kind: 'delete', record });
    }
    return writes?.filter(Boolean).length;
  }

  async setExported(key: string, stamp: string, exported: boolean) {
    await this.run(SET_EXPORTED, key, { stamp, exported });
  }

  async keys(prefix: string, after: string | undefined, limit: number) {
    const args = [after === undefined ? '' : this.names.record(after), `${limit}`];
    for (;;) {
      const records = (await this.run(KEYS, prefix, {}, args)) as string[] | null;
      if (records) return records.map((record) => this.names.keyOf(record));
    }
  }

  async delete(key: string) {
    return (await this.run(DELETE, key, {}, [], 'delete')) !== null;
  }

  async getRegister(name: string) {
    const { connection } = this;
    return (await connection.send(() => connection.redis.get(this.names.register(name)))) ?? undefined;
  }

  async swapRegister(name: string, expected: string | undefined, value: string) {
    const args = expected === undefined ? [value] : [value, expected];
    return (await this.connection.run(SWAP, [this.names.register(name)], args)) === 1;
  }

  async close() {
    await this.history.close();
    this.connection.close();
  }

  private runOnAll(script: string, keys: string[], given: object) {
    return this.run(
      script,
      '',
      given,
      keys.map((key) => this.names.record(key)),
    );
  }

  /** Runs a script on a record. One that is of a `kind` of write answers with the write's number. */
  private async run(script: string, key: string, given: object, args: string[] = [], kind?: Write['kind']) {
    const { history, limits } = this;
    const record = this.names.record(key);
    for (;;) {
      const joined = history.ready();
      await joined;
      const { epoch, count } = history.witness;
      const json = JSON.stringify({ ...given, ...limits, epoch, count, channel: history.channel });
      const reply = await this.connection.run(script, [...this.names.shared, record], [json, ...args]);
      if (reply === 'too large') throw recordTooLarge(limits);
      if (reply === 'full') throw storeFull(limits);
      if (reply === 'lost') throw recordLost();
      if (kind && typeof reply === 'number' && reply > 0)
        history.witness.remember({ epoch, count: reply, kind, record });
      if (reply !== REJOIN) return reply;
      if (history.ready() === joined) history.rejoin();
    }
  }
}
