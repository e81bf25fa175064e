// Hands finished groups to trainers. A gateway's queue only proposes a group: the store's lease decides who has it.
import { setTimeout as delay } from 'node:timers/promises';
import { LRUCache } from 'lru-cache';
import { ApiError } from '../../ground/errors.js';
import { randomId } from '../../ground/random-id.js';
import type { Store } from '../../resources/store/store.js';
import { keepTrained } from '../sessions/reward-sums.js';
import { sessionKey } from '../sessions/session-format.js';
import { readState } from '../sessions/session-state.js';
import type { Sessions } from '../sessions/sessions.js';
import { type AgeOf, type Card, groupKey, isFinished, readCards, readWeights } from './cards.js';
import { Catalog } from './catalog.js';
import { type Group, GroupQueue } from './group-queue.js';

export interface TakeRequest {
  prefix: string;
  groupSize: number;
  groups: number;
  maxStaleness: number | undefined;
  dropStale: boolean;
  leaseMs: number;
  /** Whether to go on waiting for more groups. */
  waits(): boolean;
}

interface Taken {
  group: string | number | null;
  staleness: number;
  ids: string[];
}

export interface Take {
  lease: string;
  groups: Taken[];
  /** How many groups are left out as stale, or with `dropStale` how many this take has deleted. */
  stale: number;
}

const QUEUES = { max: 16, ttl: 6 * 3_600_000, updateAgeOnGet: true, ttlAutopurge: true };
const POLL_MS = 50;
/** A group that could not be leased may become free with no write, as when a request in it is abandoned. */
const RETRY_MS = 1000;
const SESSIONS_AT_ONCE = 256;

const leaseLost = () =>
  new ApiError(
    'conflict',
    'Not all of these sessions are under this lease. It ran out and they went to another taker, or they are gone.',
    'lease',
    'lease_lost',
  );

export class Takes {
  private readonly queues = new LRUCache<string, { catalog: Catalog; queue: GroupQueue }>(QUEUES);

  constructor(
    private readonly store: Store,
    private readonly sessions: Sessions,
    private readonly ages: () => AgeOf,
  ) {}

  async take(request: TakeRequest): Promise<Take> {
    const { catalog, queue } = this.queueFor(request);
    const take: Take = { lease: randomId(), groups: [], stale: 0 };
    const most = Math.ceil(SESSIONS_AT_ONCE / request.groupSize);
    try {
      while (take.groups.length < request.groups) {
        const missing = request.groups - take.groups.length;
        const waits = request.waits();
        const tried = await catalog.current(async () => {
          // Groups that were held meanwhile would be of no use to another taker, and would grow stale unseen.
          if (queue.settle() < (waits ? missing : 1)) return false;
          await this.claimAll(queue.pull(Math.min(missing, most), RETRY_MS), queue, request, take);
          return true;
        });
        if (!tried && !waits) break;
        if (!tried) await delay(POLL_MS);
      }
      // The lease counts from the reply, however long the first groups have waited for the last.
      const held = await Promise.all(take.groups.map(({ ids }) => this.extend(take.lease, ids, request.leaseMs)));
      const stale = request.dropStale ? take.stale : queue.staleGroups;
      return { ...take, groups: take.groups.filter((_, at) => held[at]), stale };
    } catch (error) {
      await this.release(take);
      throw error;
    }
  }

  /** A line of JSON for each group. */
  async *lines({ lease, groups }: Take): AsyncGenerator<string> {
    for (const { group, staleness, ids } of groups) {
      yield `${JSON.stringify({ group, lease, staleness }).slice(0, -1)},"sessions":[`;
      let left = ids.length;
      for await (const chunk of this.sessions.exportEach(ids).chunks) {
        yield chunk.endsWith('\n') ? chunk.slice(0, -1) + (--left > 0 ? ',' : ']}\n') : chunk;
      }
      if (left > 0) throw new ApiError('conflict', 'A session was deleted while its group was being taken');
    }
  }

  /** Gives back groups that have not reached their taker. Never rejects, since the lease will run out anyway. */
  async release({ lease, groups }: Take): Promise<void> {
    await Promise.allSettled(groups.map(({ ids }) => this.extend(lease, ids, 0)));
  }

  async renew(lease: string, ids: string[], ms: number): Promise<void> {
    if (!(await this.extend(lease, ids, ms))) throw leaseLost();
  }

  /** Returns how many there were. */
  async delete(lease: string, ids: string[]): Promise<number> {
    const keys = [...new Set(ids)].map(sessionKey);
    const cards: Card[] = [];
    for (let at = 0; at < keys.length; at += SESSIONS_AT_ONCE)
      cards.push(...(await readCards(this.store, keys.slice(at, at + SESSIONS_AT_ONCE))).flatMap((card) => card ?? []));
    const count = await this.store.deleteLeased(lease, keys);
    if (count === undefined) throw leaseLost();
    // The sessions are gone, and a gap in a plot must not make the trainer doubt that.
    if (count > 0) await keepTrained(this.store, cards).catch(() => {});
    return count;
  }

  private extend(lease: string, ids: string[], ms: number): Promise<boolean> {
    return this.store.renew(lease, ids.map(sessionKey), ms);
  }

  private queueFor({ prefix, groupSize, maxStaleness, dropStale }: TakeRequest) {
    const key = JSON.stringify([prefix, groupSize, maxStaleness, dropStale]);
    const known = this.queues.get(key);
    if (known) return known;
    const queue = new GroupQueue(groupSize);
    const made = { queue, catalog: new Catalog(this.store, prefix, (before, after) => queue.update(before, after)) };
    this.queues.set(key, made);
    return made;
  }

  private async claimAll(groups: Group[], queue: GroupQueue, request: TakeRequest, take: Take): Promise<void> {
    const ageOf = this.ages();
    const checked = await Promise.all(groups.map((group) => this.check(group, ageOf)));
    for (const found of checked.filter((each) => each !== undefined)) {
      const { group, stamps, staleness } = found;
      const stale = staleness > (request.maxStaleness ?? Infinity);
      if (stale && !request.dropStale) queue.leaveOut(group);
      else if (!(await this.store.lease(take.lease, stamps, Math.max(request.leaseMs, RETRY_MS)))) continue;
      else if (stale) take.stale += Number(Boolean(await this.store.deleteLeased(take.lease, [...stamps.keys()])));
      else take.groups.push({ group: group.cards[0]?.group ?? null, staleness, ids: group.cards.map(({ id }) => id) });
    }
  }

  /** Reads a group's sessions in full. Undefined if it is not finished after all: a closed session may have a last turn to store. */
  private async check(group: Group, ageOf: AgeOf) {
    const stamps = new Map<string, string>();
    let staleness = 0;
    const finished = group.cards.map(async ({ id }) => {
      const key = sessionKey(id);
      const state = await readState(this.store, key);
      if (!state?.stamp || state.running.length > 0) return false;
      stamps.set(key, state.stamp);
      const ages = await Promise.all((await readWeights(this.store, key)).map(ageOf));
      staleness = ages.reduce((most, age) => Math.max(most, age), staleness);
      const { reward, closed = false, group: name } = state.settings;
      return isFinished({ reward, closed, lost: state.lost }) && groupKey({ group: name, id }) === group.key;
    });
    return (await Promise.all(finished)).every(Boolean) ? { group, stamps, staleness } : undefined;
  }
}
