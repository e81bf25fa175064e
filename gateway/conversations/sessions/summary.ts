import { RawJson } from '../../ground/json/stringify.js';
import type { SessionState } from './session-state.js';

/** What every list and export says of a session as a whole. */
export function summaryOf(id: string, { settings, running, lost, errors }: SessionState) {
  const { reward = null, group = null, metadata = '{}', sampling = '{}', model = null, closed = false } = settings;
  return {
    id,
    reward,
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
