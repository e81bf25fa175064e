import type { ColumnName } from '../../../proto/columns.js';
import type { SamplingFields } from './fields.js';
import type { ColumnModes } from './logprobs-modes.js';
import type { Replay } from './replay.js';

/** What a worker is to send beside the reply's logprobs. A session keeps each kind of logprob that differs. */
export function askedColumns(
  fields: SamplingFields,
  modes: ColumnModes,
  replay: Replay,
  inSession: boolean,
): ColumnName[] {
  const asked: Partial<Record<ColumnName, boolean>> = {
    raw_logprobs: inSession && modes.logprobs !== 'raw',
    tempered_logprobs: inSession && modes.logprobs !== 'tempered' && modes.tempered === 'tempered',
    loss_mask: inSession || fields.return_loss_mask,
    sampling_mask: replay.recordsMask,
    sampling_logprobs: replay.recordsMask,
    sampling_mask_logprobs: fields.sampling_logprobs_mode === 'support',
    routed_experts: replay.recordsRoutesFrom !== undefined,
  };
  return (Object.keys(asked) as ColumnName[]).filter((name) => asked[name]);
}
