import { RawJson } from '../../ground/json/stringify.js';
import type { SessionState } from './session-state.js';

/** Unix seconds, to the millisecond. */
export const secondsOf = (ms: number | undefined) => (ms === undefined ? null : Math.round(ms) / 1000);

/** What every list and export says of a session as a whole. */
export function summaryOf(id: string, state: SessionState) {
  const { settings, running, lost, errors } = state;
  const { reward = null, group = null, metadata = '{}', sampling = '{}', model = null, closed = false } = settings;
  return {
    id,
    created: secondsOf(state.created),
    updated: secondsOf(state.updated),
    reward,
    rewards: state.rewards,
    turn_rewards: state.turnRewards,
    untrained_turns: settings.untrainedTurns,
    group,
    metadata: new RawJson(metadata),
    sampling: new RawJson(sampling),
    model,
    weight_version: settings.weight_version,
    min_weight_version: settings.min_weight_version,
    closed,
    taken: state.leasedMs > 0 || undefined,
    running: running.length,
    lost,
    errors,
  };
}

export type Summary = ReturnType<typeof summaryOf>;
