import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import Long from 'long';
import { pino } from 'pino';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { startRemoteBackend } from '#worker/backends/remote/start-remote-backend.js';
import { ENGINE_FORMATS, logprobOf, mockEngine } from '../../../support/mock-engine.js';
import { until } from '../../../support/processes.js';
import { tinyAdapter } from '../../../support/tiny-adapter.js';
import { temporaryFolder, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';
import { serveBackend } from '../../../support/worker-server.js';

const { FINISH_REASON_ABORT, FINISH_REASON_LENGTH, FINISH_REASON_STOP } = v1.FinishReason;
const { ERROR_CODE_INTERNAL, ERROR_CODE_INVALID, ERROR_CODE_UNAVAILABLE } = v1.ErrorCode;
const { PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_RECOMPUTE, PAUSE_MODE_WAIT } = v1.PauseMode;
const EOS = 2;
const RAW = v1.LogprobsMode.LOGPROBS_MODE_RAW;
const folder = tinyCheckpoint();
const checkpointDir = temporaryFolder();
mkdirSync(join(checkpointDir, 'adapters', 'aa'), { recursive: true });
const regex = { kind: v1.GrammarKind.GRAMMAR_KIND_REGEX, source: 'a+' };

const events =
  (...all) =>
  (_, response) =>
    response.end(all.map((data) => `data: ${JSON.stringify(data)}\n\n`).join(''));

async function start(t, format, { mock, ...options } = {}) {
  const engine = await mockEngine(t, format, mock?.folder ?? folder, mock);
  const backend = await startRemoteBackend({
    engine: format.split(' ').at(-1),
    engineUrl: `${engine.url}/v1/`,
    folder,
    eosTokenIds: [EOS],
    healthTimeoutMs: 60_000,
    logger: pino({ level: 'silent' }),
    ...options,
  });
  const description = new v1.DescribeResponse({ vocabSize: 2000, maxModelLen: backend.maxModelLen });
  const served = await serveBackend(t, backend, { description, checkpointDir });
  return { ...served, engine, backend, stream: served.client.generate() };
}

for (const format of ENGINE_FORMATS) {
  t.test(`${format}: the same tokens and logprobs however they are grouped`, async (t) => {
    const { engine, stream } = await start(t, format);
    for (const group of [1, 2, 5]) {
      engine.group = group;
      for (const [stopTokenIds, tokenIds, finishReason] of [
        [[EOS], [13, 14, 15, 16], FINISH_REASON_LENGTH],
        [[EOS, 16], [13, 14, 15, 16], FINISH_REASON_STOP],
        [[15], [13, 14, 15], FINISH_REASON_STOP],
      ]) {
        const result = await stream.run({ sampling: { stopTokenIds, logprobs: 2 } });
        t.same(
          [result.tokenIds, result.logprobs, result.finishReason],
          [tokenIds, tokenIds.map(logprobOf), finishReason],
        );
        t.same(
          result.updates.flatMap(({ topLogprobs }) => topLogprobs.map((top) => top.tokenIds)),
          tokenIds.map(() => [0, 1]),
        );
        t.same(
          result.updates.flatMap(({ cachedTokens }) => cachedTokens ?? []),
          [format.endsWith('sglang') ? 2 : 0],
        );
      }
    }
    const masked = await stream.run({ sampling: { logprobs: 5, maxTokens: 1 } });
    t.same(masked.updates[0].topLogprobs[0].tokenIds, [0, 1, 13]);
    t.match(await stream.run({ sampling: { maxTokens: 0 } }), {
      tokenIds: { length: 0 },
      finishReason: FINISH_REASON_LENGTH,
    });
  });
}

t.test("every setting is sent in the engine's own words", async (t) => {
  const sampling = {
    maxTokens: 9,
    minTokens: 3,
    temperature: 0.5,
    minP: 0.25,
    presencePenalty: 1,
    stopTokenIds: [EOS],
    logitBias: [{ tokenId: 7, bias: -2 }],
  };
  const common = {
    temperature: 0.5,
    top_p: 1,
    top_k: -1,
    min_p: 0.25,
    presence_penalty: 1,
    frequency_penalty: 0,
    repetition_penalty: 1,
    stop_token_ids: [EOS],
    logit_bias: { 7: -2 },
  };
  const expected = {
    vllm: {
      path: '/inference/v1/generate',
      token_ids: [10, 11, 12],
      cache_salt: /^\w{64}$/,
      sampling_params: {
        ...common,
        max_tokens: 9,
        min_tokens: 3,
        seed: Number,
        ignore_eos: true,
        structured_outputs: { regex: 'a+' },
      },
    },
    sglang: {
      path: '/generate',
      input_ids: [10, 11, 12],
      extra_key: /^\w{64}$/,
      sampling_params: {
        ...common,
        max_new_tokens: 9,
        min_new_tokens: 3,
        sampling_seed: Number,
        ignore_eos: false,
        regex: 'a+',
      },
    },
  };
  for (const [format, body] of Object.entries(expected)) {
    const { engine, stream } = await start(t, format);
    await stream.run({ sampling, grammar: regex, cacheSalt: 'salt' });
    t.match(engine.requests[0], body);
  }
});

t.test('choices get seeds of their own, and a flush hides the cache', async (t) => {
  const { engine, client, stream } = await start(t, 'vllm');
  for (const [seed, choiceIndex] of [
    [0, 0],
    [0, 1],
    [1, 0],
    [0, 0],
  ]) {
    await stream.run({ sampling: { seed: Long.fromNumber(seed) }, sequence: { choiceIndex } });
    await client.flushCache();
  }
  const seeds = engine.requests.map(({ sampling_params }) => sampling_params.seed);
  t.same([new Set(seeds).size, seeds[3]], [3, seeds[0]]);
  t.equal(new Set(engine.requests.map(({ cache_salt }) => cache_salt)).size, 4);
});

t.test('drawn seeds can be left out, but not where all samples would then be equal', async (t) => {
  for (const [format, deterministic] of [['vllm'], ['sglang'], ['sglang', true]]) {
    const mock = { serverInfo: { enable_deterministic_inference: deterministic } };
    const { engine, stream } = await start(t, format, { mock, skipDrawnSeeds: true });
    for (const seedDrawn of [false, true]) await stream.run({ sampling: { seedDrawn } });
    const sent = engine.requests.map(({ sampling_params: all }) => 'seed' in all || 'sampling_seed' in all);
    t.same(sent, [true, Boolean(deterministic)], format);
  }
});

t.test('what an engine would do differently is refused by name', async (t) => {
  const shared = [
    ['forced_token_ids', { forcedTokenIds: [1], presencePenalty: 1 }],
    ['forced_token_ids', { forcedTokenIds: [1, 1, 1, 1], logprobs: 0 }, { grammar: regex }],
    ['thinking_token_budget', { thinkingBudget: 1 }, { grammar: regex }],
    ['min_tokens', { minTokens: 1, stopTokenIds: [5] }],
    ['grammar', { stopTokenIds: [] }, { grammar: regex }],
    ['grammar', { frequencyPenalty: 1 }, { grammar: { ...regex, afterTokenIds: [5] } }],
    ['temperature', { temperature: 1e-7 }],
  ];
  for (const [format, cases] of [
    [
      'vllm',
      [
        ...shared,
        ['logit_bias', { logitBias: [{ tokenId: 1, bias: 101 }] }],
        ['logprob_token_ids', { givenTokenIds: [1], logprobs: 2 }],
      ],
    ],
    [
      'sglang',
      [
        ...shared,
        ['repetition_penalty', { repetitionPenalty: 1.1 }],
        ['top_p', { topP: 0.9, topK: 5 }],
        ['logprobs_mode', { logprobs: 0, minP: 0.1 }],
      ],
    ],
  ]) {
    const { engine, stream } = await start(t, format);
    for (const [param, sampling, fields] of cases) {
      const result = await stream.run({ sampling: { stopTokenIds: [EOS], ...sampling }, ...fields });
      t.match(
        result,
        { accepted: undefined, error: { code: ERROR_CODE_INVALID, param, message: param } },
        `${format} ${param}`,
      );
    }
    t.same(engine.requests, []);
    for (const logprobsMode of [0, RAW])
      t.equal((await stream.run({ sampling: { logprobs: 0, logprobsMode } })).error, null);
    await stream.run({ sampling: { minTokens: 4 } });
    const { min_tokens, min_new_tokens = min_tokens } = engine.requests.at(-1).sampling_params;
    t.equal(min_new_tokens, 0, 'with ignore_eos, min_tokens must not mask EOS');
  }
});

t.test("a sequence that cannot go on from its output fails, and that is not the request's fault", async (t) => {
  const { engine, stream } = await start(t, 'vllm');
  for (const [param, sampling, grammar] of [
    ['grammar', {}, regex],
    ['presence_penalty', { presencePenalty: 1 }],
    ['frequency_penalty', { frequencyPenalty: 1 }],
  ]) {
    const fields = { sampling: { stopTokenIds: [EOS], ...sampling }, grammar, sequence: { outputIds: [13] } };
    t.match((await stream.run(fields)).error, { code: ERROR_CODE_INTERNAL, message: param });
  }
  t.same(engine.requests, []);
});

t.test('vLLM scores a prompt, and a sequence goes on from its output', async (t) => {
  const { engine, stream } = await start(t, 'vllm');
  const sampling = { promptLogprobs: 1, minTokens: 3, stopTokenIds: [EOS] };
  const { updates, tokenIds } = await stream.run({ sampling, sequence: { scoreFrom: 2, outputIds: [40, 41] } });
  t.match(updates[0].promptScores, {
    start: 2,
    logprobs: [logprobOf(12)],
    ranks: [12],
    topLogprobs: [{ tokenIds: [0] }],
  });
  t.same([updates[1].start, tokenIds], [2, [42, 43]]);
  t.match(engine.requests[0], { token_ids: [10, 11, 12, 40, 41], sampling_params: { max_tokens: 2, min_tokens: 1 } });
});

for (const format of ['vllm', 'sglang']) {
  t.test(`${format}: cancel, abort, priority, pause and drain`, async (t) => {
    const { engine, client, server, stream } = await start(t, format, { maxNumSeqs: 1 });
    const submit = (attempt, fields) =>
      stream.submit({ requestId: `r${attempt}`, sequences: [{ attempt }], ...fields });
    const held = (attempt) => until(() => stream.attempt(attempt).tokenIds.length === 2);
    let epoch = 0;
    const pause = (mode) => client.applyState({ state: { epoch: ++epoch, pause: mode, weightVersion: `v${epoch}` } });
    engine.holdAt = 2;
    submit(1);
    await held(1);
    submit(2);
    submit(3, { priority: -1 });
    stream.call.write({ cancel: [1] });
    await held(3);
    await client.abort({ requestIds: ['r3'] });
    t.match(await stream.finished(3), { tokenIds: { length: 2 }, finishReason: FINISH_REASON_ABORT });
    await held(2);
    await pause(PAUSE_MODE_ABORT);
    t.equal((await stream.finished(2)).finishReason, FINISH_REASON_ABORT);
    await until(() => engine.open === 0 && engine.aborts.length === (format === 'sglang' ? 3 : 0));

    for (const [attempt, mode] of [
      [4, PAUSE_MODE_KEEP],
      [5, PAUSE_MODE_RECOMPUTE],
    ]) {
      submit(attempt);
      await pause(0);
      await held(attempt);
      const running = Number(mode === PAUSE_MODE_KEEP);
      t.match((await pause(mode)).status, { running, queued: 1 - running });
      await until(() => engine.open === running);
      await pause(0);
      engine.holdAt = Infinity;
      t.same((await stream.finished(attempt)).tokenIds, [13, 14, 15, 16]);
      engine.holdAt = 2;
      t.equal(stream.messages.findLast(({ updates }) => updates.length > 0).weightVersion, `v${epoch}`);
    }

    submit(6);
    submit(7);
    await held(6);
    const closed = server.close(60_000);
    t.equal((await stream.finished(7)).error.code, ERROR_CODE_UNAVAILABLE);
    engine.holdAt = Infinity;
    t.equal((await stream.finished(6)).finishReason, FINISH_REASON_LENGTH);
    await closed;
  });
}

t.test("an engine's faults fail one sequence, and its loss fails the worker", async (t) => {
  const { engine, server, stream } = await start(t, 'vllm');
  for (const [answer, code, message] of [
    [
      (_, response) => response.writeHead(400).end('{"error": {"message": "too hot"}}'),
      ERROR_CODE_INVALID,
      '400: too hot',
    ],
    [events({ error: { code: 500, message: 'out of memory' } }), ERROR_CODE_INTERNAL, 'out of memory'],
    [events({ choices: [{ token_ids: [5] }] }), ERROR_CODE_INTERNAL, 'without its logprobs'],
    [events({ choices: [{ token_ids: [], finish_reason: 'stop' }] }), ERROR_CODE_INTERNAL, 'no stop token'],
    [
      events({ choices: [{ token_ids: [5], logprobs: { content: [{ token_id: 5, logprob: -9999 }] } }] }),
      ERROR_CODE_INTERNAL,
      'no probability',
    ],
    [events({ choices: [] }), ERROR_CODE_UNAVAILABLE, 'broke off'],
    [(_, response) => response.destroy(), ERROR_CODE_UNAVAILABLE, 'cannot be reached'],
  ]) {
    engine.answer = answer;
    t.match((await stream.run({ sampling: { logprobs: 0 } })).error, { code, message });
  }
  engine.answer = undefined;
  t.equal((await stream.run()).finishReason, FINISH_REASON_LENGTH);
  engine.stop();
  stream.submit();
  t.match(await server.failure, { message: 'health check' });
});

t.test("start-up takes the engine's context, and stops at another tokenizer or at logits", async (t) => {
  t.equal((await start(t, 'vllm')).backend.maxModelLen, 200);
  t.equal((await start(t, 'sglang', { maxModelLen: 50 })).backend.maxModelLen, 50);
  await t.rejects(
    start(t, 'vllm', { folder: tinyCheckpoint({ tokenizer: { style: 'sentencepiece' } }) }),
    /--model must name/,
  );
});

t.test("SGLang's context is the longest prompt that it takes", async (t) => {
  for (const max_req_input_len of [194, 120]) {
    const { backend } = await start(t, 'sglang', { mock: { serverInfo: { max_req_input_len } } });
    t.equal(backend.maxModelLen, max_req_input_len);
  }
});

t.test('a tokenizer that was saved with padding, in a larger vocabulary, passes the check', async (t) => {
  const padded = tinyCheckpoint();
  const edit = (name, fields) => {
    const file = join(padded, name);
    writeFileSync(file, JSON.stringify({ ...JSON.parse(readFileSync(file)), ...fields }));
  };
  edit('config.json', { vocab_size: 4096 });
  edit('tokenizer.json', {
    padding: { strategy: { Fixed: 128 }, direction: 'Right', pad_id: 0, pad_type_id: 0, pad_token: '<pad>' },
  });
  const { stream } = await start(t, 'vllm', { folder: padded, mock: { folder: padded } });
  t.same((await stream.run()).tokenIds, [13, 14, 15, 16]);
});

t.test("SGLang's odd endings add no token that was not sampled", async (t) => {
  const { engine, stream } = await start(t, 'incremental sglang');
  const event = (output_ids, completion_tokens, finish_reason) => ({
    output_ids,
    meta_info: { completion_tokens, finish_reason },
  });
  for (const [last, ending] of [
    [
      event([EOS], 2, { type: 'stop', matched: 'NaN happened' }),
      { error: { code: ERROR_CODE_INTERNAL, message: 'NaN' } },
    ],
    [event([14, 15, 15], 3, { type: 'abort' }), { finishReason: FINISH_REASON_ABORT }],
    [event([15], 3), { error: { message: 'counted other tokens' } }],
    [event([12, 13, 14], 2, { type: 'length' }), { error: { message: 'counted other tokens' } }],
  ]) {
    engine.answer = events(event([13], 1), last);
    const result = await stream.run({ sampling: { stopTokenIds: [EOS] } });
    t.same(result.tokenIds, [13]);
    t.match(result, ending);
  }
});

t.test('a pause that waits lets a sequence with output go on, and no other', async (t) => {
  const { engine, client, stream } = await start(t, 'vllm');
  await client.applyState({ state: { epoch: 1, pause: PAUSE_MODE_WAIT } });
  stream.submit();
  t.same((await stream.run({ sequence: { outputIds: [13] } })).tokenIds, [14, 15, 16]);
  t.equal(engine.requests.length, 1);
});

t.test("SGLang's own pause is no loss of the engine", async (t) => {
  const { engine, backend, stream } = await start(t, 'sglang');
  engine.paused = true;
  await backend.parts.health.checkNow();
  engine.paused = false;
  t.same((await stream.run()).tokenIds, [13, 14, 15, 16]);
});

t.test('what would kill vLLM is refused, and the most that it takes is not', async (t) => {
  const { stream } = await start(t, 'vllm');
  const ids = (count) => Array.from({ length: count }, (_, index) => 100 + index);
  for (const [param, most, sampling] of [
    ['allowed_token_ids', 1024, (count) => ({ allowedTokenIds: ids(count) })],
    ['logit_bias', 1024, (count) => ({ logitBias: ids(count).map((tokenId) => ({ tokenId, bias: 1 })) })],
    ['min_tokens', 128, (count) => ({ minTokens: 1, stopTokenIds: [EOS, ...ids(count - 1)] })],
  ]) {
    const { error } = await stream.run({ sampling: sampling(most + 1) });
    t.match(error, { code: ERROR_CODE_INVALID, param, message: `over ${most}` });
    t.equal((await stream.run({ sampling: sampling(most) })).error, null);
  }
});

for (const format of ['vllm', 'sglang']) {
  t.test(`${format}: the engine's key is sent, and a wrong one stops start-up`, async (t) => {
    const mock = { apiKey: 'secret' };
    const { stream } = await start(t, format, { mock, engineApiKey: 'secret\n' });
    t.same((await stream.run()).tokenIds, [13, 14, 15, 16]);
    for (const engineApiKey of [undefined, 'other']) {
      await t.rejects(start(t, format, { mock, engineApiKey }), { message: /401: give its key as --engine-api-key$/ });
    }
    if (format === 'sglang') {
      await t.rejects(start(t, format, { mock: { adminKey: 'admin' } }), { message: /as --engine-admin-key$/ });
    }
  });

  t.test(`${format}: an adapter that it would compute differently is refused`, async (t) => {
    const { engine, backend } = await start(t, format, { adapterLimits: { count: 2, rank: 8 } });
    const stage = (config) => backend.stageAdapter('cc', tinyAdapter(folder, { config }).folder);
    await t.rejects(stage({ init_lora_weights: 'pissa' }), /init_lora_weights/);
    await t.rejects(stage({ init_lora_weights: 'olora' }), /init_lora_weights/);
    await t.rejects(stage({ use_dora: true }), /does not support use_dora/);
    const edit = (all) => [...all, { ...all[0], name: 'base_model.model.lm_head.base_layer.weight' }];
    await t.rejects(backend.stageAdapter('cc', tinyAdapter(folder, { edit }).folder), /has lm_head.base_layer.weight/);
    if (format === 'sglang') {
      await t.rejects(stage({ use_rslora: true }), /does not support use_rslora/);
      await t.rejects(stage({ alpha_pattern: { q_proj: 2 } }), /does not support alpha_pattern/);
    }
    t.same(engine.adapterCalls, []);
    await stage({ use_rslora: format === 'vllm', alpha_pattern: {} });
    t.same([...engine.adapters], ['tokenwire-cc']);
  });

  t.test(`${format}: past --max-loras, an idle adapter leaves the engine and comes back on use`, async (t) => {
    const { engine, client, stream } = await start(t, format, { adapterLimits: { count: 1, rank: 8 } });
    const adapters = ['a1', 'a2', 'a3'].map((digest) => ({ name: digest, digest, version: '1' }));
    for (const { digest } of adapters) tinyAdapter(folder, { folder: join(checkpointDir, 'adapters', digest) });
    await client.applyState({ state: { epoch: 1, adapters } });
    t.same([...engine.adapters], ['tokenwire-a3']);
    for (const adapter of ['a1', 'a3', 'a2']) {
      t.same((await stream.run({ adapter })).tokenIds, [13, 14, 15, 16]);
      await until(() => `${[...engine.adapters]}` === `tokenwire-${adapter}`);
    }
  });

  t.test(`${format}: an adapter outlives a restart of the worker or of the engine`, async (t) => {
    const { engine, backend, client, stream } = await start(t, format, {
      adapterLimits: { count: 2, rank: 8 },
    });
    engine.adapters.add('tokenwire-aa');
    await client.applyState({ state: { epoch: 1, adapters: [{ name: 'a', digest: 'aa', version: '1' }] } });
    engine.adapters.clear();
    t.same((await stream.run({ adapter: 'a' })).tokenIds, [13, 14, 15, 16]);
    t.same(
      engine.requests.map(({ model, lora_path }) => model ?? lora_path),
      ['tokenwire-aa'],
    );

    engine.adapters.clear();
    engine.loadProblem = 'the memory is already full';
    const failed = await stream.run({ adapter: 'a' });
    t.match(failed, { tokenIds: { length: 0 }, error: { code: ERROR_CODE_INTERNAL, message: 'already full' } });
    await t.rejects(backend.stageAdapter('bb', '/kept/bb'), /400: the memory is already full .*--enable-lora/);
  });
}

t.test("vLLM's CPU build gets no update of a tied model, whose head it would leave as it was", async (t) => {
  const [tied, next] = [1, 2].map((seed) => tinyCheckpoint({ tied: true, seed }));
  const { backend } = await start(t, 'vllm', { folder: tied, mock: { folder: tied } });
  await t.rejects(backend.stage('aa', next), /old head.*"tie_word_embeddings": false/);
});
