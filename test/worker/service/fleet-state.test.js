import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { status } from '@grpc/grpc-js';
import fc from 'fast-check';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { Refusal } from '#worker/ground/refusal.js';
import { until } from '../../support/processes.js';
import { temporaryFolder } from '../../support/tiny-checkpoint.js';
import { scriptedBackend, serveBackend } from '../../support/worker-server.js';

const { PAUSE_MODE_KEEP, PAUSE_MODE_WAIT } = v1.PauseMode;
const checkpointDir = temporaryFolder();
for (const digest of ['aa', 'bb']) mkdirSync(join(checkpointDir, digest));

async function start(t, overrides, options) {
  const backend = scriptedBackend(overrides);
  const { client } = await serveBackend(t, backend, { checkpointDir, ...options });
  return { backend, client, apply: async (state) => (await client.applyState({ state })).status };
}

t.test('a state stages its checkpoint, is announced, and is applied once', async (t) => {
  const { backend, client, apply } = await start(t, {}, { heartbeatMs: 600_000 });
  const stream = client.generate();
  t.match((await stream.run({ epoch: 1 })).error, { code: v1.ErrorCode.ERROR_CODE_UNAVAILABLE });
  const state = { epoch: 1, checkpointDigest: 'aa', weightVersion: 'one' };
  for (const reply of await Promise.all([apply(state), apply(state)])) t.match(reply, { state });
  await until(() => stream.messages.some((message) => message.status?.state.epoch === 1));
  await client.stageWeights({ checkpointDigest: 'aa' });
  await apply({ epoch: 2 });
  t.match(backend.calls, {
    length: 4,
    ...[
      ['stage', 'aa', join(checkpointDir, 'aa')],
      ['apply', { checkpointDigest: 'aa', weightVersion: 'one' }],
      ['stage', '', 'starting-weights'],
      ['apply', { checkpointDigest: /^$/ }],
    ],
  });
  stream.submit({ epoch: 1 });
  await until(() => backend.attempts.length === 1);
});

t.test('loads never overlap, and a checkpoint that another has displaced is staged again', async (t) => {
  const loads = [];
  const stage = async (digest) => {
    loads.push(`${digest} begins`);
    await sleep(20);
    loads.push(`${digest} ends`);
  };
  const { client, apply } = await start(t, { stage });
  await Promise.all(['aa', 'bb'].map((checkpointDigest) => client.stageWeights({ checkpointDigest })));
  await apply({ epoch: 1, checkpointDigest: 'aa' });
  t.same(loads, ['aa begins', 'aa ends', 'bb begins', 'bb ends', 'aa begins', 'aa ends']);
});

t.test('states in any order end at the newest, and never go back', async (t) => {
  const state = fc.record({ epoch: fc.integer({ min: 1, max: 3 }), nonce: fc.constantFrom('a', 'b') });
  const rank = ({ epoch, nonce }) => `${epoch}${nonce}`;
  const property = fc.asyncProperty(fc.array(state, { minLength: 1, maxLength: 6 }), async (states) => {
    const { backend, client, apply } = await start(t);
    await Promise.all(
      states.map((each) => apply({ ...each, checkpointDigest: each.nonce.repeat(2), weightVersion: rank(each) })),
    );
    const applied = backend.calls.filter(([name]) => name === 'apply').map(([, each]) => each.weightVersion);
    t.same(applied, [...new Set(applied)].sort());
    t.equal(rank((await client.getStatus()).status.state), states.map(rank).sort().at(-1));
  });
  await fc.assert(property, { seed: 1, numRuns: 5 });
});

t.test('a bad checkpoint leaves the state as it was', async (t) => {
  const { client, apply } = await start(t, { stage: () => Promise.reject(new Refusal('lm_head.weight is missing')) });
  const code = status.INVALID_ARGUMENT;
  for (const checkpointDigest of ['../aa', 'aa/', '.', 'AA']) {
    await t.rejects(client.stageWeights({ checkpointDigest }), { code, details: 'hexadecimal' });
  }
  await t.rejects(client.stageWeights({ checkpointDigest: 'cc' }), { code: status.NOT_FOUND });
  await t.rejects(apply({ epoch: 1, checkpointDigest: 'aa' }), { code, details: 'lm_head.weight' });
  await t.rejects(apply(undefined), { code });
  t.equal((await client.getStatus()).status.state.epoch, 0);
  t.equal((await apply({ epoch: 1 })).state.epoch, 1);
});

t.test('a worker that cannot stage says so', async (t) => {
  const { client } = await start(t, {}, { checkpointDir: undefined });
  await t.rejects(client.stageWeights({ checkpointDigest: 'aa' }), { code: status.UNIMPLEMENTED });
});

t.test("a worker is alive but not ready until it has the fleet's weights", async (t) => {
  let load;
  const stage = () => new Promise((resolve, reject) => (load = { resolve, reject }));
  const { client, apply } = await start(t, { stage }, { heartbeatMs: 5 });
  const stream = client.generate();
  const health = async () => {
    const heard = stream.messages.length;
    await until(() => stream.messages.length > heard + 2);
    return [await client.health(), await client.health('liveness')];
  };
  const begin = async (call) => {
    load = undefined;
    const answer = call().catch((error) => error);
    await until(() => load);
    return { answer };
  };
  const state = { epoch: 1, checkpointDigest: 'aa' };
  const failing = await begin(() => apply(state));
  t.same(await health(), ['NOT_SERVING', 'SERVING']);
  load.reject(new Error('out of memory'));
  await failing.answer;
  t.same(await health(), ['NOT_SERVING', 'SERVING']);

  const passing = await begin(() => apply(state));
  load.resolve();
  await passing.answer;
  await begin(() => client.stageWeights({ checkpointDigest: 'bb' }));
  t.same(await health(), ['SERVING', 'SERVING'], 'staging the next weights costs no readiness');
  load.resolve();
});

t.test('a pause does not wait for a checkpoint that is loading', async (t) => {
  let loaded;
  const { client, apply } = await start(t, { stage: () => new Promise((resolve) => (loaded = resolve)) });
  const staging = client.stageWeights({ checkpointDigest: 'aa' });
  await until(() => loaded);
  t.equal((await apply({ epoch: 1, pause: PAUSE_MODE_KEEP })).state.pause, PAUSE_MODE_KEEP);
  loaded();
  await staging;
});

t.test('a pause in wait mode answers when nothing runs, or when it is lifted', async (t) => {
  const { backend, client, apply } = await start(t);
  const inForce = (epoch) => until(async () => (await client.getStatus()).status.state.epoch === epoch);
  backend.report({ running: 1 });
  const lifted = apply({ epoch: 1, pause: PAUSE_MODE_WAIT });
  await inForce(1);
  await apply({ epoch: 2 });
  t.match(await lifted, { running: 1, state: { epoch: 2 } });

  const waits = [1, 2].map(() => apply({ epoch: 3, pause: PAUSE_MODE_WAIT }));
  await inForce(3);
  backend.report({ running: 0 });
  for (const reply of await Promise.all(waits)) t.equal(reply.running, 0);
});
