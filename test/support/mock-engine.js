/** The token-level HTTP routes of vLLM and SGLang, over a model that counts upwards from its last token. */
import { json } from 'node:stream/consumers';
import { Tokenizer } from 'tokenizers';
import { loopbackServer } from './loopback-server.js';
import { until } from './processes.js';

export const logprobOf = (id) => -id / 128;
/** Token 0 is the best, token 1 is next, and token 3 is masked. */
const alternatives = (id) => [
  [id, logprobOf(id)],
  [0, -1 / 256],
  [1, -1 / 128],
  [3, -9999],
];

/** Each takes a request's body, and gives the event for the output so far, of which `fresh` is new. */
const FORMATS = {
  vllm: vllmFormat((token_id, logprob) => ({ token_id, logprob })),
  'older vllm': vllmFormat((id, logprob) => ({ token: `token_id:${id}`, logprob })),
  sglang: sglangFormat((output) => output),
  'incremental sglang': sglangFormat((_, fresh) => fresh),
};
export const ENGINE_FORMATS = Object.keys(FORMATS);

function vllmFormat(entry) {
  return ({ sampling_params: { logprobs } }, _, fresh, finish_reason) => {
    const content = fresh.map((id) => ({
      ...entry(id, logprobOf(id)),
      top_logprobs: alternatives(id)
        .slice(0, logprobs)
        .map((pair) => entry(...pair)),
    }));
    return { choices: [{ token_ids: fresh, logprobs: logprobs === undefined ? null : { content }, finish_reason }] };
  };
}

function sglangFormat(select) {
  return ({ return_logprob, top_logprobs_num }, output, fresh, type) => {
    const ids = select(output, fresh);
    const best = (id) =>
      alternatives(id)
        .sort((a, b) => b[1] - a[1])
        .slice(0, top_logprobs_num);
    const logprobs = return_logprob && {
      output_token_logprobs: ids.map((id) => [logprobOf(id), id, null]),
      output_top_logprobs: ids.map((id) => best(id).map(([token, logprob]) => [logprob, token, null])),
    };
    const counts = { completion_tokens: output.length, cached_tokens: 2 };
    return { output_ids: ids, meta_info: { ...counts, ...logprobs, finish_reason: type && { type } } };
  };
}

/**
 * `requests` holds the bodies of streamed requests, and `open` counts those in progress. Each sends `group` tokens
 * an event, and waits once it has sent `holdAt`. `answer`, if set, replaces the streamed answer, which is its
 * third argument.
 */
export async function mockEngine(t, format, folder, { probedLogprob = 0 } = {}) {
  const engine = { requests: [], aborts: [], adapterCalls: [], open: 0, group: 1, holdAt: Infinity };

  async function stream(body, response) {
    const { max_tokens, max_new_tokens = max_tokens, stop_token_ids, ignore_eos } = body.sampling_params;
    const stops = format.endsWith('sglang') && ignore_eos ? [] : stop_token_ids;
    const first = (body.token_ids ?? body.input_ids).at(-1) + 1;
    const output = [];
    const finish = () => (stops.includes(output.at(-1)) ? 'stop' : output.length === max_new_tokens ? 'length' : null);
    while (!finish() && !response.destroyed) {
      const sent = output.length;
      while (output.length < sent + engine.group && !finish()) output.push(first + output.length);
      response.write(`data: ${JSON.stringify(FORMATS[format](body, output, output.slice(sent), finish()))}\n\n`);
      await until(() => output.length < engine.holdAt || finish() || response.destroyed, { interval: 2 });
    }
    response.end('data: [DONE]\n\n');
  }

  const routes = {
    '/health': () => '',
    '/v1/models': () => ({ data: [{ max_model_len: 200 }] }),
    '/abort_request': ({ rid }) => engine.aborts.push(rid),
    '/tokenize': async ({ prompt }) => ({
      tokens: (await Tokenizer.fromFile(`${folder}/tokenizer.json`).encode(prompt)).getIds(),
    }),
    '/inference/v1/generate': ({ token_ids }) => ({
      choices: [{ token_ids: [0], logprobs: { content: [{ token_id: 0, logprob: probedLogprob }] } }],
      prompt_logprobs: token_ids.map((id, position) =>
        position === 0 ? null : { [id]: { logprob: logprobOf(id), rank: id }, 0: { logprob: -1 / 256, rank: 1 } },
      ),
    }),
  };
  const server = await loopbackServer(t, async (request, response) => {
    const body = request.method === 'POST' ? await json(request) : {};
    if (request.url.endsWith('load_lora_adapter')) {
      engine.adapterCalls.push({ path: request.url, ...body });
      return response.end('Success');
    }
    if (!body.stream) return response.end(JSON.stringify(await routes[request.url](body)));
    engine.requests.push({ path: request.url, headers: request.headers, ...body });
    engine.open++;
    response.on('close', () => engine.open--);
    await (engine.answer ?? stream)(body, response, stream);
  });
  return Object.assign(engine, server);
}
