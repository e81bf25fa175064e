// Rewards summed up by weight version. A taker deletes what it has trained on, so those episodes' sums are kept in one
// register, `{format: 1, sums}`, and a run's curve outlasts them.
import type { Weights } from '../../generation/token-record.js';
import { changeRegister } from '../../resources/store/change-register.js';
import type { Store } from '../../resources/store/store.js';
import { readFormat } from './session-format.js';

const REGISTER = 'trained-rewards';
/** A step adds one for each version in its batch. The oldest go first. */
const KEPT_SUMS = 4000;

export interface RewardSum extends Record<'count' | 'total' | 'min' | 'max' | 'created' | 'updated', number> {
  /** What all of its sessions' IDs start with. */
  prefix: string;
  weights: Weights;
}

interface Rewarded extends Record<'reward' | 'created' | 'updated', number | undefined> {
  id: string;
  weights: Weights | undefined;
}

/** None for a session without a reward or a token. */
export function sumOf({ id, weights, reward, created = 0, updated = created }: Rewarded): RewardSum[] {
  if (reward === undefined || !weights) return [];
  return [{ prefix: id, weights, count: 1, total: reward, min: reward, max: reward, created, updated }];
}

function sharedStart(a: string, b: string): string {
  if (b.startsWith(a)) return a;
  let length = 0;
  while (a[length] === b[length]) length++;
  return a.slice(0, length);
}

/** One for each version of each model or adapter, oldest first. */
export function byVersion(sums: RewardSum[]): RewardSum[] {
  const merged = new Map<string, RewardSum>();
  for (const sum of sums) {
    const key = JSON.stringify([sum.weights.model, sum.weights.adapter, sum.weights.version]);
    const known = merged.get(key) ?? { ...sum, count: 0, total: 0 };
    known.prefix = sharedStart(known.prefix, sum.prefix);
    for (const field of ['count', 'total'] as const) known[field] += sum[field];
    for (const field of ['min', 'created'] as const) known[field] = Math.min(known[field], sum[field]);
    for (const field of ['max', 'updated'] as const) known[field] = Math.max(known[field], sum[field]);
    merged.set(key, known);
  }
  return [...merged.values()].sort((a, b) => a.created - b.created);
}

const parse = (stored: string | undefined) =>
  stored ? readFormat<{ format: 1; sums: RewardSum[] }>(stored, 1).sums : [];

export async function readTrained(store: Store, prefix: string): Promise<RewardSum[]> {
  return parse(await store.getRegister(REGISTER)).filter((sum) => sum.prefix.startsWith(prefix));
}

export function keepTrained(store: Store, sessions: Rewarded[]): Promise<void> {
  const added = byVersion(sessions.flatMap(sumOf));
  return rewrite(store, (sums) => [...sums, ...added]);
}

export function forgetTrained(store: Store, prefix: string): Promise<void> {
  return rewrite(store, (sums) => sums.filter((sum) => !sum.prefix.startsWith(prefix)));
}

/** `change` either adds sums or removes some. */
function rewrite(store: Store, change: (sums: RewardSum[]) => RewardSum[]): Promise<void> {
  return changeRegister(store, REGISTER, (stored) => {
    const before = parse(stored);
    const after = change(before);
    return after.length === before.length ? stored : JSON.stringify({ format: 1, sums: after.slice(-KEPT_SUMS) });
  });
}
