import { type Drift, findDrift } from './drift.js';
import { type GatewayClient, GatewayError, type Score } from './gateway-client.js';
import { type Differences, findDifferences, type ReplayName } from './replay-data.js';
import type { ColumnName, RecordedSession, RecordedTurn } from './trajectories.js';

export interface AuditSettings {
  /** The largest gap between a recorded logprob and its new score that passes. */
  tolerance: number;
  /** The largest share of a turn's positions at which its sampling masks, or its routed experts, may differ. */
  maxDiffering?: number;
  /** How many turns are scored at once. */
  concurrency: number;
  /** Tokens that cannot be checked are no reason not to pass, as long as some could. */
  allowUnchecked?: boolean;
}

export interface TurnAudit {
  id: string;
  /** `refused`: the gateway would not score the turn as it was recorded. */
  status: 'ok' | 'mismatch' | 'refused' | 'not_checked';
  /** Why some or all of the tokens were not checked. */
  reason?: string;
  tokens: number;
  checked_tokens: number;
  /** The columns that the export has, and those that could not be computed again for the checked tokens. */
  columns: (ColumnName | ReplayName)[];
  unchecked_columns: (ColumnName | ReplayName)[];
  weight_versions: string[];
  /** Of the checked tokens, in every column. `column` and `position`, in the output, are those of the largest gap. */
  gap: { max: number; mean: number; column: ColumnName; position: number } | null;
  differences: Differences;
  drift: Drift | null;
}

/** What `tokenwire audit --json` prints. */
export interface AuditReport {
  version: 1;
  passed: boolean;
  /** `incomplete`: nothing is known to be wrong, but too little was checked. */
  outcome: 'passed' | 'failed' | 'incomplete';
  /** The store has lost some of the session, which fails it. */
  lost?: true;
  /** How many turns were still running, and so were not checked. */
  running?: number;
  tolerance: number;
  served_weight_version: string;
  turns: TurnAudit[];
}

export async function audit(
  { turns, lost, running }: RecordedSession,
  gateway: GatewayClient,
  settings: AuditSettings,
): Promise<AuditReport> {
  const { tolerance, concurrency, allowUnchecked } = settings;
  const served = await gateway.servedVersion();
  const audits: TurnAudit[] = [];
  const queue = turns.entries();
  const work = async () => {
    for (const [index, turn] of queue) audits[index] = await auditTurn(turn, gateway, served, settings);
  };
  await Promise.all(Array.from({ length: concurrency }, work));

  const failed = lost || audits.some(({ status }) => status === 'mismatch' || status === 'refused');
  const checkedAll =
    running === 0 && audits.every((turn) => turn.checked_tokens === turn.tokens && turn.unchecked_columns.length === 0);
  const checkedEnough = audits.some((turn) => turn.checked_tokens > 0) && (checkedAll || allowUnchecked);
  const outcome = failed ? 'failed' : checkedEnough ? 'passed' : 'incomplete';
  return {
    version: 1,
    passed: outcome === 'passed',
    outcome,
    lost: lost || undefined,
    running: running || undefined,
    tolerance,
    served_weight_version: served,
    turns: audits,
  };
}

/** The `logprobs_mode` that gives a column of this turn. */
function modeOf(column: ColumnName, { sampling }: RecordedTurn): string {
  if (column === 'sampling_logprobs') return 'processed';
  const mode = column === 'logprobs' ? String(sampling.logprobs_mode ?? 'processed') : column.replace('_logprobs', '');
  // One pass then serves both columns.
  return mode === 'tempered' && (sampling.temperature === 1 || sampling.temperature === 0) ? 'raw' : mode;
}

async function auditTurn(turn: RecordedTurn, gateway: GatewayClient, served: string, settings: AuditSettings) {
  const { tolerance, maxDiffering = 0 } = settings;
  const replayed: ReplayName[] = [];
  if (turn.masks) replayed.push('sampling_mask');
  if (turn.routes) replayed.push('routed_experts');
  const unchecked: TurnAudit = {
    id: turn.id,
    status: 'not_checked',
    tokens: turn.output.length,
    checked_tokens: 0,
    columns: [...turn.columns.keys(), ...replayed],
    unchecked_columns: [],
    weight_versions: [...new Set(turn.versions)].filter((version) => version !== undefined),
    gap: null,
    differences: {},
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

    const passes = new Map<string, Score[]>();
    for (const mode of new Set([...turn.columns.keys()].map((column) => modeOf(column, turn)))) {
      const scores = await gateway.score(turn, mode).catch((error) => {
        // Another engine cannot force tokens under every setting. The modes that ignore those settings still work.
        const unable = error instanceof GatewayError && error.param === 'forced_token_ids';
        if (!unable || mode !== 'processed' || turn.columns.size === 1) throw error;
      });
      if (!scores) continue;
      if (scores.length !== turn.output.length) return refused(`its settings end it after ${scores.length} tokens`);
      passes.set(mode, scores);
    }

    const columns = [...turn.columns.keys()].filter((column) => passes.has(modeOf(column, turn)));

    // The weights may have changed during the turn, or may change during the audit.
    const onSameWeights = [...turn.output.keys()].filter((position) =>
      [...passes.values()].every((scores) => scores[position]?.version === turn.versions[position]),
    );
    const checked = onSameWeights.filter((position) => !turn.mixed[position]);
    const differences = checked.length > 0 ? await findDifferences(turn, gateway, checked) : {};
    const unreplayed = checked.length > 0 ? replayed.filter((name) => !differences[name]) : [];
    const reasons = [
      onSameWeights.length < turn.output.length && `${onSameWeights.length > 0 ? 'some of ' : ''}its weights are gone`,
      checked.length < onSameWeights.length && 'some tokens read the keys and values of older weights',
      columns.length < turn.columns.size && 'its engine cannot score processed logprobs under these settings',
      unreplayed.length > 0 && `its ${unreplayed.join(' and ')} could not be computed again`,
    ];
    const reason = reasons.filter(Boolean).join(', and ') || undefined;
    if (checked.length === 0) return { ...unchecked, reason };

    const gaps = columns.flatMap((column) => {
      const recorded = turn.columns.get(column) as number[];
      const scores = passes.get(modeOf(column, turn)) as Score[];
      return checked.map((position) => {
        const size = Math.abs((scores[position] as Score).logprob - (recorded[position] as number));
        return { column, position, size };
      });
    });
    const worst = gaps.reduce((a, b) => (b.size > a.size ? b : a));
    const mean = gaps.reduce((total, { size }) => total + size, 0) / gaps.length;
    const differs = Object.values(differences).some(({ positions, differing }) => differing > maxDiffering * positions);
    return {
      ...unchecked,
      status: worst.size > tolerance || differs ? 'mismatch' : 'ok',
      reason,
      checked_tokens: checked.length,
      unchecked_columns: [...[...turn.columns.keys()].filter((column) => !columns.includes(column)), ...unreplayed],
      differences,
      gap: { max: worst.size, mean, column: worst.column, position: worst.position },
    } satisfies TurnAudit;
  } catch (error) {
    if (error instanceof GatewayError && error.status === 400) return refused(error.message);
    if (error instanceof GatewayError && error.status === 404) return { ...unchecked, reason: 'its adapter is gone' };
    throw error;
  }
}
