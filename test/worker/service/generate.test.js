import fc from 'fast-check';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { toColumns } from '../../support/columns.js';
import { ABORTED } from '../../support/engine-client.js';
import { until } from '../../support/processes.js';
import { submission } from '../../support/worker-client.js';
import { scriptedBackend, serveBackend } from '../../support/worker-server.js';

const { ERROR_CODE_INVALID, ERROR_CODE_OVERLOADED } = v1.ErrorCode;
const { FINISH_REASON_ABORT, FINISH_REASON_STOP } = v1.FinishReason;
const numbered = (...attempts) => attempts.map((attempt) => ({ attempt }));

async function start(t, options) {
  const backend = scriptedBackend();
  const served = await serveBackend(t, backend, options);
  const stream = served.client.generate();
  /** Resolves to the submission's process-wide attempts. */
  const queue = async (fields, on = stream) => {
    const before = backend.attempts.length;
    on.submit(fields);
    await until(() => backend.attempts.length > before, { interval: 1 });
    return backend.attempts.slice(before);
  };
  return { ...served, backend, stream, queue };
}

t.test('each gateway gets one message a step, under its own attempt numbers', async (t) => {
  const { backend, client, stream, queue } = await start(t);
  const other = client.generate();
  const [a, b] = await queue({ sequences: numbered(0, 1) });
  const [c] = await queue({ sequences: numbered(1) }, other);
  backend.report({ accepted: [a, b, c], started: [a, c], running: 2 });
  await until(() => stream.attempt(0).started, { interval: 1 });
  t.match(stream.messages[0].status, {
    slots: 2,
    running: 0,
    device: 'scripted',
    heartbeatMs: 1000,
    state: { weightVersion: 'default' },
  });
  t.match((await client.getStatus()).status, { running: 2, queued: 1 });

  const updates = [a, b, c].map((attempt, index) => ({
    attempt,
    tokenIds: [50 + index],
    finishReason: FINISH_REASON_STOP,
  }));
  backend.report({ updates, weightVersion: 'v7' });
  t.same((await other.finished(1)).tokenIds, [52]);
  await stream.finished(1);
  t.match(
    stream.messages.filter(({ updates }) => updates.length > 0),
    {
      length: 1,
      0: {
        weightVersion: 'v7',
        updates: [
          { attempt: 0, tokenIds: [50] },
          { attempt: 1, tokenIds: [51] },
        ],
      },
    },
  );
  t.match((await client.getStatus()).status, { running: 0, queued: 0 });
});

t.test('every field is checked before the backend sees it', async (t) => {
  const { backend, stream, queue } = await start(t);
  const sampled = (param, sampling) => [param, { sampling }];
  for (const [param, fields] of [
    ['prompt', { promptIds: [] }],
    ['prompt', { promptIds: [1, 1000] }],
    ['output_ids', { sequence: { outputIds: [2 ** 32 - 1] } }],
    ['output_ids', { sequence: { outputIds: [1, 2, 3, 4, 5] } }],
    ['score_from', { sequence: { scoreFrom: 0 } }],
    ['score_from', { sequence: { scoreFrom: 4 } }],
    ['grammar', { grammar: { kind: 0 } }],
    ['grammar', { grammar: { kind: 2, afterTokenIds: [1000] } }],
    ['logits_processors', { logitsProcessors: ['other'] }],
    ['vllm_xargs', { arguments: { a: { list: { items: [{ list: {} }] } } } }],
    ['vllm_xargs', { arguments: { a: {} } }],
    sampled('max_tokens', { maxTokens: 98 }),
    sampled('min_tokens', { minTokens: 5 }),
    sampled('temperature', { temperature: -1 }),
    sampled('temperature', { temperature: 1e39 }),
    sampled('top_p', { topP: 0 }),
    sampled('min_p', { minP: Number.NaN }),
    sampled('presence_penalty', { presencePenalty: Infinity }),
    sampled('frequency_penalty', { frequencyPenalty: Number.NaN }),
    sampled('repetition_penalty', { repetitionPenalty: 0 }),
    sampled('logprobs', { logprobs: 1025 }),
    sampled('prompt_logprobs', { promptLogprobs: 1025 }),
    sampled('stop_token_ids', { stopTokenIds: [1000] }),
    sampled('forced_token_ids', { forcedTokenIds: [1000] }),
    sampled('allowed_token_ids', { allowedTokenIds: [1000] }),
    sampled('allowed_token_ids', { allowedTokenIds: [2], stopTokenIds: [2], minTokens: 1 }),
    sampled('logit_bias', { logitBias: [{ tokenId: 1000 }] }),
    sampled('logit_bias', { logitBias: [{ tokenId: 1 }, { tokenId: 1 }] }),
    sampled('logit_bias', { logitBias: [{ tokenId: 1, bias: Number.NaN }] }),
  ]) {
    t.match(await stream.run(fields), { accepted: undefined, error: { code: ERROR_CODE_INVALID, param } }, param);
  }
  t.match(
    (await stream.run({ sampling: { maxTokens: 98 } })).error.message,
    /3 tokens and the 98 .* context length of 100/,
  );
  stream.call.write({ submissions: [{ promptIds: [1], sequences: numbered(9) }, submission({ sequences: [] })] });
  t.match((await stream.finished(9)).error, { param: 'sampling' });
  t.same(backend.attempts, []);
  t.match(await queue({ promptIds: [999], logitsProcessors: ['loaded'], sampling: { maxTokens: 99 } }), { length: 1 });
});

t.test('the queue is bounded, takes all of a submission or none, and counts its prompt once', async (t) => {
  const { backend, stream, queue } = await start(t, { maxQueuedRequests: 2, maxQueuedTokens: 10 });
  const prompt = (length) => ({ promptIds: Array(length).fill(1) });
  const [a, b, c] = await queue({ ...prompt(8), sequences: numbered(1, 2, 3) });
  stream.submit({ ...prompt(1), sequences: numbered(4, 5) });
  for (const id of [4, 5])
    t.match((await stream.finished(id)).error, { code: ERROR_CODE_OVERLOADED, message: 'requests' });
  backend.report({ started: [a, b] });
  t.match((await stream.run(prompt(3))).error, { code: ERROR_CODE_OVERLOADED, message: '--max-queued-tokens' });
  t.match((await stream.run(prompt(11))).error, { code: ERROR_CODE_INVALID }, 'waiting would not help');
  backend.report({ started: [c] });
  t.match(await queue({ ...prompt(10), sequences: numbered(6) }), { length: 1 });
});

t.test('however sequences end, the queue gets all of its room back', async (t) => {
  const { backend, client, stream, queue } = await start(t, { maxQueuedTokens: 9 });
  let attempt = 0;
  const fates = fc.array(fc.record({ starts: fc.nat(2), cancelled: fc.boolean() }), { minLength: 1, maxLength: 3 });
  const property = fc.asyncProperty(fates, async (plans) => {
    const sequences = plans.map(() => ({ attempt: ++attempt, outputIds: [1, 2] }));
    const ids = await queue({ promptIds: Array(9 - 2 * plans.length).fill(1), sequences });
    const { error } = await stream.run({ promptIds: [1] });
    for (const [index, { starts, cancelled }] of plans.entries()) {
      backend.report({ started: Array(starts).fill(ids[index]) });
      if (cancelled) stream.call.write({ cancel: [sequences[index].attempt, sequences[index].attempt] });
      else backend.report({ updates: [{ attempt: ids[index], finishReason: FINISH_REASON_STOP }] });
    }
    await until(async () => (await client.getStatus()).status.queued === 0, { interval: 1 });
    return error.code === ERROR_CODE_OVERLOADED;
  });
  await t.resolves(fc.assert(property, { seed: 1, numRuns: 30 }));
});

t.test('a cancel or a closed stream frees its sequences, and nothing more is said of them', async (t) => {
  const { backend, client, stream, queue } = await start(t);
  stream.call.write({ submissions: [submission({ sequences: numbered(1, 2) })], cancel: [1, 77] });
  await until(() => backend.calls.length === 1);
  const [a, b] = backend.attempts;
  backend.report({
    updates: [
      { attempt: a, tokenIds: [5] },
      { attempt: b, finishReason: FINISH_REASON_ABORT },
    ],
  });
  t.ok((await stream.finished(2)).accepted, 'accepted no later than its first update');
  t.same(stream.attempt(1).updates, []);

  const expected = [['cancel', [a]]];
  for (const close of ['end', 'cancel']) {
    const other = client.generate();
    expected.push(['cancel', await queue({}, other)]);
    other.call[close]();
    await until(() => backend.calls.length === expected.length);
  }
  t.same(backend.calls, expected);
});

t.test('an attempt number that is in use ends the stream', async (t) => {
  const { backend, stream, queue } = await start(t);
  const ids = await queue({});
  stream.submit({});
  t.match(await stream.ended, { code: 3, details: 'twice' });
  t.same(backend.calls, [['cancel', ids]]);
});

t.test('Abort matches whole request IDs across gateways', async (t) => {
  const { backend, client, queue } = await start(t);
  const [a] = await queue({ requestId: 'a1' });
  const [b] = await queue({ requestId: 'a1' }, client.generate());
  const [c] = await queue({ requestId: 'a10', sequences: numbered(2) });
  t.equal((await client.abort({ requestIds: ['a', ''] })).aborted, 0);
  t.equal((await client.abort({ requestIds: ['a1'] })).aborted, 2);
  t.equal((await client.abort({ all: true })).aborted, 3);
  await client.flushCache();
  t.same(backend.calls, [
    ['end', [a, b], ABORTED],
    ['end', [a, b, c], ABORTED],
    ['flushCache', false],
  ]);
});

t.test('an abort that lands late, twice or after the end spares a new request with the same ID', async (t) => {
  const { backend, client, stream, queue } = await start(t);
  const pending = [];
  backend.end = (attempts) => new Promise((resolve) => pending.push({ attempts, resolve }));
  const abort = () => client.abort({ requestIds: ['job-a'] });
  const [old] = await queue({ requestId: 'job-a' });
  const late = [abort(), abort()];
  await until(() => pending.length === 2);
  backend.report({ updates: [{ attempt: old, tokenIds: [7], finishReason: FINISH_REASON_STOP }] });
  await stream.finished(1);
  t.equal((await abort()).aborted, 0);

  // Another gateway's first attempt has the same number too.
  const other = client.generate();
  const [fresh] = await queue({ requestId: 'job-a' }, other);
  for (const { attempts, resolve } of pending) {
    backend.report({ updates: attempts.map((attempt) => ({ attempt, finishReason: FINISH_REASON_ABORT })) });
    resolve();
  }
  await Promise.all(late);
  backend.report({ updates: [{ attempt: fresh, tokenIds: [8], finishReason: FINISH_REASON_STOP }] });
  t.match(await other.finished(1), { tokenIds: [8], finishReason: FINISH_REASON_STOP });
  t.equal(stream.attempt(1).updates.length, 1);
});

t.test(
  "a step's routed experts may be more than the backlog, and each prompt's come in a message of their own",
  async (t) => {
    const { backend, stream, queue } = await start(t, { maxBacklogBytes: 1 << 20 });
    const attempts = await queue({ sequences: [1, 2, 3].map((attempt) => ({ attempt })) });
    const columns = [{ name: 'routed_experts', start: 0, values: new Uint8Array(1 << 20) }];
    backend.report({ updates: attempts.map((attempt) => ({ attempt, tokenIds: [5], columns })) });
    backend.report({ updates: attempts.map((attempt) => ({ attempt, start: 1, finishReason: 2 })) });
    t.equal((await stream.finished(3)).routedExperts.length, 1 << 19);
    t.same(stream.messages.map(({ updates }) => updates.length).filter(Boolean), [1, 1, 1, 3]);
  },
);

t.test('a message of 6 MiB arrives, and a gateway that stops reading is cut off without harm to another', async (t) => {
  const { backend, client, stream, queue } = await start(t, { maxBacklogBytes: 8 << 20 });
  const stalled = client.generate();
  const [slow] = await queue({}, stalled);
  const [fast] = await queue({});
  stalled.call.pause();
  let steps = 0;
  const promptScores = { columns: toColumns(0, { logprobs: Array(1 << 16).fill(-1) }) };
  while (backend.calls.length === 0 && steps < 2000) {
    backend.report({ updates: [{ attempt: slow, start: steps, tokenIds: [steps++], promptScores }] });
    await new Promise(setImmediate);
  }
  t.same(backend.calls, [['cancel', [slow]]]);
  backend.report({
    updates: [
      {
        attempt: fast,
        promptScores: { columns: toColumns(0, { logprobs: Array(1.5 * 2 ** 20).fill(-1) }) },
        finishReason: 2,
      },
    ],
  });
  t.equal((await stream.finished(1)).updates[0].promptScores.logprobs.length, 1.5 * 2 ** 20);

  stalled.call.resume();
  t.match(await stalled.ended, { code: 8, details: 'stopped reading' });
  const { tokenIds } = stalled.attempt(1);
  t.same(tokenIds, [...tokenIds.keys()], 'what did arrive has no gap');
});

t.test('metrics and logs follow a request', async (t) => {
  const { backend, server, logs, stream, queue } = await start(t, { metricsPort: 0 });
  const traceId = '4bf92f3577b34da6a3ce929d0e0e4736';
  const [a, b] = await queue({
    requestId: 'r"1',
    traceparent: `00-${traceId}-00f067aa0ba902b7-01`,
    sequences: numbered(1, 2),
  });
  await stream.run({ promptIds: [] });
  backend.report({ started: [a], updates: [{ attempt: a, tokenIds: [4, 5], finishReason: FINISH_REASON_STOP }] });
  const text = await (await fetch(`http://127.0.0.1:${server.metricsPort}/metrics`)).text();
  for (const line of [
    'slots 2',
    'queued_sequences 1',
    'cached_tokens_total 20',
    'time_to_first_token_seconds_count 1',
    'time_per_output_token_seconds_count 1',
    'sequences_total{outcome="stop"} 1',
    'refusals_total{code="invalid"} 1',
  ]) {
    t.ok(text.includes(`\ntokenwire_worker_${line}\n`), line);
  }
  backend.report({ updates: [{ attempt: b, finishReason: FINISH_REASON_ABORT }] });
  t.match(logs.at(-1), {
    requestId: 'r"1',
    traceId,
    promptTokens: 3,
    outputTokens: 2,
    outcomes: { stop: 1, abort: 1 },
  });
});
