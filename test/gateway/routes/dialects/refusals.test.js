import { gzipSync } from 'node:zlib';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { CHAT, COMPLETIONS, RESPONSES, ROUTES, user } from '../../../support/http-client.js';
import { byteIds, scriptedGateway } from '../../../support/scripted-gateway.js';

const VOCABULARY = 1000;
let refusal;
const gateway = await scriptedGateway(t, {
  describe: { vocabSize: VOCABULARY },
  servedModelName: ['policy', 'alias'],
  refuse: () => refusal,
});

/** A refusal comes before any stream starts, and no worker hears of the request. */
async function refused(t, path, body, param, message = /./, status = 400) {
  const before = gateway.worker.submissions.length;
  const reply = await gateway.call(path, typeof body === 'string' ? body : { stream: true, ...body });
  const what = `${path} ${JSON.stringify(body).slice(0, 100)}`;
  t.strictSame(
    [reply.status, Object.keys(reply.body?.error ?? {})],
    [status, ['message', 'type', 'param', 'code']],
    what,
  );
  t.strictSame([reply.body?.error.param, gateway.worker.submissions.length], [param, before], what);
  t.match(reply.body?.error.message, message, what);
}

t.test('a prompt and its budget must fit the context', async (t) => {
  const prompt = (length) => ({ prompt: Array(length).fill(5), max_tokens: 1 });
  t.equal((await gateway.call(COMPLETIONS, prompt(511))).status, 200);
  await refused(
    t,
    COMPLETIONS,
    prompt(512),
    'max_tokens',
    /context length is 512 tokens.* 512 in the prompt and 1 for/,
  );
  await refused(t, COMPLETIONS, prompt(513), 'max_tokens', /context length is 512.* 513 in the prompt/);
  await refused(t, CHAT, { messages: [user('?'.repeat(600))] }, 'prompt', /context length/);
  await refused(t, RESPONSES, { input: 'Hi', max_output_tokens: 600 }, 'max_tokens', /context length.* 600 for/);
  await gateway.ok(COMPLETIONS, { prompt: Array(510).fill(5) });
  t.equal(gateway.lastSubmission().sampling.maxTokens, 2, 'a default budget shrinks to fit');
  await gateway.ok(COMPLETIONS, { prompt: 'x' });
  t.equal(gateway.lastSubmission().sampling.maxTokens, 16);
});

t.test('every token ID is checked against the vocabulary', async (t) => {
  const fields = (id) => [
    ...ROUTES.flatMap(({ path, input }) => [
      [path, { ...input, stop_token_ids: [id] }, 'stop_token_ids'],
      [path, { ...input, allowed_token_ids: [id] }, 'allowed_token_ids'],
      [path, { ...input, forced_token_ids: [id] }, 'forced_token_ids'],
      [path, { ...input, logit_bias: { [id]: 1 } }, 'logit_bias'],
    ]),
    [COMPLETIONS, { prompt: [id] }, 'prompt'],
    [COMPLETIONS, { prompt: [[5], [id]] }, 'prompt'],
    [CHAT, { messages: [user('Hi')], input_ids: [id] }, 'input_ids'],
    ['/generate', { input_ids: [id] }, 'input_ids'],
    ['/inference/v1/generate', { token_ids: [id] }, 'token_ids'],
    ['/detokenize', { tokens: [id] }, 'tokens'],
  ];
  for (const id of [VOCABULARY, -1, 1.5, 4294967297]) {
    for (const [path, body, param] of fields(id)) await refused(t, path, body, param, `${id} is not a token ID`);
  }
  for (const [path, body] of fields(VOCABULARY - 1)) t.equal((await gateway.call(path, body)).status, 200);
});

t.test('bad values and unsupported fields are named, on every route', async (t) => {
  const cases = [
    [{ temperature: -1 }, 'temperature'],
    [{ temperature: '0.5' }, 'temperature'],
    [{ top_p: 1.5 }, 'top_p'],
    [{ seed: 1.5 }, 'seed'],
    [{ repetition_penalty: 0 }, 'repetition_penalty'],
    [{ stop: ['a', ''] }, 'stop[1]'],
    [{ stop: Array(129).fill('a') }, 'stop'],
    [{ min_tokens: 5, max_tokens: 4 }, 'min_tokens'],
    [{ allowed_token_ids: [] }, 'allowed_token_ids'],
    [{ logit_bias: { '': 1 } }, 'logit_bias'],
    [{ vllm_xargs: { a: { b: 1 } } }, 'vllm_xargs.a'],
    [{ logits_processors: ['nope'] }, 'logits_processors'],
    [{ n: 1025 }, 'n'],
    [{ regex: 'a', guided_choice: ['a'] }, 'guided_choice'],
    [{ lora_path: 7 }, 'lora_path'],
    [{ return_routed_experts: true }, 'return_routed_experts'],
  ];
  for (const { path, input } of ROUTES) {
    for (const [fields, param] of cases) await refused(t, path, { ...input, ...fields }, param);
    for (const seed of ['18446744073709551616', '9223372036854775808', '1e19']) {
      await refused(t, path, `${JSON.stringify(input).slice(0, -1)},"seed":${seed}}`, 'seed');
    }
    await refused(t, path, { ...input, model: 'gpt' }, 'model', /policy, alias/, 404);
  }
  await refused(t, COMPLETIONS, { prompt: 'x', suffix: 'y' }, 'suffix');
  await refused(t, COMPLETIONS, { prompt: '' }, 'prompt');
  await refused(t, COMPLETIONS, { prompt: Array(17).fill('x'), n: 1024 }, 'n', /limit of 16384/);
  const video = { type: 'video_url', video_url: { url: 'data:,' } };
  await refused(
    t,
    CHAT,
    { messages: [user([video])] },
    'messages[0].content[0].type',
    /video_url content is not supported/,
  );
  await refused(t, RESPONSES, { input: [user([{ type: 'input_file' }])] }, 'input[0].content[0].type', /input_file/);
  await refused(t, RESPONSES, { input: 'Hi', tools: [{ type: 'web_search' }] }, 'tools[0].type', /only function tools/);
});

t.test('a body that is no usable JSON', async (t) => {
  await refused(t, CHAT, '{"messages": [', null, /not valid JSON/);
  await refused(t, CHAT, '[]', null, /expected object/);
  await refused(t, CHAT, `{"a": ${'['.repeat(100_000)}${']'.repeat(100_000)}}`, null, /128 levels/);
  await refused(t, '/nowhere', {}, null, /no route POST \/nowhere/, 404);
  t.match((await gateway.call(COMPLETIONS, Buffer.from('{"prompt": "é"}', 'latin1'))).body.error.message, /UTF-8/);
});

t.test('input as clients really send it', async (t) => {
  const neutral = {
    model: 'default',
    top_k: 100_000_000,
    stop: null,
    n: null,
    lora_path: null,
    best_of: 1,
    logit_bias: null,
  };
  for (const { path, input } of ROUTES) {
    const body = `\ufeff${JSON.stringify({ ...input, ...neutral }, null, 2).replaceAll('\n', '\r\n')}`;
    const reply = await gateway.call(`${path}/`, body, {
      headers: { 'content-type': 'application/x-www-form-urlencoded' },
    });
    t.strictSame([reply.status, reply.body.model, reply.headers.get('x-ignored-fields')], [200, 'policy', null]);
    t.equal(gateway.lastSubmission().sampling.topK, 0);
  }
});

t.test('unknown fields are named in a header, as text', async (t) => {
  for (const { path, input } of ROUTES) {
    const { headers } = await gateway.call(path, { ...input, stream: true, return_token_id: true, 'a\r\nb: é': 1 });
    t.equal(headers.get('x-ignored-fields'), 'return_token_id, a%0D%0Ab%3A%20%C3%A9');
  }
  const { headers } = await gateway.call('/generate', { text: 'x', sampling_params: { temprature: 1 } });
  t.equal(headers.get('x-ignored-fields'), 'sampling_params.temprature');
});

t.test("a worker's refusal is an HTTP error, even for a stream", async (t) => {
  t.teardown(() => {
    refusal = undefined;
  });
  refusal = { code: v1.ErrorCode.ERROR_CODE_OVERLOADED, message: 'full' };
  for (const { path, input } of ROUTES) {
    const { status, headers } = await gateway.call(path, { ...input, stream: true });
    t.strictSame([status, headers.get('retry-after')], [429, '1']);
  }
});

t.test('a failure in mid-stream is an error event, after the tokens so far', async (t) => {
  let fail;
  gateway.play(({ send }) => {
    send({ tokenIds: byteIds('a'), logprobs: [-1] });
    fail = () => send({ error: { code: v1.ErrorCode.ERROR_CODE_INTERNAL, message: 'the model gave NaN' } });
  });
  for (const { path, input } of ROUTES) {
    const response = await gateway.send(path, { ...input, stream: true });
    fail();
    const text = await response.text();
    t.match(text, /"(content|text|delta)":"a".*"error":\{"message":"[^"]*NaN.*\[DONE\]\n\n$/s);
    if (path === RESPONSES) t.match(text, /event: error\n.*event: response.failed\n/s);
  }
});

t.test("every route takes each name for the budget, and Python's largest integer", async (t) => {
  gateway.say([]);
  for (const { path, input } of ROUTES) {
    for (const name of ['max_tokens', 'max_completion_tokens', 'max_output_tokens']) {
      const huge = '"top_k":9223372036854775807,"logit_bias":{"5":-9223372036854775808}';
      await gateway.ok(path, `${JSON.stringify({ ...input, [name]: 7 }).slice(0, -1)},${huge}}`);
      t.hasStrict(gateway.lastSubmission().sampling, { maxTokens: 7, topK: 0, logitBias: [{ bias: -100 }] });
    }
  }
});

t.test('settings that a batch would copy too often', async (t) => {
  const allowed_token_ids = Array.from({ length: VOCABULARY }, (_, id) => id);
  const batch = Array(4000).fill('x');
  await refused(t, COMPLETIONS, { prompt: batch, allowed_token_ids }, null, /limit is 2097152/);
  await refused(t, '/generate', { text: batch, sampling_params: { allowed_token_ids } }, null, /limit is 2097152/);
});

t.test('a list or a text past its limit names the limit, whatever else the field could be', async (t) => {
  await refused(t, COMPLETIONS, { prompt: 'x', stop: Array(129).fill('a') }, 'stop', /128/);
  await refused(t, COMPLETIONS, { prompt: 'x', stop: 'a'.repeat(1025) }, 'stop', /1024/);
  await refused(t, COMPLETIONS, { prompt: Array(4097).fill('x') }, 'prompt', /4096/);
  await refused(t, '/generate', { text: Array(4097).fill('x') }, 'text', /4096/);
  await refused(t, '/detokenize', { tokens: Array(4097).fill([1]) }, 'tokens', /4096/);
});

t.test('a compressed body is decoded, up to the limit on what it becomes', async (t) => {
  const status = async (text, encoding = 'gzip') =>
    (await gateway.call(COMPLETIONS, gzipSync(text), { headers: { 'content-encoding': encoding } })).status;
  t.equal(await status('{"prompt": "x"}'), 200);
  t.equal(await status(`{"prompt": "x"${' '.repeat(2 ** 26)}}`), 413);
  t.equal(await status('{"prompt": "x"}', 'lzma'), 415);
  t.equal(await status('{"prompt": "x"}', 'br'), 400);
});

t.test('a batch that the idle pool could not hold is a 400, and one that it could a 429', async (t) => {
  refusal = { code: v1.ErrorCode.ERROR_CODE_OVERLOADED };
  gateway.worker.report({ mostSequences: 4, mostQueuedTokens: 10 });
  await gateway.ok('/workers');
  for (const [body, status, text] of [
    [{ prompt: [[1], [2], [3]], n: 2 }, 400, /--max-queued-requests/],
    [{ prompt: Array(2).fill(Array(6).fill(1)) }, 400, /--max-queued-tokens/],
    [{ prompt: [[1], [2]], n: 2 }, 429, /later/],
  ]) {
    t.match(await gateway.call(COMPLETIONS, body), { status, text });
  }
  refusal = undefined;
});
