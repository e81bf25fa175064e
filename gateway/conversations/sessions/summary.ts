import { RawJson } from '../../ground/json/stringify.js';
import type { SessionState } from './session-state.js';

/** What every list and export says of a session as a whole. */
export function summaryOf(id: string, { settings, running, lost, errors }: SessionState, showReward: boolean) {
  const { reward = null, group = null, metadata = '{}', sampling = '{}', model = null, closed = false } = settings;
  return {
    id,
    reward: showReward ? reward : undefined,
    group,
    metadata: new RawJson(metadata),
    sampling: new RawJson(sampling),
    model,
    closed,
    running: running.length,
    lost,
    errors,
  };
}
