import { v1 } from '../../proto/contract.js';
import type { EngineClient } from './engine-client.js';
import {
  commonParameters,
  type EngineDialect,
  isLogprob,
  type Leg,
  modeOf,
  refuser,
  sameLogprobs,
  stagesByMode,
  topLogprobs,
  type VersionSpan,
} from './engine-dialect.js';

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
  }[];
  prompt_logprobs?: (Record<number, { logprob: number; rank: number }> | null)[];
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

/** vLLM's --logprobs-mode holds for the whole server and no route reports it, so one forced token is sampled to see. */
async function probeLogprobsMode(client: EngineClient): Promise<'raw' | 'processed' | 'logits'> {
  const sampling_params = { max_tokens: 1, temperature: 1, allowed_token_ids: [0], logprobs: 2 };
  const answer = await client.json<Answer>(PATH, { token_ids: [1, 2, 3], sampling_params });
  const { logprob = Number.NaN, top_logprobs = [] } = answer.choices[0]?.logprobs?.content[0] ?? {};
  if (Math.abs(logprob) < 1e-6) return 'processed';
  return logprob < 0 && top_logprobs.every((each) => isLogprob(each.logprob) && each.logprob <= 0) ? 'raw' : 'logits';
}

export async function vllmDialect(client: EngineClient): Promise<EngineDialect> {
  const mode = await probeLogprobsMode(client);
  if (mode === 'logits') throw new Error('vLLM returns logits. Start it with --logprobs-mode processed_logprobs.');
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

    check(submission) {
      const { sampling } = submission;
      const wanted = modeOf(sampling);
      const differs = sampling.logprobs !== null && !sameLogprobs(submission, stagesByMode[wanted], stagesByMode[mode]);
      const advice = wanted === 'tempered' ? '' : `, unless vLLM runs with --logprobs-mode ${wanted}_logprobs`;
      refuse(differs, 'logprobs_mode', `"${wanted}" here${advice}`);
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
      const body = { ...request(leg, samplingParameters(leg)), stream: true };
      for await (const { choices } of client.events<Answer>(PATH, body, leg.call)) {
        for (const { token_ids, logprobs, finish_reason, weight_versions } of choices) {
          const tokens = (token_ids ?? []).map((id, index) => {
            const entry = logprobs?.content[index];
            return { id, logprob: entry?.logprob, alternatives: entry?.top_logprobs?.map(pairOf) };
          });
          yield { tokens, finish: finish_reason, spans: weight_versions ?? undefined };
        }
      }
    },

    // vLLM does not stream prompt scores, and must sample a token to give them.
    async score(leg, from) {
      const { promptIds, sampling } = leg.submission;
      const parameters = { max_tokens: 1, prompt_logprobs: sampling.promptLogprobs };
      const answer = await client.json<Answer>(PATH, request({ ...leg, inputIds: promptIds }, parameters), leg.call);
      const positions = promptIds.slice(from).map((id, index) => {
        const entries = answer.prompt_logprobs?.[from + index];
        const own = entries?.[id];
        if (typeof own?.logprob !== 'number')
          throw new Error(`The engine gave no score for prompt position ${from + index}.`);
        const pairs = Object.entries(entries ?? {}).map(([key, { logprob }]): [number, number] => [
          Number(key),
          logprob,
        ]);
        return { ...own, top: topLogprobs(pairs, sampling.promptLogprobs) };
      });
      return {
        start: from,
        logprobs: positions.map(({ logprob }) => (isLogprob(logprob) ? logprob : -Infinity)),
        ranks: positions.map(({ rank }) => rank),
        topLogprobs: sampling.promptLogprobs > 0 ? positions.map(({ top }) => top) : [],
      };
    },
  };
}

function request({ inputIds, cacheSalt, adapter }: Leg, parameters: object) {
  return {
    model: adapter,
    token_ids: inputIds,
    cache_salt: cacheSalt,
    sampling_params: { ...parameters, detokenize: false },
  };
}

function samplingParameters({ submission, maxTokens, minTokens, seed }: Leg) {
  const { sampling, grammar } = submission;
  return {
    ...commonParameters(submission),
    max_tokens: maxTokens,
    min_tokens: minTokens,
    // Without one, replicas that were started alike draw the same random numbers.
    seed,
    // The stop tokens say whether EOS stops.
    ignore_eos: true,
    allowed_token_ids: sampling.allowedTokenIds.length > 0 ? sampling.allowedTokenIds : undefined,
    // A list starts with the sampled token, which can push out the last alternative.
    logprobs: sampling.logprobs === null ? undefined : sampling.logprobs && sampling.logprobs + 1,
    structured_outputs: grammar ? { [GRAMMAR_FIELDS[grammar.kind] as string]: grammar.source } : undefined,
  };
}

function pairOf({ token_id, token, logprob }: Logprob): [number, number] {
  return [token_id ?? Number(token?.replace('token_id:', '')), logprob];
}
