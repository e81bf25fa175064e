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
  // An event shares its lists with the request, which may gain tokens before the event is written.
  'lagging sglang': sglangFormat((output, _, finish) => (finish ? output : [...output, output.at(-1) + 1])),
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
    const ids = select(output, fresh, type);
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

const SGLANG_INFO = {
  max_req_input_len: 194,
  enable_deterministic_inference: false,
  device: 'cpu',
  admin_api_key: '<redacted>',
  incremental_streaming_output: true,
  enable_lora: true,
  max_lora_rank: 64,
};
const VLLM_INFO = {
  vllm_config: {
    model_config: { logprobs_mode: 'processed_logprobs', max_logprobs: 21, enable_sleep_mode: false },
    device_config: { device_type: 'cpu' },
    lora_config: { max_lora_rank: 64 },
    weight_transfer_config: null,
  },
  vllm_env: { VLLM_ALLOW_RUNTIME_LORA_UPDATING: true },
};

/** vLLM dies of such a request. */
function overflowsSampler({ allowed_token_ids = [], logit_bias = {}, min_tokens, stop_token_ids }) {
  const listed = Math.max(allowed_token_ids.length, Object.keys(logit_bias).length);
  return listed > 1024 || (min_tokens > 0 && new Set(stop_token_ids).size > 128);
}

/**
 * `requests` holds the bodies of streamed requests, and `open` counts those in progress. Each sends `group` tokens
 * an event, and waits once it has sent `holdAt`. `answer`, if set, replaces the streamed answer, which is its
 * third argument. `adapters` holds the names of those that are loaded, and `paused` is SGLang's own pause. `serverInfo`
 * overrides what the engine says of itself.
 */
export async function mockEngine(t, format, folder, { probedLogprob = 0, apiKey, serverInfo, port } = {}) {
  const engine = {
    requests: [],
    aborts: [],
    adapterCalls: [],
    adapters: new Set(),
    open: 0,
    group: 1,
    holdAt: Infinity,
  };
  const sglang = format.endsWith('sglang');

  async function stream(body, response) {
    const { max_tokens, max_new_tokens = max_tokens, stop_token_ids, ignore_eos } = body.sampling_params;
    const stops = sglang && ignore_eos ? [] : stop_token_ids;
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
    '/server_info': () => ({ ...SGLANG_INFO, ...serverInfo }),
    '/server_info?config_format=json': () => ({ ...VLLM_INFO, ...serverInfo }),
    '/abort_request': ({ rid }) => engine.aborts.push(rid),
    // transformers pads only when it is asked to, whatever the file says.
    '/tokenize': async ({ prompt }) => {
      const tokenizer = Tokenizer.fromFile(`${folder}/tokenizer.json`);
      tokenizer.disablePadding();
      return { tokens: (await tokenizer.encode(prompt)).getIds() };
    },
    '/inference/v1/generate': ({ token_ids }) => ({
      choices: [{ token_ids: [0], logprobs: { content: [{ token_id: 0, logprob: probedLogprob }] } }],
      prompt_logprobs: token_ids.map((id, position) =>
        position === 0 ? null : { [id]: { logprob: logprobOf(id), rank: id }, 0: { logprob: -1 / 256, rank: 1 } },
      ),
    }),
  };
  const server = await loopbackServer(
    t,
    async (request, response) => {
      const body = request.method === 'POST' ? await json(request) : {};
      const refuse = (status, answer) => response.writeHead(status).end(JSON.stringify(answer));
      const guarded = sglang ? request.url !== '/health' : /^\/(v1|inference)/.test(request.url);
      if (apiKey && guarded && request.headers.authorization !== `Bearer ${apiKey}`)
        return refuse(401, { error: 'No' });
      if (sglang && engine.paused && request.url === '/health') return refuse(503);
      if (request.url.endsWith('load_lora_adapter')) {
        const name = body.lora_name;
        engine.adapterCalls.push({ path: request.url, ...body });
        if (request.url.includes('unload')) engine.adapters.delete(name);
        else if (engine.loadProblem || engine.adapters.has(name)) {
          const message = engine.loadProblem ?? `${name} ${sglang ? 'is already loaded' : 'has already been loaded'}`;
          return refuse(400, sglang ? { success: false, error_message: message } : { error: { message, code: 400 } });
        } else engine.adapters.add(name);
        return response.end('Success');
      }
      const adapter = body.model ?? body.lora_path;
      if (adapter && !engine.adapters.has(adapter)) {
        if (!sglang) return refuse(404, { error: { message: `The model \`${adapter}\` does not exist.`, code: 404 } });
        const error = { message: `LoRA adapter that has never been loaded: ${adapter}`, code: 400 };
        return response.end(`data: ${JSON.stringify({ error })}\n\n`);
      }
      if (!body.stream) return response.end(JSON.stringify(await routes[request.url](body)));
      if (!sglang && overflowsSampler(body.sampling_params)) return engine.stop();
      engine.requests.push({ path: request.url, headers: request.headers, ...body });
      engine.open++;
      response.on('close', () => engine.open--);
      await (engine.answer ?? stream)(body, response, stream);
    },
    port,
  );
  return Object.assign(engine, server);
}
