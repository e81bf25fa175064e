/** The token-level HTTP routes of vLLM and SGLang, over a model that counts upwards from its last token. */
import { json } from 'node:stream/consumers';
import { setTimeout as delay } from 'node:timers/promises';
import { Tokenizer } from 'tokenizers';
import { loopbackServer } from './loopback-server.js';
import { broadcastRoutes } from './mock-engine-broadcast.js';
import { controlRoutes, Refused } from './mock-engine-control.js';
import { logprobUnder } from './mock-engine-weights.js';
import { until } from './processes.js';

/** Under the base weights. */
export const logprobOf = (id) => logprobUnder(0, id);
/** What vLLM writes for NaN. */
const clamped = (logprob) => (Number.isNaN(logprob) ? -9999 : logprob);
/** Token 0 is the best, token 1 is next, and token 3 is masked. */
const alternatives = ({ id, logprob }) => [
  [id, logprob],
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
  'lagging sglang': sglangFormat((output, _, finish) =>
    finish ? output : [...output, { ...output.at(-1), id: output.at(-1).id + 1 }],
  ),
  'incremental sglang': sglangFormat((_, fresh) => fresh),
};
export const ENGINE_FORMATS = Object.keys(FORMATS);

/** Both engines end a request with the versions that sampled it. */
function spansOf(output) {
  const spans = [];
  for (const [position, { version }] of output.entries()) {
    if (spans.at(-1)?.version === version) spans.at(-1).end++;
    else spans.push({ version, start: position, end: position + 1 });
  }
  return spans;
}

function vllmFormat(entry) {
  return ({ sampling_params: { logprobs } }, output, fresh, finish_reason) => {
    const content = fresh.map((token) => ({
      ...entry(token.id, clamped(token.logprob)),
      top_logprobs: alternatives(token)
        .slice(0, logprobs)
        .map((pair) => entry(...pair)),
    }));
    const choice = { token_ids: fresh.map(({ id }) => id), logprobs: logprobs === undefined ? null : { content } };
    return { choices: [{ ...choice, finish_reason, weight_versions: finish_reason && spansOf(output) }] };
  };
}

function sglangFormat(select) {
  return ({ return_logprob, top_logprobs_num }, output, fresh, type) => {
    const tokens = select(output, fresh, type);
    const best = (token) =>
      alternatives(token)
        .sort((a, b) => b[1] - a[1])
        .slice(0, top_logprobs_num);
    const logprobs = return_logprob && {
      output_token_logprobs: tokens.map(({ id, logprob }) => [logprob, id, null]),
      output_top_logprobs: tokens.map((token) => best(token).map(([id, logprob]) => [logprob, id, null])),
    };
    const counts = { completion_tokens: output.length, cached_tokens: 2 };
    const versions = { weight_version: output.at(-1).version, ...(type && { weight_versions: spansOf(output) }) };
    return {
      output_ids: tokens.map(({ id }) => id),
      meta_info: { ...counts, ...logprobs, ...versions, finish_reason: type && { type } },
    };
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
  },
  vllm_env: { VLLM_ALLOW_RUNTIME_LORA_UPDATING: true },
};

/** vLLM dies of such a request. */
function overflowsSampler({ allowed_token_ids = [], logit_bias = {}, min_tokens, stop_token_ids }) {
  const listed = Math.max(allowed_token_ids.length, Object.keys(logit_bias).length);
  return listed > 1024 || (min_tokens > 0 && new Set(stop_token_ids).size > 128);
}

/** SGLang opens these to its API key, and its other routes but /health only to its admin key. */
const SGLANG_ORDINARY = ['/generate', '/server_info', '/model_info', '/v1/models', '/tokenize'];

/**
 * `requests` holds the bodies of streamed requests, and `open` counts those in progress. Each sends `group` tokens
 * an event, `stepMs` apart, and waits once it has sent `holdAt`. `answer`, if set, replaces the streamed answer, which is
 * its third argument. `adapters` holds the names of those that are loaded, and `noise()` is added to each prompt score.
 * `serverInfo` overrides what the engine says of itself. It starts on the weights of `model`, and `controlRoutes` has the
 * rest.
 */
export async function mockEngine(t, format, folder, options = {}) {
  const { apiKey, adminKey, serverInfo, port, model = folder, dtype = 'float32' } = options;
  const engine = {
    requests: [],
    aborts: [],
    adapterCalls: [],
    adapters: new Set(),
    open: 0,
    group: 1,
    holdAt: Infinity,
    noise: () => 0,
  };
  const { ranks = 1, unpaired } = options;
  const sglang = format.endsWith('sglang');
  const losesWeights = serverInfo?.enable_memory_saver && !serverInfo.enable_weights_cpu_backup;
  const control = controlRoutes(engine, { sglang, base: folder, model, losesWeights });
  const broadcast = broadcastRoutes(engine, { sglang, ranks, unpaired });
  const when = (condition, response) =>
    until(() => response.destroyed || (!engine.paused && condition()), { interval: 2 });

  /** Keys and values of other weights give a logprob of neither. */
  function sample(body, request, id) {
    const prefix = `${body.cache_salt ?? body.extra_key} ${body.model ?? body.lora_path} ${body.token_ids ?? body.input_ids}`;
    request.context ??= engine.prefixes.get(prefix) ?? engine.weights;
    engine.prefixes.set(prefix, request.context);
    const stale = request.context === engine.weights ? 0 : 8;
    return { id, logprob: logprobUnder(engine.weights, id) - stale, version: engine.label };
  }

  async function stream(body, response) {
    const { max_tokens, max_new_tokens = max_tokens, stop_token_ids, ignore_eos } = body.sampling_params;
    const stops = sglang && ignore_eos ? [] : stop_token_ids;
    const first = (body.token_ids ?? body.input_ids).at(-1) + 1;
    const output = [];
    const finish = () =>
      stops.includes(output.at(-1)?.id) ? 'stop' : output.length === max_new_tokens ? 'length' : null;
    const request = {};
    response.on('close', () => engine.running.delete(request));
    while (!finish()) {
      await when(() => output.length === 0 || output.length < engine.holdAt, response);
      if (response.destroyed) return;
      engine.running.add(request);
      const sent = output.length;
      while (output.length < sent + engine.group && !finish())
        output.push(sample(body, request, first + output.length));
      const event = FORMATS[format](body, output, output.slice(sent), finish());
      response.write(`data: ${JSON.stringify({ ...event, ...((sglang || sent === 0) && body.echo) })}\n\n`);
      if (engine.stepMs) await delay(engine.stepMs);
    }
    response.end('data: [DONE]\n\n');
  }

  async function scores(ids, response) {
    await when(() => true, response);
    return ids.map((id, position) => (position === 0 ? null : logprobUnder(engine.weights, id) + engine.noise()));
  }

  const { vllm_config } = VLLM_INFO;
  const model_config = { ...vllm_config.model_config, model, dtype: `torch.${dtype}` };
  const weight_transfer_config = options.ranks ? { backend: 'nccl' } : null;
  const routes = {
    ...control,
    ...broadcast,
    '/health': () => '',
    '/v1/models': () => ({ data: [{ max_model_len: 200 }] }),
    '/server_info': () => ({
      ...(sglang
        ? { ...SGLANG_INFO, model_path: model, dtype, tp_size: ranks }
        : { ...VLLM_INFO, vllm_config: { ...vllm_config, model_config, weight_transfer_config } }),
      ...serverInfo,
    }),
    '/abort_request': ({ rid }) => engine.aborts.push(rid),
    // transformers pads only when it is asked to, whatever the file says.
    '/tokenize': async ({ prompt }) => {
      const tokenizer = Tokenizer.fromFile(`${folder}/tokenizer.json`);
      tokenizer.disablePadding();
      return { tokens: (await tokenizer.encode(prompt, null, { addSpecialTokens: false })).getIds() };
    },
    '/inference/v1/generate': async ({ token_ids }, _, response) => ({
      choices: [{ token_ids: [0], logprobs: { content: [{ token_id: 0, logprob: 0 }] } }],
      prompt_logprobs: (await scores(token_ids, response)).map((logprob, position) => {
        const id = token_ids[position];
        return position === 0
          ? null
          : { 0: { logprob: -1 / 256, rank: 1 }, [id]: { logprob: clamped(logprob), rank: id } };
      }),
    }),
    '/generate': async ({ input_ids, logprob_start_len: start = 0 }, _, response) => ({
      meta_info: {
        input_token_logprobs: (await scores(input_ids, response))
          .map((logprob, at) => [logprob, input_ids[at], null])
          .slice(start),
      },
    }),
  };

  function keyFor(path) {
    if (!sglang) return /^\/(v1|inference)/.test(path) && apiKey;
    return path !== '/health' && ((!SGLANG_ORDINARY.includes(path) && adminKey) || apiKey);
  }

  async function handle(request, response) {
    const sent = request.method === 'POST' ? await json(request) : {};
    const body = engine.read ? await engine.read(sent) : sent;
    const { pathname, searchParams } = new URL(request.url, 'http://engine');
    const path = broadcast[body.method] ? body.method : pathname;
    const key = keyFor(path);
    if (key && request.headers.authorization !== `Bearer ${key}`) throw new Refused(401, { error: 'No' });
    if (sglang && engine.paused && path === '/health') throw new Refused(503);
    if (path.endsWith('load_lora_adapter')) {
      const name = body.lora_name;
      engine.adapterCalls.push({ path, ...body });
      if (path.includes('unload')) engine.adapters.delete(name);
      else if (engine.asleep.size > 0) engine.abuses.push('an adapter while asleep');
      else if (engine.loadProblem || engine.adapters.has(name)) {
        const message = engine.loadProblem ?? `${name} ${sglang ? 'is already loaded' : 'has already been loaded'}`;
        throw new Refused(400, sglang ? { success: false, error_message: message } : { error: { message, code: 400 } });
      } else engine.adapters.add(name);
      return response.end('Success');
    }
    const adapter = body.model ?? body.lora_path;
    if (adapter && !engine.adapters.has(adapter)) {
      if (!sglang)
        throw new Refused(404, { error: { message: `The model \`${adapter}\` does not exist.`, code: 404 } });
      const error = { message: `LoRA adapter that has never been loaded: ${adapter}`, code: 400 };
      if (!body.stream) throw new Refused(400, { error });
      return response.end(`data: ${JSON.stringify({ error })}\n\n`);
    }
    if (!routes[path]) throw new Refused(404, { detail: 'Not Found' });
    if (options.score && !body.stream && path.endsWith('/generate'))
      return when(() => true, response).then(() => response.end(JSON.stringify(options.score(body, engine))));
    if (!body.stream) {
      const reply = await routes[path](body, searchParams, response);
      return response.end(JSON.stringify(body.echo ? { ...reply, ...body.echo } : reply));
    }
    if (!sglang && overflowsSampler(body.sampling_params)) return engine.stop();
    engine.requests.push({ path, headers: request.headers, ...body });
    engine.open++;
    response.on('close', () => engine.open--);
    await (engine.answer ?? stream)(body, response, stream);
  }

  const answer = (request, response) =>
    handle(request, response).catch((error) => {
      if (error instanceof Refused) response.writeHead(error.status).end(JSON.stringify(error.body));
      else if (!request.socket.destroyed) throw error;
    });
  return Object.assign(engine, await loopbackServer(t, answer, port));
}
