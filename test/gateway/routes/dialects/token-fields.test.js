import OpenAI from 'openai';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { CHAT, COMPLETIONS, foldChunks, ROUTES, user } from '../../../support/http-client.js';
import { ABORT, byteIds, EOS, logprobAt, scriptedGateway } from '../../../support/scripted-gateway.js';

const gateway = await scriptedGateway(t);
const ids = { return_token_ids: true };
const messages = [user('Hi')];
const chatPrompt = await gateway.encode('<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n');
const output = [...(await gateway.encode(' the cat')), EOS];
const spans = [{ version: 'default', start: 0, end: 3 }];
t.beforeEach(() => gateway.say(output));

t.test('chat has the IDs under every name', async (t) => {
  const reply = await gateway.ok(CHAT, { messages, n: 2, seed: 7, ...ids });
  t.strictSame(reply.choices[1], {
    index: 1,
    message: { role: 'assistant', content: ' the cat' },
    logprobs: null,
    finish_reason: 'stop',
    matched_stop: EOS,
    stop_reason: null,
    response_token_ids: output,
    token_ids: output,
    prompt_token_ids: chatPrompt,
  });
  t.strictSame(reply.prompt_token_ids, chatPrompt);
  t.strictSame(reply.metadata, { weight_version: 'default', weight_versions: spans });
  t.hasStrict(reply.usage, {
    prompt_tokens: chatPrompt.length,
    completion_tokens: 6,
    total_tokens: chatPrompt.length + 6,
  });
  const { sampling, ...sglext } = reply.sglext;
  t.strictSame(sglext, {
    prompt_token_ids: chatPrompt,
    completion_token_ids: [output, output],
    weight_versions: [spans, spans],
  });
  t.hasStrict(sampling, {
    seed: 7,
    temperature: 1,
    top_p: 1,
    max_tokens: 512 - chatPrompt.length,
    logprobs_mode: 'processed',
  });
});

t.test('a chat stream has the prompt first, and sglext before usage', async (t) => {
  const chunks = await gateway.stream(CHAT, { messages, stream_options: { include_usage: true }, ...ids });
  t.strictSame(chunks[0].prompt_token_ids, chatPrompt);
  t.strictSame(chunks[0].choices[0].prompt_token_ids, chatPrompt);
  t.notMatch(JSON.stringify(chunks.slice(1, -2)), 'prompt_token_ids');
  t.strictSame(
    chunks.slice(-2).map((chunk) => chunk.choices),
    [[], []],
  );
  t.strictSame(chunks.at(-2).sglext.completion_token_ids, [output]);
  t.equal(chunks.at(-1).usage.completion_tokens, 3);
});

t.test('the official SDK sees every ID, that of a token without text too', async (t) => {
  const client = new OpenAI({ baseURL: `${gateway.url}/v1`, apiKey: 'none' });
  const seen = [];
  for await (const chunk of await client.chat.completions.create({ messages, stream: true, ...ids })) {
    seen.push(...(chunk.choices[0]?.token_ids ?? []));
  }
  t.strictSame(seen, output);
});

t.test('without the flag no ID key appears', async (t) => {
  for (const { path, input } of ROUTES) {
    for (const stream of [false, true]) {
      const { text } = await gateway.call(path, { ...input, stream });
      t.notMatch(text, /token_ids|sglext|weight_versions/, `${path}, stream ${stream}`);
    }
  }
  t.strictSame((await gateway.ok(CHAT, { messages })).metadata, { weight_version: 'default' });
});

t.test('batched prompts are numbered by prompt, then by choice', async (t) => {
  gateway.say((choice) => [10 + choice, EOS]);
  const reply = await gateway.ok(COMPLETIONS, { prompt: ['Good', [5, 6]], n: 2, ...ids });
  const good = await gateway.encode('Good');
  t.strictSame(
    reply.choices.map((choice) => choice.prompt_token_ids),
    [good, good, [5, 6], [5, 6]],
  );
  t.strictSame(reply.sglext.completion_token_ids, [
    [10, EOS],
    [11, EOS],
    [12, EOS],
    [13, EOS],
  ]);
  t.notOk('prompt_token_ids' in reply.sglext || 'prompt_token_ids' in reply);
  t.equal(reply.usage.prompt_tokens, 3);
});

t.test("SGLang's own flags work", async (t) => {
  const flags = { return_prompt_token_ids: true, return_input_ids_in_sglext: true, return_output_ids_in_sglext: true };
  const reply = await gateway.ok(CHAT, {
    messages,
    input_ids: [7, 8],
    logprobs: true,
    return_meta_info: true,
    rid: 'r1',
    ...flags,
  });
  t.strictSame(reply.sglext, { input_ids: [7, 8], output_ids: [output] });
  t.strictSame(reply.choices[0].prompt_token_ids, [7, 8]);
  t.strictSame(
    reply.choices[0].meta_info.output_token_logprobs,
    output.map((id, at) => [logprobAt(at), id, null]),
  );
  t.hasStrict(reply.choices[0].meta_info, { id: 'r1', completion_tokens: 3, weight_version: 'default' });
  t.equal(reply.id, 'r1');
});

t.test('--token-id-fields keeps some spellings', async (t) => {
  const keys = async (tokenIdFields) => {
    const reply = await (await scriptedGateway(t, { tokenIdFields })).ok(CHAT, { messages, ...ids });
    return [reply, reply.choices[0], reply.sglext].map((part) =>
      Object.keys(part).filter((key) => key.endsWith('token_ids')),
    );
  };
  const sglext = ['prompt_token_ids', 'completion_token_ids'];
  t.strictSame(await keys(['sglang']), [[], ['response_token_ids', 'prompt_token_ids'], sglext]);
  t.strictSame(await keys(['vllm']), [['prompt_token_ids'], ['token_ids'], []]);
  t.strictSame(await keys(['sglext']), [[], [], sglext]);
});

t.test("with only vLLM's spelling, every chunk has a choice, and the last has the weight versions", async (t) => {
  const vllm = await scriptedGateway(t, { tokenIdFields: ['vllm'] });
  for (const [path, input] of [
    [CHAT, { messages }],
    [`/sessions/s${CHAT}`, { messages }],
    [COMPLETIONS, { prompt: 'x' }],
  ]) {
    const chunks = await vllm.stream(path, { ...input, ...ids, n: 2 });
    t.ok(
      chunks.every(({ choices }) => choices.length === 1),
      path,
    );
    t.same(
      chunks.flatMap(({ sglext }) => sglext?.weight_versions ?? []),
      Array(2).fill([{ version: 'default', start: 0, end: 1 }]),
    );
  }
});

t.test('version spans are contiguous, and end with the record', async (t) => {
  gateway.say(byteIds('abcdef'), { versionAt: (position) => String(position >> 1) });
  const { metadata } = await gateway.ok(COMPLETIONS, { prompt: 'x', stop: 'c', ...ids });
  const weight_versions = [
    { version: '0', start: 0, end: 2 },
    { version: '1', start: 2, end: 3 },
  ];
  t.strictSame(metadata, { weight_version: '1', weight_versions });
});

t.test('forced positions and old contexts outlive a move, end at a stop string, and are replayed', async (t) => {
  gateway.play(({ sequence, send }) => {
    const said = (text) => ({ tokenIds: byteIds(text), logprobs: [...text].map(() => -1), weightVersion: '2' });
    if (sequence.outputIds.length > 0) return send({ ...said('cdef'), forcedPositions: [3, 4, 5] });
    send({ ...said('ab'), forcedPositions: [0], contextVersion: '1' });
    send({ error: { code: v1.ErrorCode.ERROR_CODE_UNAVAILABLE } });
  });
  const loss_mask = [0, 1, 1, 0];
  const weight_versions = [
    { version: '2', start: 0, end: 2, context_version: '1' },
    { version: '2', start: 2, end: 4 },
  ];
  const request = { messages, stop: 'd', return_loss_mask: true, ...ids };
  for (const _ of ['first', 'retry']) {
    const reply = await gateway.ok(`/sessions/moved${CHAT}`, request, { headers: { 'idempotency-key': 'k' } });
    t.strictSame([reply.choices[0].loss_mask, reply.metadata.weight_versions], [loss_mask, weight_versions]);
  }
  const [trajectory] = (await gateway.ok('/sessions/moved/trajectories')).trajectories;
  t.strictSame(trajectory.loss_mask, [...chatPrompt.map(() => 0), ...loss_mask]);
  t.equal(trajectory.weight_versions[0].context_version, '1');
  t.strictSame(
    (await gateway.stream(CHAT, request)).flatMap(({ choices }) => choices[0]?.loss_mask ?? []),
    loss_mask,
  );
});

t.test('an abort keeps each token once', async (t) => {
  for (const groups of [[1], [3, 2]]) {
    gateway.say(byteIds('hello'), { groups, finishReason: ABORT });
    const [choice] = foldChunks(await gateway.stream(COMPLETIONS, { prompt: 'x', stop: 'lo!', logprobs: 0, ...ids }));
    t.hasStrict(choice, { text: 'hello', finish_reason: 'abort' });
    t.strictSame(choice.token_ids, byteIds('hello'));
    t.strictSame(choice.logprobs.token_logprobs, [0, 1, 2, 3, 4].map(logprobAt));
  }
});

t.test('a 64-bit seed reaches the worker and comes back whole, and a drawn one fits a double', async (t) => {
  for (const { path, input } of ROUTES) {
    for (const seed of ['9223372036854775807', '-9223372036854775808', '9007199254740993']) {
      const { text } = await gateway.call(
        path,
        JSON.stringify({ ...input, ...ids, seed: 0 }).replace('"seed":0', `"seed":${seed}`),
      );
      t.equal(gateway.lastSubmission().sampling.seed.toString(), seed);
      t.match(text, `"seed":${seed},`);
    }
    const { seed } = (await gateway.ok(path, { ...input, ...ids, seed: -1 })).sglext.sampling;
    t.ok(Number.isSafeInteger(seed) && seed >= 0);
    t.equal(gateway.lastSubmission().sampling.seed.toString(), String(seed));
  }
});
