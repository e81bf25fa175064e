import { LRUCache } from 'lru-cache';
import type { Store } from '../../resources/store/store.js';
import { byVersion, readTrained, sumOf } from '../sessions/reward-sums.js';
import type { Sessions } from '../sessions/sessions.js';
import { secondsOf } from '../sessions/summary.js';
import { type AgeOf, type Card, groupKey, isFinished, isTaken } from './cards.js';
import { Catalog } from './catalog.js';
import { type Paging, pageOf } from './ordering.js';

export const STATES = {
  open: ({ closed, lost }: Card) => !closed && !lost,
  closed: ({ closed }: Card) => closed,
  finished: isFinished,
  taken: isTaken,
  lost: ({ lost }: Card) => lost,
};

const CATALOGS = { max: 8, ttl: 600_000, updateAgeOnGet: true, ttlAutopurge: true };

/** What a set of sessions comes to. */
class Tally {
  readonly cards: Card[] = [];
  created: number | undefined;
  updated: number | undefined;
  private readonly rewards = { count: 0, sum: 0, min: Infinity, max: -Infinity };

  constructor(readonly id: string) {}

  static by(cards: Card[], keyOf: (card: Card) => string): Tally[] {
    const tallies = new Map<string, Tally>();
    for (const card of cards) {
      const key = keyOf(card);
      tallies.set(key, (tallies.get(key) ?? new Tally(key)).add(card));
    }
    return [...tallies.values()];
  }

  get first(): Card {
    return this.cards[0] as Card;
  }

  /** The mean. */
  get reward(): number | undefined {
    return this.rewards.count > 0 ? this.rewards.sum / this.rewards.count : undefined;
  }

  get figures() {
    const { count, min, max } = this.rewards;
    return {
      count: this.cards.length,
      min_reward: count > 0 ? min : null,
      mean_reward: this.reward ?? null,
      max_reward: count > 0 ? max : null,
      created: secondsOf(this.created),
      updated: secondsOf(this.updated),
    };
  }

  private add(card: Card): this {
    const { created, updated, reward } = card;
    this.cards.push(card);
    if (created !== undefined) this.created = Math.min(this.created ?? created, created);
    if (updated !== undefined) this.updated = Math.max(this.updated ?? updated, updated);
    if (reward === undefined) return this;
    const { rewards } = this;
    rewards.count++;
    rewards.sum += reward;
    rewards.min = Math.min(rewards.min, reward);
    rewards.max = Math.max(rewards.max, reward);
    return this;
  }
}

/** The views of a run: its sessions in any order, its groups, and its rewards by version. */
export class Listings {
  private readonly catalogs = new LRUCache<string, Catalog>(CATALOGS);

  /** `ages` gives an AgeOf for the present moment. */
  constructor(
    private readonly store: Store,
    private readonly stored: Sessions,
    private readonly ages: () => AgeOf,
  ) {}

  async sessions(query: Paging & { prefix: string; group?: string; state?: keyof typeof STATES }) {
    const { prefix, group, state } = query;
    const wanted = (card: Card) =>
      (group === undefined || card.group?.toString() === group) && (!state || STATES[state](card));
    const { items, ...rest } = pageOf((await this.cards(prefix)).filter(wanted), query);
    return { sessions: await this.stored.entries(items.map(({ id }) => id)), ...rest };
  }

  async groups(query: Paging & { prefix: string; by: 'name' | 'folder' }) {
    const { prefix, by } = query;
    const scopeOf = ({ id }: Card) =>
      by === 'folder' ? id.slice(0, Math.max(prefix.length, id.lastIndexOf('/') + 1)) : prefix;
    const cards = (await this.cards(prefix)).filter(({ group }) => group !== undefined);
    const { items, ...rest } = pageOf(
      Tally.by(cards, (card) => `${scopeOf(card)}\0${groupKey(card)}`),
      query,
    );
    const ageOf = this.ages();
    const groups = items.map(async ({ first, cards, figures }) => {
      const count = (state: keyof typeof STATES) => cards.filter(STATES[state]).length;
      const sampled = cards.flatMap(({ weights }) => weights ?? []);
      const ages = await Promise.all(sampled.map(ageOf));
      const staleness = ages.reduce((most, age) => Math.max(most, age), 0);
      return {
        group: first.group,
        prefix: scopeOf(first),
        ...figures,
        closed: count('closed'),
        finished: count('finished'),
        taken: count('taken'),
        lost: count('lost'),
        weight_version: sampled[ages.indexOf(staleness)]?.version ?? null,
        staleness: ages.length > 0 ? staleness : null,
      };
    });
    return { groups: await Promise.all(groups), ...rest };
  }

  async rewards(prefix: string) {
    // In this order, a group that is deleted meanwhile is never counted twice.
    const trained = await readTrained(this.store, prefix);
    const sums = byVersion(trained.concat((await this.cards(prefix)).flatMap(sumOf)));
    const versions = sums.map(({ weights, count, total, min, max, created, updated }) => ({
      weight_version: weights.version,
      model: weights.model ?? null,
      adapter: weights.adapter ?? null,
      count,
      min_reward: min,
      mean_reward: total / count,
      max_reward: max,
      created: secondsOf(created),
      updated: secondsOf(updated),
    }));
    return { versions };
  }

  private cards(prefix: string): Promise<Card[]> {
    // A wider catalog answers too, or else looks at a few of a run's groups would evict the run's own.
    const wider = this.catalogs.has(prefix) ? undefined : [...this.catalogs].find(([each]) => prefix.startsWith(each));
    if (wider) return wider[1].current(() => [...wider[1].cards.values()].filter(({ id }) => id.startsWith(prefix)));
    const catalog = this.catalogs.get(prefix) ?? new Catalog(this.store, prefix);
    this.catalogs.set(prefix, catalog);
    return catalog.current(() => [...catalog.cards.values()]);
  }
}
