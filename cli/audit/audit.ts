import { type Drift, findDrift } from './drift.js';
import { type GatewayClient, GatewayError } from './gateway-client.js';
import type { RecordedTurn } from './trajectories.js';

export interface AuditSettings {
  /** The largest gap between a recorded logprob and its new score that passes. */
  tolerance: number;
  /** How many turns are scored at once. */
  concurrency: number;
}

export interface TurnAudit {
  id: string;
  /** `refused`: the gateway would not score the turn as it was recorded. */
  status: 'ok' | 'mismatch' | 'refused' | 'not_checked';
  /** Why some or all of the tokens were not checked. */
  reason?: string;
  tokens: number;
  checked_tokens: number;
  weight_versions: string[];
  /** Of the checked tokens. `position` is that of the largest gap, in the output. */
  gap: { max: number; mean: number; position: number } | null;
  drift: Drift | null;
}

/** What `tokenwire audit --json` prints. */
export interface AuditReport {
  version: 1;
  /** No turn is a mismatch or was refused. */
  passed: boolean;
  /** The store has evicted some of the session, which fails it. */
  lost?: true;
  tolerance: number;
  served_weight_version: string;
  turns: TurnAudit[];
}

export async function audit(turns: RecordedTurn[], gateway: GatewayClient, settings: AuditSettings) {
  const { tolerance, concurrency } = settings;
  const served = await gateway.servedVersion();
  const audits: TurnAudit[] = [];
  const queue = turns.entries();
  const work = async () => {
    for (const [index, turn] of queue) audits[index] = await auditTurn(turn, gateway, served, tolerance);
  };
  await Promise.all(Array.from({ length: concurrency }, work));

  const passed = audits.every(({ status }) => status === 'ok' || status === 'not_checked');
  return { version: 1, passed, tolerance, served_weight_version: served, turns: audits } satisfies AuditReport;
}

async function auditTurn(turn: RecordedTurn, gateway: GatewayClient, served: string, tolerance: number) {
  const unchecked: TurnAudit = {
    id: turn.id,
    status: 'not_checked',
    tokens: turn.output.length,
    checked_tokens: 0,
    weight_versions: [...new Set(turn.versions)].filter((version) => version !== undefined),
    gap: null,
    drift: null,
  };
  const refused = (reason: string): TurnAudit => ({ ...unchecked, status: 'refused', reason });
  if (turn.output.length === 0) return { ...unchecked, reason: 'nothing was sampled' };
  if (turn.versions.includes(undefined)) return refused('a sampled token has no weight version');

  try {
    unchecked.drift = await findDrift(turn, gateway);
    const { lora_path: adapter } = turn.sampling;
    if (!turn.versions.includes(adapter ? await gateway.servedVersion(adapter) : served))
      return { ...unchecked, reason: 'its weights are gone' };
    const scores = await gateway.score(turn);
    if (scores.length !== turn.output.length) return refused(`its settings end it after ${scores.length} tokens`);

    // The weights may have changed during the turn, or may change during the audit.
    const gaps = scores.flatMap(({ logprob, version }, position) =>
      version === turn.versions[position]
        ? [{ position, size: Math.abs(logprob - (turn.logprobs[position] ?? 0)) }]
        : [],
    );
    if (gaps.length === 0) return { ...unchecked, reason: 'its weights are gone' };
    const worst = gaps.reduce((a, b) => (b.size > a.size ? b : a));
    const mean = gaps.reduce((total, { size }) => total + size, 0) / gaps.length;
    return {
      ...unchecked,
      status: worst.size > tolerance ? 'mismatch' : 'ok',
      reason: gaps.length < scores.length ? 'some of its weights are gone' : undefined,
      checked_tokens: gaps.length,
      gap: { max: worst.size, mean, position: worst.position },
    } satisfies TurnAudit;
  } catch (error) {
    if (error instanceof GatewayError && error.status === 400) return refused(error.message);
    if (error instanceof GatewayError && error.status === 404) return { ...unchecked, reason: 'its adapter is gone' };
    throw error;
  }
}
