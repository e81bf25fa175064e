import { wants } from '../../../proto/columns.js';
import { v1 } from '../../../proto/contract.js';
import { readNpy } from '../../../proto/npy.js';
import type { EngineClient } from './engine-client.js';
import {
  candidateRows,
  commonParameters,
  type EngineDialect,
  type Leg,
  refuser,
  type SampledToken,
  type VersionSpan,
  WITHOUT_ROUTES,
} from './engine-dialect.js';
import { compactInput, expectReading, hasImages, imageUrls } from './engine-images.js';
import { modeOf, stagesByMode, stagesUsed } from './logprob-kinds.js';
import type { VllmInfo } from './server-info.js';
import { VllmMasks } from './vllm-masks.js';

/** Older versions write the token as "token_id:41". */
interface Logprob {
  token_id?: number;
  token?: string;
  logprob: number;
  top_logprobs?: Logprob[];
}

interface Answer {
  choices: {
    token_ids?: number[];
    finish_reason?: string;
    logprobs?: { content: Logprob[] };
    weight_versions?: VersionSpan[] | null;
    sampling_mask?: number[][] | null;
    routed_experts?: string | null;
  }[];
  /** In a stream's first event. */
  prompt_token_ids?: number[] | null;
  prompt_logprobs?: (Record<number, { logprob: number; rank: number }> | null)[];
  prompt_token_id_logprobs?: string | null;
}

const PATH = '/inference/v1/generate';
const GRAMMAR_FIELDS: Partial<Record<v1.GrammarKind, string>> = {
  [v1.GrammarKind.GRAMMAR_KIND_JSON_SCHEMA]: 'json',
  [v1.GrammarKind.GRAMMAR_KIND_REGEX]: 'regex',
  [v1.GrammarKind.GRAMMAR_KIND_EBNF]: 'grammar',
  [v1.GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG]: 'structural_tag',
};
/** The sizes of its sampler's tables. It does not check a request against them, and dies of one that is larger. */
const MOST = { listedTokens: 1024, maskedStopTokens: 128 };
const refuse = refuser('vllm');

/** From version 0.36 on, it scores a prompt from a given position, and takes what lies before from its cache. */
const scoringFrom = (from: number) => ({ prompt_logprob_start: from - 1, skip_reading_prefix_cache: false });

async function scoresFromCache(client: EngineClient): Promise<boolean> {
  const sampling_params = { max_tokens: 1, top_k: 1, prompt_logprobs: 0, ...scoringFrom(2) };
  const answer = await client.json<Answer>(PATH, { token_ids: [1, 2, 3], sampling_params }).catch((error) => {
    if (error.code !== v1.ErrorCode.ERROR_CODE_INVALID) throw error;
  });
  return answer?.prompt_logprobs?.[1] === null;
}

/** The engine runs with --logprobs-mode processed_logprobs. */
export async function vllmDialect(client: EngineClient, { vllm_config }: VllmInfo): Promise<EngineDialect> {
  const { max_model_len: context = Infinity, enable_trace_replay } = vllm_config.model_config;
  const masks = new VllmMasks(vllm_config.model_config);
  const givesRoutes = Boolean(vllm_config.aux_output_config?.enable_return_routed_experts);
  const fromCache = await scoresFromCache(client);
  // In its V1 model runner, given tokens empty the lists of every other request in the batch. These two rule that one out.
  const scoresGiven = Boolean(enable_trace_replay) || fromCache;
  return {
    reservedTokens: 0,
    aliveRoute: '/health',
    adapters: {
      routes: '/v1',
      admin: false,
      needs: '--enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, a --max-lora-rank that fits',
      ignores: [],
      unknown: /404: The model .* does not exist/,
    },

    masksAll: masks.all,
    forcesTokens: enable_trace_replay,
    scoresFromCache: fromCache,
    scoresGiven,
    // It must sample a token to score a prompt.
    longestScored: context - 1,
    stagesOf: () => stagesByMode.processed,

    check(submission, scoresPrompt) {
      const { sampling, grammar } = submission;
      masks.check(submission);
      refuse(!givesRoutes && wants(sampling, 'routed_experts'), 'return_routed_experts', WITHOUT_ROUTES);
      const needs = 'before vLLM 0.36, without --enable-trace-replay';
      refuse(!scoresGiven && sampling.givenTokenIds.length > 0, 'logprob_token_ids', needs);
      refuse(!fromCache && sampling.candidateWidth > 0, 'candidates', 'before vLLM 0.36');
      const filtered = modeOf(sampling) === 'processed' && stagesUsed(submission).filters;
      refuse(
        !scoresGiven && filtered && sampling.forcedTokenIds.length > 0,
        'forced_token_ids',
        `with processed logprobs under a filter, ${needs}`,
      );
      const lists = scoresPrompt || Boolean(sampling.logprobs) || (wants(sampling, 'loss_mask') && Boolean(grammar));
      const beside = "together with top logprobs, prompt scores or a grammar's loss mask";
      refuse(sampling.givenTokenIds.length > 0 && lists, 'logprob_token_ids', beside);
      refuse(sampling.temperature > 0 && sampling.temperature < 0.01, 'temperature', 'between 0 and 0.01');
      refuse(
        sampling.logitBias.some(({ bias }) => Math.abs(bias) > 100),
        'logit_bias',
        'beyond 100',
      );
      const { listedTokens, maskedStopTokens } = MOST;
      refuse(sampling.logitBias.length > listedTokens, 'logit_bias', `with over ${listedTokens} tokens`);
      refuse(sampling.allowedTokenIds.length > listedTokens, 'allowed_token_ids', `with over ${listedTokens} tokens`);
      const manyStops = sampling.minTokens > 0 && new Set(sampling.stopTokenIds).size > maskedStopTokens;
      refuse(manyStops, 'min_tokens', `together with over ${maskedStopTokens} stop tokens`);
    },

    async *generate(leg) {
      const { sampling } = leg.submission;
      const parameters = {
        ...samplingParameters(masks.withLists(leg)),
        ...masks.parameters(sampling),
        // It sends them to every request, so one that has no use for them starts late.
        routed_experts_prompt_start: givesRoutes ? (leg.routesFrom ?? leg.inputIds.length) : undefined,
      };
      const body = { ...request(leg, parameters), stream: true };
      let checked = false;
      for await (const { choices, prompt_token_ids } of client.events<Answer>(PATH, body, leg.call)) {
        if (!checked) expectReading(leg, prompt_token_ids);
        checked = true;
        for (const { token_ids, logprobs, finish_reason, weight_versions, sampling_mask, routed_experts } of choices) {
          const tokens = (token_ids ?? []).map((id, index) =>
            masks.added(tokenOf(id, logprobs?.content[index], leg), sampling, sampling_mask?.[index]),
          );
          const routes = routed_experts && leg.routesFrom !== undefined ? readNpy(routed_experts).values : undefined;
          yield { tokens, finish: finish_reason, spans: weight_versions ?? undefined, routes };
        }
      }
    },

    // vLLM does not stream prompt scores.
    async score(leg, from) {
      const { promptLogprobs, candidateWidth: width, candidateIds } = leg.submission.sampling;
      const parameters = {
        max_tokens: 1,
        top_k: 1,
        routed_experts_prompt_start: givesRoutes ? leg.inputIds.length : undefined,
        prompt_logprobs: promptLogprobs,
        prompt_logprob_token_ids: candidateRows(leg, from),
        ...(fromCache && scoringFrom(from)),
      };
      const answer = await client.json<Answer>(PATH, request(leg, parameters), leg.call);
      expectReading(leg, answer.prompt_token_ids);
      const given = answer.prompt_token_id_logprobs ? readNpy(answer.prompt_token_id_logprobs).values : [];
      if (given.length !== candidateIds.length) throw new Error('The engine left out the logprobs of candidates.');
      return leg.inputIds.slice(from).map((id, index) => {
        const entries = answer.prompt_logprobs?.[from + index] ?? {};
        const own = entries[id];
        if (typeof own?.logprob !== 'number') throw new Error(`The engine gave no score for position ${from + index}.`);
        const alternatives = Object.entries(entries).map(([key, { logprob }]): [number, number] => [
          Number(key),
          logprob,
        ]);
        return {
          logprob: own.logprob,
          rank: own.rank,
          alternatives,
          given: [...given.slice(index * width, (index + 1) * width)],
        };
      });
    },
  };
}

function request(leg: Leg, parameters: object) {
  const { submission, cacheSalt, adapter } = leg;
  return {
    model: adapter,
    token_ids: compactInput(leg),
    content_parts: imageUrls(leg)?.map((url) => ({ type: 'image_url', url })),
    return_token_ids: hasImages(leg) || undefined,
    cache_salt: cacheSalt,
    // A grammar holds from the leg's first token. With a reasoning parser, vLLM would wait for </think>.
    reasoning_ended: submission.grammar ? true : undefined,
    sampling_params: { ...parameters, detokenize: false },
  };
}

function samplingParameters({ submission, maxTokens, minTokens, seed, forcedIds }: Leg) {
  const { sampling, grammar } = submission;
  const given = sampling.givenTokenIds;
  const listed = given.length || sampling.logprobs;
  return {
    ...commonParameters(submission),
    max_tokens: maxTokens,
    min_tokens: minTokens,
    seed,
    // The stop tokens say whether EOS stops.
    ignore_eos: true,
    allowed_token_ids: sampling.allowedTokenIds.length > 0 ? sampling.allowedTokenIds : undefined,
    // A list starts with the sampled token, which can push out the last one. The two fields must have one length.
    logprobs: listed === null ? undefined : listed && listed + 1,
    logprob_token_ids: given.length > 0 ? [...given, given[0]] : undefined,
    trace_decode_token_ids: forcedIds,
    structured_outputs: grammar ? { [GRAMMAR_FIELDS[grammar.kind] as string]: grammar.source } : undefined,
  };
}

/** Given tokens come in place of the best ones. */
function tokenOf(id: number, entry: Logprob | undefined, { submission }: Leg): SampledToken {
  const { givenTokenIds } = submission.sampling;
  const pairs = entry?.top_logprobs?.map(pairOf);
  if (givenTokenIds.length === 0) return { id, logprob: entry?.logprob, alternatives: pairs };
  const listed = new Map(pairs);
  return { id, logprob: entry?.logprob, given: givenTokenIds.flatMap((each) => listed.get(each) ?? []) };
}

function pairOf({ token_id, token, logprob }: Logprob): [number, number] {
  return [token_id ?? Number(token?.replace('token_id:', '')), logprob];
}
