// What a trainer needs to replay a rollout: sampling masks and routed experts.
import { invalid } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';
import type { Model } from '../model.js';
import { asksForMask, type ReplayFields } from './replay-fields.js';

/** What a prompt's reply and its session are to have. */
export interface Replay {
  /** As the request has them, which decides their spelling. */
  asked: ReplayFields;
  returnsMask: boolean;
  recordsMask: boolean;
  /** The first position of the routed experts in the reply, and of those in the record, if there are any. */
  returnsRoutesFrom: number | undefined;
  recordsRoutesFrom: number | undefined;
  /** Of one position's routed experts. */
  routesShape: number[];
}

/** On vLLM's routes its flag returns routed experts to every request. A dense model has none, and serves as before. */
export function withRoutesByFlag<Fields extends ReplayFields>({ replay, description }: Model, fields: Fields): Fields {
  if (!replay.enableReturnRoutedExperts || !description.routing) return fields;
  return { ...fields, return_routed_experts: fields.return_routed_experts ?? true };
}

/** A mask needs a bound on its length. A greedy token's is that token, so it is drawn with a top-k of 1. */
export function boundForMask({ replay }: Model, drawn: { temperature: number; topK: number }): typeof drawn {
  const { temperature, topK } = drawn;
  const { maxSamplingMask: most } = replay;
  if (temperature === 0) return { temperature: 1, topK: 1 };
  if (topK > most)
    throw invalid('top_k', `${topK} exceeds the limit of ${most} for a sampling mask (--max-sampling-mask)`);
  return { temperature, topK: topK || most };
}

export function checkReplayFields({ description }: Model, fields: ReplayFields): void {
  if ((fields.return_routed_experts || fields.kept?.return_routed_experts) && !description.routing) {
    throw invalid('return_routed_experts', 'needs a mixture of experts, and this model is none');
  }
  if (fields.return_sampling_mask) return;
  if (fields.sampling_logprobs_mode === 'support')
    throw invalid('sampling_logprobs_mode', 'needs return_sampling_mask');
  if (fields.return_flat_raw_sampling_mask)
    throw invalid('return_flat_raw_sampling_mask', 'needs return_sampling_mask');
}

/** Where a prompt's turns go. `routesEnd` is where the routed experts end that the store has of that prompt. */
export interface Storing {
  routesEnd: number;
  inSession: boolean;
}

export function resolveReplay(model: Model, fields: ReplayFields, promptLength: number, storing?: Storing): Replay {
  const { routing } = model.description;
  const kept = storing && fields.kept;
  const returnsRoutesFrom = fields.return_routed_experts ? routesStart(fields, promptLength) : undefined;
  const keepsRoutes =
    kept?.return_routed_experts ?? (storing?.inSession && routing && model.replay.enableReturnRoutedExperts);
  const routed = returnsRoutesFrom !== undefined || keepsRoutes;
  const recordsRoutesFrom = routed
    ? Math.min(returnsRoutesFrom ?? Infinity, storing?.routesEnd ?? Infinity)
    : undefined;
  const { layers = 0, perToken = 0 } = routing ?? {};
  const count = (promptLength - (recordsRoutesFrom ?? promptLength)) * layers * perToken;
  if (count > limits.promptRoutes) {
    const message = `the prompt has ${count} routed experts, past the limit of ${limits.promptRoutes}. Give a later start`;
    throw invalid('return_routed_experts', message);
  }
  const returnsMask = asksForMask(fields);
  const recordsMask = returnsMask || Boolean(kept?.return_sampling_mask);
  return {
    asked: fields,
    returnsMask,
    recordsMask,
    returnsRoutesFrom,
    recordsRoutesFrom,
    routesShape: [layers, perToken],
  };
}

function routesStart(fields: ReplayFields, promptLength: number): number {
  const param = fields.routed_experts_start_len ? 'routed_experts_start_len' : 'routed_experts_prompt_start';
  const start = fields[param] ?? 0;
  if (start > promptLength) throw invalid(param, `${start} exceeds the prompt's ${promptLength} tokens`);
  return start < 0 ? promptLength - 1 : start;
}
