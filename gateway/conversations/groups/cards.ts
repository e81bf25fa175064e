// The little that listings and takes need to know of a session, read for many sessions at once.
import type { Weights } from '../../generation/token-record.js';
import type { RecordView, Store } from '../../resources/store/store.js';
import { sessionId, weightsOf } from '../sessions/session-format.js';
import { parseExchange } from '../sessions/session-record.js';
import { foldSettings, readState, settingLists } from '../sessions/session-state.js';

export interface Card {
  id: string;
  group: string | number | undefined;
  reward: number | undefined;
  closed: boolean;
  lost: boolean;
  /** Unix milliseconds. A session that is gone has neither. */
  created: number | undefined;
  updated: number | undefined;
  /** When its lease ends, on `performance`'s clock. */
  leasedUntil: number;
  /** What sampled its first tokens. */
  weights: Weights | undefined;
}

/** Says how many updates ago these weights served. */
export type AgeOf = (weights: Weights) => Promise<number>;

export const isFinished = ({ closed, reward, lost }: Pick<Card, 'closed' | 'reward' | 'lost'>) =>
  closed && reward !== undefined && !lost;

export const isTaken = ({ leasedUntil }: Card) => leasedUntil > performance.now();

/** The same for the sessions of one group, where 7 is "7". A session without a group is a group of its own. */
export const groupKey = ({ group, id }: Pick<Card, 'group' | 'id'>) => JSON.stringify(group?.toString() ?? [id]);

const LISTS = ['missed', 'versions', ...settingLists(['reward', 'group', 'closed'])];

const parseWeights = (items: string[]) => items.flatMap((json): Weights[] => JSON.parse(json));

/** Undefined for each session that does not exist. */
export async function readCards(store: Store, keys: string[]): Promise<(Card | undefined)[]> {
  const cards: (Card | undefined)[] = [];
  for (const [at, view] of (await store.skim(keys, LISTS)).entries()) {
    const key = keys[at] as string;
    const early = view.stamp !== undefined && view.created === undefined;
    cards.push(early ? await readEarlyCard(store, key, view) : cardOf(key, view));
  }
  return cards;
}

/** All the weights that sampled a session. */
export async function readWeights(store: Store, key: string): Promise<Weights[]> {
  const [versions = [], exchanges = []] = await store.read(key, ['versions', 'exchanges']);
  const weights: Weights[] = [];
  // The exchanges of release 0.1.0 come first, and have no item in `versions`.
  for (const id of exchanges.slice(0, exchanges.length - versions.length)) {
    const [[json] = []] = await store.read(key, [`exchange:${id}`]);
    if (json) weights.push(...weightsOf(parseExchange(json).turns));
  }
  return weights.concat(parseWeights(versions));
}

function cardOf(key: string, { lists, lost, stamp, created, updated, leasedMs }: RecordView): Card | undefined {
  if (stamp === undefined && !lost) return undefined;
  const [missed = [], versions = [], ...settings] = lists;
  const { group, reward, closed = false } = foldSettings(settings);
  return {
    id: sessionId(key),
    group,
    reward,
    closed,
    lost: lost || missed.length > 0,
    created,
    updated,
    leasedUntil: leasedMs && performance.now() + leasedMs,
    weights: parseWeights(versions)[0],
  };
}

/** A session of release 0.1.0 has to be read in full. */
async function readEarlyCard(store: Store, key: string, view: RecordView): Promise<Card | undefined> {
  const card = cardOf(key, view);
  const state = await readState(store, key);
  if (!card || !state) return undefined;
  const { group, reward, closed = false } = state.settings;
  return { ...card, group, reward, closed, created: state.created, weights: (await readWeights(store, key))[0] };
}
