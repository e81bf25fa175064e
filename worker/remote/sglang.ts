import { randomUUID } from 'node:crypto';
import { v1 } from '../../proto/contract.js';
import { type EngineClient, engineError } from './engine-client.js';
import {
  commonParameters,
  type EngineDialect,
  type Leg,
  refuser,
  stagesOf,
  wantsRawLogprobs,
} from './engine-dialect.js';

type Logprob = [logprob: number, id: number];

interface Event {
  output_ids?: number[];
  meta_info: {
    completion_tokens?: number;
    cached_tokens?: number;
    finish_reason?: { type: string; message?: string; status_code?: number } | null;
    output_token_logprobs?: Logprob[];
    output_top_logprobs?: Logprob[][];
  };
}

const GRAMMAR_FIELDS: Partial<Record<v1.GrammarKind, string>> = {
  [v1.GrammarKind.GRAMMAR_KIND_JSON_SCHEMA]: 'json_schema',
  [v1.GrammarKind.GRAMMAR_KIND_REGEX]: 'regex',
  [v1.GrammarKind.GRAMMAR_KIND_EBNF]: 'ebnf',
  [v1.GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG]: 'structural_tag',
};
const refuse = refuser('sglang');

/** It has no `score`, because SGLang does not give the rank of a prompt token. */
export async function sglangDialect(client: EngineClient): Promise<EngineDialect> {
  return {
    reservedTokens: 2,
    adapterRoutes: '',

    check(submission) {
      const { sampling } = submission;
      const { temperature, topP, topK, minP } = sampling;
      refuse(sampling.allowedTokenIds.length > 0, 'allowed_token_ids');
      refuse(sampling.repetitionPenalty !== 1, 'repetition_penalty', '(SGLang leaves the prompt out of it)');
      refuse(temperature > 0 && temperature < 1e-6, 'temperature', 'between 0 and 1e-6');
      const stacked = temperature > 0 && topP < 1 && (topK > 0 || minP > 0);
      refuse(stacked, 'top_p', 'together with top_k or min_p (SGLang applies them in another order)');
      if (sampling.logprobs === null) return;
      // SGLang takes its logprobs after the temperature and before the filters.
      const { reshaped, filtered } = stagesOf(submission);
      if (wantsRawLogprobs(sampling)) refuse(reshaped, 'logprobs_mode', '"raw" with a temperature, penalty or mask');
      else refuse(filtered, 'logprobs_mode', '"processed" with top_p, top_k or min_p');
    },

    async *generate(leg) {
      const rid = randomUUID();
      let seen = 0;
      let finish: Event['meta_info']['finish_reason'];
      try {
        for await (const { output_ids = [], meta_info } of client.events<Event>(
          '/generate',
          request(leg, rid),
          leg.call,
        )) {
          finish = meta_info.finish_reason;
          if (finish?.status_code) throw engineError(finish.status_code, finish.message ?? '');
          // Lists are cumulative or not, by a server flag. Either way the new entries are the last ones.
          const fresh = Math.max((meta_info.completion_tokens ?? seen) - seen, 0);
          if (output_ids.length < fresh) throw new Error('The engine counted more tokens than it sent.');
          seen += fresh;
          const tokens = Array.from({ length: fresh }, (_, index) => {
            const id = output_ids.at(index - fresh) as number;
            const [logprob, scored] = meta_info.output_token_logprobs?.at(index - fresh) ?? [];
            const top = meta_info.output_top_logprobs?.at(index - fresh);
            const alternatives = top?.map(([value, token]): [number, number] => [token, value]);
            return { id, logprob: scored === id ? logprob : undefined, alternatives };
          });
          yield { tokens, cachedTokens: meta_info.cached_tokens, finish: finish?.type };
        }
      } finally {
        // SGLang may take seconds to notice a hang-up. It matches IDs by prefix, and no UUID starts another.
        if (!finish) client.text('/abort_request', { rid }).catch(() => {});
      }
    },
  };
}

function request(
  { submission, inputIds, maxTokens, minTokens, seed, cacheSalt, adapter, stopsAtEos }: Leg,
  rid: string,
) {
  const { sampling, grammar } = submission;
  return {
    rid,
    input_ids: inputIds,
    stream: true,
    return_logprob: sampling.logprobs !== null,
    logprob_start_len: -1,
    top_logprobs_num: sampling.logprobs ?? 0,
    extra_key: cacheSalt,
    lora_path: adapter,
    sampling_params: {
      ...commonParameters(submission),
      max_new_tokens: maxTokens,
      min_new_tokens: minTokens,
      sampling_seed: seed,
      // This also switches the stop tokens off, so the worker watches for them itself.
      ignore_eos: !stopsAtEos,
      ...(grammar && { [GRAMMAR_FIELDS[grammar.kind] as string]: grammar.source }),
    },
  };
}
