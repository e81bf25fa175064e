import { randomUUID } from 'node:crypto';
import { v1 } from '../../proto/contract.js';
import { type EngineClient, EngineError } from './engine-client.js';
import {
  commonParameters,
  type EngineDialect,
  type Leg,
  modeOf,
  refuser,
  type SampledToken,
  sameLogprobs,
  stagesByMode,
  type VersionSpan,
} from './engine-dialect.js';

type Logprob = [logprob: number, id: number];

interface Event {
  output_ids?: number[];
  meta_info: {
    completion_tokens?: number;
    cached_tokens?: number;
    weight_version?: string;
    weight_versions?: VersionSpan[];
    finish_reason?: { type: string; message?: string; status_code?: number; matched?: unknown } | null;
    output_token_logprobs?: Logprob[];
    output_top_logprobs?: Logprob[][];
  };
}

interface ServerInfo {
  max_req_input_len?: number;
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
  const info = await client.json<ServerInfo>('/server_info');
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
      const wanted = modeOf(sampling);
      const same = sameLogprobs(submission, stagesByMode[wanted], ['adjustments', 'temperature']);
      refuse(!same, 'logprobs_mode', `"${wanted}" with these settings`);
    },

    async *generate(leg) {
      const rid = randomUUID();
      let seen = 0;
      let finish: Event['meta_info']['finish_reason'];
      try {
        for await (const event of client.events<Event>('/generate', request(leg, rid), leg.call)) {
          finish = event.meta_info.finish_reason;
          if (finish?.status_code) throw new EngineError(finish.status_code, finish.message ?? '');
          // It then puts an EOS token that was never sampled in place of the bad one.
          if (finish?.matched === 'NaN happened') throw new Error("The engine's logits were NaN.");
          const tokens = freshTokens(event, seen);
          seen += tokens.length;
          const { cached_tokens: cachedTokens, weight_version: label, weight_versions: spans } = event.meta_info;
          yield { tokens, cachedTokens, finish: finish?.type, label, spans };
        }
      } finally {
        // SGLang may take seconds to notice a hang-up. It matches IDs by prefix, and no UUID starts another.
        if (!finish) client.text('/abort_request', { rid }, { admin: true }).catch(() => {});
      }
    },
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
  const [logprobs, tops] = [fresh(meta_info.output_token_logprobs), fresh(meta_info.output_top_logprobs)];
  return ids.map((id, index) => {
    const [logprob, scored] = logprobs[index] ?? [];
    const alternatives = tops[index]?.map(([value, token]): [number, number] => [token, value]);
    return { id, logprob: scored === id ? logprob : undefined, alternatives };
  });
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
