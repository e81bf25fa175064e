// A field or header of a peer's that would change the result is honoured, or refused by name.
import t from 'tap';
import { CHAT, COMPLETIONS, foldChunks, RESPONSES, ROUTES, user } from '../../../support/http-client.js';
import { byteIds, scriptedGateway } from '../../../support/scripted-gateway.js';

const { ok, call, say, encode, lastSubmission } = await scriptedGateway(t, {
  checkpoint: { chatTemplate: '{{ enable_thinking }} {{ reasoning_effort }}' },
});
const [SGLANG, VLLM, MESSAGES] = ['/generate', '/inference/v1/generate', '/v1/messages'];
const messages = [user('Hi')];
const inputs = {
  ...Object.fromEntries(ROUTES.map(({ path, input }) => [path, input])),
  [MESSAGES]: { messages },
  [SGLANG]: { text: 'Hi' },
  [VLLM]: { token_ids: [5] },
};
const ALL = Object.keys(inputs);

t.test('what is not honoured is refused by name, but not at its neutral value', async (t) => {
  for (const [paths, name, value, neutral] of [
    [ALL, 'repetition_detection', { max_pattern_size: 4, min_count: 3 }, { max_pattern_size: 0, min_count: 0 }],
    [ALL, 'trace_decode_token_ids', [0], null],
    [ALL, 'session_params', { id: 'a' }, {}],
    [ALL, 'beam_width', 2, 1],
    [ALL, 'prompt_logprob_start', 3, 0],
    [ALL, 'sampling_logprobs_mode', 'support', 'selected'],
    [ALL, 'return_flat_raw_output_top_logprobs', true, false],
    [ALL, 'watermark', { enabled: true }, { enabled: false }],
    [ALL, 'kv_transfer_params', { do_remote_decode: true }, {}],
    [[CHAT, RESPONSES], 'include_reasoning', false, true],
    [[CHAT, RESPONSES], 'moderation', { model: 'a' }, null],
    [[CHAT], 'return_prompt_text', true, false],
    [[CHAT], 'task', 'title', null],
    [[RESPONSES], 'previous_input_messages', messages, []],
    [[RESPONSES], 'context_management', [{ type: 'compaction' }], []],
    [[MESSAGES], 'resumption', { type: 'enabled' }, { type: 'disabled' }],
    [[SGLANG], 'token_ids_logprob_rows', [[5]], null],
    [[SGLANG], 'video_data', ['a'], [null]],
    [[SGLANG], 'max_dynamic_patch', 4, null],
    [[SGLANG], 'bidir_prefix_len', 0, -1],
    [[VLLM], 'features', { mm_hashes: {} }, null],
    [[VLLM], 'output_mode', 'text', 'tokens'],
  ]) {
    const nested = paths === ALL ? [SGLANG, VLLM] : [];
    for (const [path, place] of [
      ...paths.map((path) => [path, (fields) => fields]),
      ...nested.map((path) => [path, (sampling_params) => ({ sampling_params })]),
    ]) {
      const send = (each) => call(path, { ...inputs[path], ...place({ [name]: each }) });
      const [refused, accepted] = [await send(value), await send(neutral)];
      t.strictSame([refused.status, refused.text.includes(name), accepted.status], [400, true, 200], `${path} ${name}`);
    }
  }
});

t.test('headers set the priority and the ID, and extra_key parts the cache', async (t) => {
  for (const path of ALL) {
    for (const header of ['x-vllm-priority', 'x-override-priority']) {
      await call(path, { ...inputs[path], priority: 1 }, { headers: { [header]: '-3', 'x-override-rid': 'named' } });
      t.match(lastSubmission(), { priority: -3, requestId: 'named' }, path);
    }
  }
  for (const path of [CHAT, COMPLETIONS, RESPONSES, SGLANG]) {
    const salts = new Set();
    for (const keys of [
      {},
      { extra_key: 'a' },
      { extra_key: 'a', cache_salt: 's' },
      { extra_key: 'b', cache_salt: 's' },
    ]) {
      await ok(path, { ...inputs[path], ...keys });
      salts.add(lastSubmission().cacheSalt);
    }
    t.equal(salts.size, 4, path);
  }
});

t.test("SGLang's headers ask for IDs, and vLLM's flag for each choice's versions", async (t) => {
  say(byteIds('ab'), { versionAt: (position) => `v${position}` });
  const headers = { 'x-sglext-return-input-ids': '1', 'x-sglext-return-output-ids': '1', 'x-sglext-ids-framed': '1' };
  const { sglext } = await ok(CHAT, { messages }, { headers });
  t.strictSame(sglext, { input_ids: [...lastSubmission().promptIds], output_ids: [byteIds('ab')] });
  const { text } = await call(CHAT, { messages, stream: true }, { headers });
  t.strictSame(JSON.parse(/^event: sglext_ids\ndata: (.*)$/m.exec(text)[1]).sglext, sglext);

  const spans = [0, 1].map((start) => ({ version: `v${start}`, start, end: start + 1 }));
  for (const path of [CHAT, COMPLETIONS]) {
    const body = { ...inputs[path], return_weight_versions: true };
    t.strictSame((await ok(path, body)).choices[0].weight_versions, spans);
    t.strictSame(foldChunks(await ok(path, { ...body, stream: true }))[0].weight_versions, spans);
    t.equal((await ok(path, inputs[path])).choices[0].weight_versions, undefined);
  }
});

t.test("chat's thinking reaches the template, and a token-level grammar can wait for the reasoning", async (t) => {
  for (const [thinking, prompt] of [
    [{ type: 'disabled' }, 'False none'],
    [{ type: 'enabled', effort: 'low' }, 'True low'],
  ]) {
    await ok(CHAT, { messages, thinking });
    t.same(lastSubmission().promptIds, await encode(prompt));
  }
  const close = await encode('</think>');
  for (const [path, fields, after] of [
    [SGLANG, { require_reasoning: true }, close],
    [SGLANG, { require_reasoning: false }, []],
    [VLLM, { reasoning_ended: false }, close],
    [VLLM, { reasoning_ended: true }, []],
  ]) {
    await ok(path, { ...inputs[path], ...fields, sampling_params: { choice: ['yes'] } });
    t.same([lastSubmission().grammar.source, lastSubmission().grammar.afterTokenIds], ['root ::= "yes"', after]);
  }
});
