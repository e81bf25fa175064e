/**
 * Real arithmetic for a mock engine: a bigram model over the tiny vocabulary, sampled and scored as the sources of vLLM and
 * SGLang do it.
 */
import { crc32 } from 'node:zlib';
import { npyOf, npyOfFloats } from './packed-arrays.js';
import { until } from './processes.js';
import { logSoftmax, referenceDistribution } from './reference-sampler.js';

const VOCABULARY = 489;
const uniform = (...key) => crc32(`${crc32(key.join()) * 2654435761}`) / 2 ** 32;

/** The logits that follow a token. EOS and the other control tokens are never likely. */
export const logitsAfter = (last, weights = 0) =>
  Array.from({ length: VOCABULARY }, (_, id) => (id < 3 ? -30 : 9 * uniform(weights, last, id)));

/** Every grammar is this one: token 40, then one of 50 to 59, and so on in turn. */
export function grammarMask(position) {
  return position % 2 === 0 ? Uint32Array.of(0, 1 << 8) : Uint32Array.of(0, 1023 << 18);
}

/** A row of routed experts for a model of 2 layers, whose tokens go to 2 of 4 experts. */
export const routesAt = (ids, position, weights = 0) =>
  [0, 1, 2, 3].map((slot) => Math.floor(4 * uniform(weights, position, ids[position], slot)));

const routesFrom = (start, ids, weights) => ids.slice(start, -1).flatMap((_, at) => routesAt(ids, start + at, weights));

const ranked = (logprobs) => [...logprobs.keys()].sort((a, b) => logprobs[b] - logprobs[a] || a - b);

/** The next token, and the logprobs before and after the filters. */
function draw(parameters, promptIds, outputIds, weights) {
  const {
    temperature,
    top_k,
    top_p,
    min_p,
    logit_bias = {},
    seed,
    sampling_seed,
    regex,
    structured_outputs,
  } = parameters;
  const sampling = {
    temperature,
    repetitionPenalty: parameters.repetition_penalty,
    presencePenalty: parameters.presence_penalty,
    frequencyPenalty: parameters.frequency_penalty,
    minTokens: parameters.min_tokens ?? parameters.min_new_tokens,
    stopTokenIds: parameters.stop_token_ids,
    allowedTokenIds: parameters.allowed_token_ids,
    logitBias: Object.entries(logit_bias).map(([id, bias]) => ({ tokenId: Number(id), bias })),
  };
  const ids = [...promptIds, ...outputIds];
  const restriction = regex || structured_outputs ? { mask: grammarMask(outputIds.length) } : undefined;
  const under = (settings) =>
    referenceDistribution(logitsAfter(ids.at(-1), weights), settings, { promptIds, outputIds, restriction }).logprobs;
  const filtered = under({ ...sampling, topK: Math.max(top_k, 0), topP: top_p, minP: min_p });
  let left = temperature === 0 ? 0 : uniform(seed ?? sampling_seed, ids.length);
  const passes = (id) => {
    left -= Math.exp(filtered[id]);
    return left <= 0;
  };
  // SGLang takes a top-k of 1 as greedy, and a batch that is all greedy never meets the temperature.
  return {
    id: ranked(filtered).find(passes),
    filtered,
    unfiltered: under(top_k === 1 ? { ...sampling, temperature: 0 } : sampling),
  };
}

function vllmEvent({ sampling_params: { logprobs: count, logprob_token_ids } }, { id, filtered }, finish_reason) {
  const entry = (token_id) => ({ token_id, logprob: Math.max(filtered[token_id], -9999) });
  const listed = [...new Set([id, ...(logprob_token_ids ?? ranked(filtered).slice(0, count))])].slice(0, count || 1);
  const logprobs = count === undefined ? null : { content: [{ ...entry(id), top_logprobs: listed.map(entry) }] };
  return { choices: [{ token_ids: [id], logprobs, finish_reason }] };
}

const supportOf = (filtered) => [...filtered.keys()].filter((id) => filtered[id] > -Infinity);

/** What vLLM adds to a choice under its two flags. `ids` are all of the request's so far. */
function vllmReplay({ flags = {}, weights }, { routed_experts_prompt_start: start = 0 }, ids, { filtered }, finish) {
  const routes = finish && flags.routes && Uint8Array.from(routesFrom(start, ids, weights));
  return {
    sampling_mask: flags.masks ? [supportOf(filtered)] : null,
    routed_experts: routes ? npyOf(routes, '|u1', [routes.length / 4, 2, 2]) : null,
  };
}

function sglangReplay({ weights }, body, ids, { id, filtered }, finish) {
  const support = body.sampling_params.temperature === 0 ? [id] : supportOf(filtered);
  const logprobOf = (each) => (support.length === 1 ? 0 : filtered[each]);
  const routes = Int32Array.from(routesFrom(body.routed_experts_start_len ?? 0, ids, weights));
  return {
    ...(body.return_sampling_mask && {
      output_token_sampling_mask: [support],
      output_token_sampling_logprobs: [
        body.sampling_logprobs_mode === 'support' ? support.map(logprobOf) : logprobOf(id),
      ],
    }),
    routed_experts: finish && body.return_routed_experts ? Buffer.from(routes.buffer).toString('base64') : undefined,
  };
}

function sglangLists(side, { top_logprobs_num, token_ids_logprob, token_ids_logprob_rows: byRow }, rows) {
  const tuples = (ids, logprobs) => ids.map((id) => [Math.max(logprobs[id], -3.4e38), id, null]);
  return {
    [`${side}_token_logprobs`]: rows.map(({ id, logprobs }) => [logprobs?.[id] ?? null, id, null]),
    [`${side}_top_logprobs`]: top_logprobs_num
      ? rows.map(({ logprobs }) => logprobs && tuples(ranked(logprobs).slice(0, top_logprobs_num), logprobs))
      : undefined,
    [`${side}_token_ids_logprobs`]:
      (token_ids_logprob ?? byRow) &&
      rows.map(({ logprobs }, at) => logprobs && tuples(token_ids_logprob ?? byRow[at - 1], logprobs)),
  };
}

function sglangEvent(body, { id, unfiltered }, type, completion_tokens) {
  const lists = body.return_logprob && sglangLists('output', body, [{ id, logprobs: unfiltered }]);
  return { output_ids: [id], meta_info: { completion_tokens, ...lists, finish_reason: type && { type } } };
}

/** Makes a mock engine sample so, and count the requests that are `held` at `holdAt`. `flags` are vLLM's `masks` and `routes`. */
export function sampleInEarnest(engine, flags) {
  engine.flags = flags;
  engine.held = 0;
  engine.answer = async (body, response) => {
    const { sampling_params: parameters, token_ids, input_ids: promptIds = token_ids } = body;
    const { max_tokens, max_new_tokens = max_tokens, stop_token_ids, trace_decode_token_ids: trace } = parameters;
    const stops = trace || (!token_ids && parameters.ignore_eos) ? [] : stop_token_ids;
    const outputIds = [];
    for (let finish = null; !finish; ) {
      const held = () => !trace && outputIds.length >= engine.holdAt;
      const counted = Number(held());
      engine.held += counted;
      await until(() => response.destroyed || !(engine.paused || held()), { interval: 2 });
      engine.held -= counted;
      if (response.destroyed) return;
      const token = draw(parameters, promptIds, outputIds, engine.weights);
      token.id = trace?.[outputIds.length] ?? token.id;
      outputIds.push(token.id);
      finish = stops.includes(token.id) ? 'stop' : outputIds.length === max_new_tokens ? 'length' : null;
      const event = (token_ids ? vllmEvent : sglangEvent)(body, token, finish, outputIds.length);
      const ids = [...promptIds, ...outputIds];
      if (token_ids) Object.assign(event.choices[0], vllmReplay(engine, parameters, ids, token, finish));
      else if (body.return_sampling_mask || body.return_routed_experts) {
        Object.assign(event.meta_info, sglangReplay(engine, body, ids, token, finish));
      }
      response.write(`data: ${JSON.stringify(event)}\n\n`);
    }
    response.end('data: [DONE]\n\n');
  };
}

/**
 * The options for a mock engine that scores so, and counts its `prefills`. A `recent` vLLM takes `prompt_logprob_start`
 * and `prompt_logprob_token_ids`, and runs with trace replay.
 */
export function scoringOptions(model, recent) {
  const model_config = {
    model,
    dtype: 'torch.float32',
    logprobs_mode: 'processed_logprobs',
    max_logprobs: 21,
    max_model_len: 200,
    enable_trace_replay: recent,
  };
  const vllm_config = { model_config, device_config: { device_type: 'cpu' }, lora_config: { max_lora_rank: 64 } };
  return {
    serverInfo: { vllm_config },
    score(body, engine) {
      engine.prefills = (engine.prefills ?? 0) + 1;
      const rowsOf = (ids, start) =>
        ids.map((id, at) => ({
          id,
          logprobs: at > start ? logSoftmax(logitsAfter(ids[at - 1], engine.weights)) : null,
        }));
      if (body.input_ids) {
        const start = body.logprob_start_len;
        return { meta_info: sglangLists('input', body, rowsOf(body.input_ids, start).slice(start)) };
      }
      const { prompt_logprobs: count = 0, prompt_logprob_start: start } = body.sampling_params;
      const prompt_logprobs = rowsOf(body.token_ids, (recent && start) || 0).map(({ id, logprobs }) => {
        const order = logprobs && ranked(logprobs);
        const entry = (each) => [each, { logprob: logprobs[each], rank: order.indexOf(each) + 1 }];
        return logprobs && Object.fromEntries([id, ...order.slice(0, count)].map(entry));
      });
      const given = body.sampling_params.prompt_logprob_token_ids?.map((ids, row) => {
        const logprobs = logSoftmax(logitsAfter(body.token_ids[start + row], engine.weights));
        return ids.map((id) => logprobs[id]);
      });
      return { prompt_logprobs, prompt_token_id_logprobs: given ? npyOfFloats(given) : null };
    },
  };
}
