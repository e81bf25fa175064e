import t from 'tap';
import { ABORT, byteIds, EOS, logprobAt, scriptedGateway } from '../../../support/scripted-gateway.js';

const gateway = await scriptedGateway(t, { checkpoint: { generationConfig: { temperature: 0.5, top_k: 3 } } });
const output = [...byteIds('Hi'), EOS];
const [a] = byteIds('a');
const VLLM = '/inference/v1/generate';
t.beforeEach(() => gateway.say(output));

t.test("/generate answers slime's request", async (t) => {
  const sampling_params = {
    max_new_tokens: 9,
    sampling_seed: 5,
    top_k: -1,
    no_stop_trim: true,
    skip_special_tokens: false,
    stop: null,
  };
  const reply = await gateway.ok('/generate', {
    input_ids: [7, 8],
    sampling_params,
    return_logprob: true,
    top_logprobs_num: 1,
    rid: 'r',
  });
  t.strictSame([reply.text, reply.output_ids], ['Hi<|im_end|>', output]);
  t.hasStrict(reply.meta_info, {
    id: 'r',
    finish_reason: { type: 'stop', matched: EOS },
    prompt_tokens: 2,
    completion_tokens: 3,
  });
  t.strictSame(
    reply.meta_info.output_token_logprobs,
    output.map((id, at) => [logprobAt(at), id, null]),
  );
  t.strictSame(reply.meta_info.output_top_logprobs, [[[-1, a, null]], [[-2, a, null]], [[-3, a, null]]]);
  const { requestId, sampling } = gateway.lastSubmission();
  t.strictSame([requestId, sampling.maxTokens, sampling.seed.toNumber()], ['r', 9, 5]);
});

t.test('both routes use neutral defaults', async (t) => {
  const resolved = async (path, body) => {
    await gateway.ok(path, body);
    const { temperature, topK, maxTokens } = gateway.lastSubmission().sampling;
    return [temperature, topK, maxTokens];
  };
  t.strictSame(await resolved('/generate', { input_ids: [7] }), [1, 0, 128]);
  t.strictSame(await resolved('/generate', { input_ids: [7], sampling_params: { max_new_tokens: null } }), [1, 0, 511]);
  t.strictSame(await resolved(VLLM, { token_ids: [7] }), [1, 0, 511]);
});

t.test('/generate scores a batch, each prompt from its own position', async (t) => {
  const body = {
    input_ids: [
      [5, 6, 7],
      [8, 9, 10, 11],
    ],
    sampling_params: { max_new_tokens: 0 },
    return_logprob: true,
  };
  const replies = await gateway.ok('/generate', { ...body, logprob_start_len: [0, 2] });
  t.strictSame(
    replies.map((reply) => reply.meta_info.input_token_logprobs),
    [
      [
        [null, 5, null],
        [logprobAt(1), 6, null],
        [logprobAt(2), 7, null],
      ],
      [
        [null, 10, null],
        [logprobAt(3), 11, null],
      ],
    ],
  );
  t.strictSame(replies[0].meta_info.finish_reason, { type: 'length', length: 0 });
  t.match(
    (await gateway.call('/generate', { ...body, logprob_start_len: [0] })).body.error.message,
    /1 items for 2 prompts/,
  );
});

t.test('/generate gives each prompt its own settings', async (t) => {
  const replies = await gateway.ok('/generate', {
    text: ['x', 'y'],
    sampling_params: [{ max_new_tokens: 1, n: 2 }, {}],
  });
  t.strictSame(
    replies.map((reply) => reply.text),
    ['H', 'H', 'Hi'],
  );
});

t.test('/generate streams all so far, or deltas by flag', async (t) => {
  const body = { input_ids: [7], return_logprob: true };
  const chunks = await gateway.stream('/generate', { ...body, rid: 'r' });
  for (const { output_ids, meta_info } of chunks)
    t.strictSame(output_ids, output.slice(0, meta_info.completion_tokens));
  t.strictSame(chunks.at(-1), await gateway.ok('/generate', { ...body, rid: 'r' }));

  const incremental = await scriptedGateway(t, { incrementalStreamingOutput: true });
  incremental.say(output);
  t.strictSame(
    (await incremental.stream('/generate', body)).flatMap((chunk) => chunk.output_ids),
    output,
  );
});

t.test("/inference/v1/generate answers verifiers' request", async (t) => {
  const sampling_params = { logprobs: 1, prompt_logprobs: 1, cache_salt: 'salt', return_token_ids: true, n: 2 };
  const reply = await gateway.ok(VLLM, { token_ids: [7, 8], sampling_params, request_id: 'r' });
  t.strictSame([reply.request_id, reply.prompt_token_ids, gateway.lastSubmission().cacheSalt], ['r', [7, 8], 'salt']);
  t.equal(reply.prompt_logprobs[1][8].logprob, logprobAt(1));
  t.strictSame(
    reply.choices[1].logprobs.content.map(({ token, token_id, logprob }) => [token, token_id, logprob]),
    output.map((id, at) => [`token_id:${id}`, id, logprobAt(at)]),
  );
  const chunks = await gateway.stream(VLLM, { token_ids: [7, 8], stream_options: { include_usage: true } });
  t.strictSame(
    chunks.flatMap((chunk) => chunk.choices[0]?.token_ids ?? []),
    output,
  );
  t.equal(chunks.at(-1).usage.completion_tokens, 3);
});

t.test('an abort is a 200 with the tokens so far', async (t) => {
  gateway.say(byteIds('H'), { finishReason: ABORT });
  t.hasStrict(await gateway.ok('/generate', { input_ids: [7] }), {
    text: 'H',
    meta_info: { finish_reason: { type: 'abort' } },
  });
  t.hasStrict((await gateway.ok(VLLM, { token_ids: [7] })).choices[0], {
    token_ids: byteIds('H'),
    finish_reason: 'abort',
  });
});
