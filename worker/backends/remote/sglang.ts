import { randomUUID } from 'node:crypto';
import { wants } from '../../../proto/columns.js';
import { MOST_ALTERNATIVES, v1 } from '../../../proto/contract.js';
import { numbersOf } from '../../../proto/npy.js';
import { Refusal } from '../../ground/refusal.js';
import { type EngineClient, EngineError } from './engine-client.js';
import {
  candidateRows,
  commonParameters,
  type EngineDialect,
  type Leg,
  refuser,
  type SampledToken,
  type SamplingMask,
  type TokenScores,
  type VersionSpan,
  WITHOUT_ROUTES,
} from './engine-dialect.js';
import { compactInput, expectReading, hasImages, imageUrls } from './engine-images.js';
import { modeOf } from './logprob-kinds.js';
import type { SglangInfo } from './server-info.js';

type Logprob = [logprob: number, id: number];

interface Event {
  prompt_token_ids?: number[];
  output_ids?: number[];
  meta_info: {
    completion_tokens?: number;
    cached_tokens?: number;
    weight_version?: string;
    weight_versions?: VersionSpan[];
    finish_reason?: { type: string; message?: string; status_code?: number; matched?: unknown } | null;
    output_token_logprobs?: Logprob[];
    output_top_logprobs?: Logprob[][];
    output_token_ids_logprobs?: Logprob[][];
    output_token_sampling_mask?: number[][];
    /** The sampled token's, or those of its whole mask. */
    output_token_sampling_logprobs?: (number | number[])[];
    routed_experts?: string;
  };
}

/** Each list starts with the position before the first that is scored. */
interface Scores {
  prompt_token_ids?: number[];
  meta_info: {
    input_token_logprobs?: Logprob[];
    input_top_logprobs?: (Logprob[] | null)[];
    input_token_ids_logprobs?: (Logprob[] | null)[];
  };
}

const GRAMMAR_FIELDS: Partial<Record<v1.GrammarKind, string>> = {
  [v1.GrammarKind.GRAMMAR_KIND_JSON_SCHEMA]: 'json_schema',
  [v1.GrammarKind.GRAMMAR_KIND_REGEX]: 'regex',
  [v1.GrammarKind.GRAMMAR_KIND_EBNF]: 'ebnf',
  [v1.GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG]: 'structural_tag',
};
const refuse = refuser('sglang');

/**
 * SGLang has no list of allowed tokens, so they get this bias, times the temperature if that is above 1. It leaves the
 * others no probability in float32, and rounds a logit by 2e-5.
 */
const ALLOWED_BIAS = 300;

/** If asked for the IDs that it has read, it repeats them in every event. A longer leg asks in a request of its own. */
const repeatsInput = (leg: Leg) => hasImages(leg) && leg.maxTokens <= 8;

export function sglangDialect(client: EngineClient, info: SglangInfo): EngineDialect {
  const { sampling_mask_max_tokens: widestMask = 0 } = info;
  return {
    reservedTokens: 2,
    longestPrompt: info.max_req_input_len,
    // /health samples a token, and so fails during SGLang's own pause. This route asks the scheduler too.
    aliveRoute: '/server_info',
    adapters: {
      routes: '',
      admin: true,
      needs: '--enable-lora',
      ignores: ['use_rslora', 'rank_pattern', 'alpha_pattern'],
      unknown: /adapter that has never been loaded/,
    },

    needsSeeds: info.enable_deterministic_inference,
    scoresGiven: true,
    listsBesideGiven: true,
    scoresFromCache: true,
    stagesOf: (sampling) => (isGreedy(sampling) ? ['adjustments'] : ['adjustments', 'temperature']),

    check({ sampling }) {
      const { temperature, topP, topK, minP } = sampling;
      refuse(sampling.repetitionPenalty !== 1, 'repetition_penalty', '(SGLang leaves the prompt out of it)');
      refuse(temperature > 0 && temperature < 1e-6, 'temperature', 'between 0 and 1e-6');
      const masked = wants(sampling, 'sampling_mask');
      refuse(
        masked && (topK === 0 || topK > widestMask),
        'return_sampling_mask',
        `without a top_k of at most ${widestMask} (see its --sampling-mask-max-tokens)`,
      );
      refuse(
        wants(sampling, 'routed_experts') && !info.enable_return_routed_experts,
        'return_routed_experts',
        WITHOUT_ROUTES,
      );
      // A mask needs a top-k, and tells the trainer what the filters kept, in whichever order.
      const stacked = temperature > 0 && topP < 1 && ((topK > 0 && !masked) || minP > 0);
      refuse(stacked, 'top_p', 'together with top_k or min_p (SGLang applies them in another order)');
      // Only the best tokens show what the filters kept.
      const unbounded = temperature > 0 && !masked && (topK > MOST_ALTERNATIVES || (minP > 0 && topK === 0));
      const filters = `"processed" with a top_k above ${MOST_ALTERNATIVES}, or with min_p and no top_k`;
      refuse(unbounded && modeOf(sampling) === 'processed', 'logprobs_mode', filters);
    },

    async *generate(leg) {
      if (hasImages(leg) && !repeatsInput(leg)) await read(client, leg, {});
      const rid = randomUUID();
      let seen = 0;
      let finish: Event['meta_info']['finish_reason'];
      try {
        for await (const event of client.events<Event>('/generate', request(leg, rid), leg.call)) {
          finish = event.meta_info.finish_reason;
          if (finish?.status_code) throw new EngineError(finish.status_code, finish.message ?? '');
          // It then puts an EOS token that was never sampled in place of the bad one.
          if (finish?.matched === 'NaN happened') throw new Error("The engine's logits were NaN.");
          if (repeatsInput(leg) && seen === 0 && finish?.type !== 'abort') expectReading(leg, event.prompt_token_ids);
          const tokens = freshTokens(event, seen).map((token) => withinAllowed(token, leg));
          seen += tokens.length;
          const { cached_tokens: cachedTokens, weight_version: label, weight_versions: spans } = event.meta_info;
          const { routed_experts: packed } = event.meta_info;
          const routes = packed ? numbersOf(Buffer.from(packed, 'base64'), 'int32') : undefined;
          yield { tokens, cachedTokens, finish: finish?.type, label, spans, routes };
        }
      } finally {
        // SGLang may take seconds to notice a hang-up. It matches IDs by prefix, and no UUID starts another.
        if (!finish) client.text('/abort_request', { rid }, { admin: true }).catch(() => {});
      }
    },

    async score(leg, from) {
      const { submission, inputIds } = leg;
      refuse(
        submission.images.some(({ end }) => end > from),
        'prompt_logprobs',
        'before the end of the last image',
      );
      const candidates = candidateRows(leg, from);
      const { meta_info: lists } = await read(client, leg, {
        ...logprobFields(submission.sampling.promptLogprobs, submission.sampling),
        token_ids_logprob_rows: candidates,
        logprob_start_len: from - 1,
      });
      return inputIds.slice(from).map((id, index) => {
        const own = lists.input_token_logprobs?.[index + 1];
        const top = lists.input_top_logprobs?.[index + 1];
        const given = lists.input_token_ids_logprobs?.[index + 1];
        if (own?.[1] !== id) throw new Error(`The engine gave no score for position ${from + index}.`);
        // A version that does not know the field ignores it.
        refuse(
          candidates?.[index]?.some((each, at) => each !== given?.[at]?.[1]) ?? false,
          'candidates',
          'in this version of SGLang',
        );
        // It gives no rank, so that is known only of a token among the best.
        return { ...scoresOf(own[0], top, given), rank: (top?.findIndex((each) => each[1] === id) ?? -1) + 1 };
      });
    },
  };
}

const inputFields = (leg: Leg) => ({
  input_ids: compactInput(leg),
  image_data: imageUrls(leg),
  extra_key: leg.cacheSalt,
  lora_path: leg.adapter,
});

/** Has it read a leg's input, and sample nothing. */
async function read(client: EngineClient, leg: Leg, fields: object): Promise<Scores> {
  const body = {
    ...inputFields(leg),
    ...fields,
    return_prompt_token_ids: hasImages(leg) || undefined,
    sampling_params: { max_new_tokens: 0 },
  };
  const answer = await client.json<Scores>('/generate', body, leg.call);
  expectReading(leg, answer.prompt_token_ids);
  return answer;
}

/** To SGLang a top-k of 1 is greedy, and whether its logprobs then have the temperature depends on the batch. */
const isGreedy = ({ temperature, topK }: v1.Sampling) => temperature === 0 || topK === 1;

function scoresOf(logprob?: number, top?: Logprob[] | null, given?: Logprob[] | null): TokenScores {
  return { logprob, alternatives: top?.map(([value, id]) => [id, value]), given: given?.map(([value]) => value) };
}

function withinAllowed(token: SampledToken, { submission }: Leg): SampledToken {
  const { allowedTokenIds: allowed, givenTokenIds } = submission.sampling;
  if (allowed.length === 0) return token;
  if (!allowed.includes(token.id)) throw new Refusal('The masks of this request leave no token to sample.');
  return {
    ...token,
    alternatives: token.alternatives?.filter(([id]) => allowed.includes(id)),
    given: token.given?.map((value, at) => (allowed.includes(givenTokenIds[at] as number) ? value : -Infinity)),
  };
}

/** The tokens of an event that come after the first `seen`. */
function freshTokens({ output_ids = [], meta_info }: Event, seen: number): SampledToken[] {
  const { completion_tokens: total = seen, finish_reason: finish } = meta_info;
  // An abort's event may repeat the last token, and be merged with the events before it.
  if (total <= seen || finish?.type === 'abort') return [];
  // By a server flag, a list holds either the new entries or all. Until the end, all may be more than were counted.
  const fresh = <Entry>(list: Entry[] = []) => {
    if (list.length === total - seen) return list;
    return list.length === total || (list.length > total && !finish) ? list.slice(seen, total) : [];
  };
  const ids = fresh(output_ids);
  if (ids.length === 0) throw new Error('The engine counted other tokens than it sent.');
  const logprobs = fresh(meta_info.output_token_logprobs);
  const tops = fresh(meta_info.output_top_logprobs);
  const given = fresh(meta_info.output_token_ids_logprobs);
  const masks = fresh(meta_info.output_token_sampling_mask);
  const maskLogprobs = fresh(meta_info.output_token_sampling_logprobs);
  return ids.map((id, index) => {
    const mask = maskOf(id, masks[index], maskLogprobs[index]);
    const [logprob, scored] = logprobs[index] ?? [];
    return { id, mask, ...scoresOf(scored === id ? logprob : undefined, tops[index], given[index]) };
  });
}

function maskOf(id: number, ids?: number[], values?: number | number[]): SamplingMask | undefined {
  if (!ids) return undefined;
  return Array.isArray(values) ? { ids, logprob: values[ids.indexOf(id)], logprobs: values } : { ids, logprob: values };
}

function logprobFields(count: number | null, { givenTokenIds }: v1.Sampling) {
  return {
    return_logprob: count !== null,
    top_logprobs_num: count ?? 0,
    token_ids_logprob: givenTokenIds.length > 0 ? givenTokenIds : undefined,
  };
}

function allowedAsBias({ allowedTokenIds, logitBias, temperature }: v1.Sampling): Record<number, number> {
  const own = new Map(logitBias.map(({ tokenId, bias }) => [tokenId, bias]));
  return Object.fromEntries(
    allowedTokenIds.map((id) => [id, ALLOWED_BIAS * Math.max(temperature, 1) + (own.get(id) ?? 0)]),
  );
}

function request(leg: Leg, rid: string) {
  const { submission, maxTokens, minTokens, seed, stopsAtEos, routesFrom } = leg;
  const { sampling, grammar } = submission;
  return {
    rid,
    ...inputFields(leg),
    return_prompt_token_ids: repeatsInput(leg) || undefined,
    stream: true,
    ...logprobFields(sampling.logprobs, sampling),
    logprob_start_len: -1,
    return_sampling_mask: wants(sampling, 'sampling_mask') || undefined,
    sampling_logprobs_mode: wants(sampling, 'sampling_mask_logprobs') ? 'support' : undefined,
    ...(routesFrom !== undefined && { return_routed_experts: true, routed_experts_start_len: routesFrom }),
    sampling_params: {
      ...commonParameters(submission),
      ...(isGreedy(sampling) && { temperature: 0 }),
      ...(sampling.allowedTokenIds.length > 0 && { logit_bias: allowedAsBias(sampling) }),
      max_new_tokens: maxTokens,
      min_new_tokens: minTokens,
      sampling_seed: seed,
      // This also switches the stop tokens off, so the worker watches for them itself.
      ignore_eos: !stopsAtEos,
      ...(grammar && { [GRAMMAR_FIELDS[grammar.kind] as string]: grammar.source }),
    },
  };
}
