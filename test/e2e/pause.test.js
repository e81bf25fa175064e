// The pause modes that keep running sequences, through HTTP on a real worker.
import { existsSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { largestGap } from '../support/engine-client.js';
import { COMPLETIONS, httpClient } from '../support/http-client.js';
import { startServe, until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { workerClient } from '../support/worker-client.js';

const root = temporaryFolder();
const [plugin, held, released] = ['hold.mjs', 'held', 'released'].map((name) => join(root, name));
// It keeps a sequence at its fourth token for as long as the test likes, and lets the engine do everything else.
writeFileSync(
  plugin,
  `import { existsSync, writeFileSync } from 'node:fs';
  import { setTimeout } from 'node:timers/promises';
  export default () => () => async (ids) => {
    if (ids.length === 4) writeFileSync(${JSON.stringify(held)}, '');
    while (ids.length === 4 && !existsSync(${JSON.stringify(released)})) await setTimeout(5);
  };`,
);
const flags = ['--model', tinyCheckpoint(), '--threads', 1, '--weights-root', root, '--logits-processor', plugin];
const serve = await startServe([...flags, '--worker-key', 'key']);
t.teardown(() => serve.stop('SIGTERM'));
const { ok } = httpClient(serve.url);

const request = { prompt: [5, 6, 7], max_tokens: 12, temperature: 0, ignore_eos: true, return_token_ids: true };
const load = async () => (await ok('/workers')).workers.map(({ running, queued }) => ({ running, queued }))[0];
const release = () => writeFileSync(released, '');

async function startHeld() {
  for (const file of [held, released]) rmSync(file, { force: true });
  const reply = ok(COMPLETIONS, { ...request, logprobs: 0, logits_processors: ['hold'] });
  await until(() => existsSync(held));
  return { reply };
}

t.test('wait answers once the running sequence has finished, and admits no other', async (t) => {
  const expected = (await ok(COMPLETIONS, request)).choices[0].token_ids;
  const { reply } = await startHeld();
  let answered = false;
  const pausing = ok('/pause?mode=wait', {}).then(() => (answered = true));
  await until(async () => (await ok('/is_paused')).is_paused);
  const later = ok(COMPLETIONS, request);
  await until(async () => (await load()).queued === 1);
  t.notOk(answered);
  release();
  await pausing;
  t.same(await load(), { running: 0, queued: 1 });
  t.same((await reply).choices[0].token_ids, expected);
  await ok('/resume', {});
  t.same((await later).choices[0].token_ids, expected);
});

t.test('wait also finishes a sequence that comes from a lost worker', async (t) => {
  const expected = (await ok(COMPLETIONS, request)).choices[0].token_ids;
  for (const file of [held, released]) rmSync(file, { force: true });
  await ok('/pause?mode=wait', {});
  const worker = workerClient(t, serve.logs.find(({ msg }) => msg === 'worker ready').port, undefined, { key: 'key' });
  const stream = worker.generate();
  const sequences = [{ attempt: 1 }, { attempt: 2, outputIds: expected.slice(0, 2) }];
  const sampling = { maxTokens: 12, temperature: 0 };
  stream.submit({ promptIds: request.prompt, sequences, sampling, logitsProcessors: ['hold'] });
  const waiting = worker.applyState((await worker.getStatus()).status);
  await until(() => existsSync(held));
  release();
  t.match((await waiting).status, { running: 0, queued: 1 });
  t.same([(await stream.finished(2)).tokenIds, stream.attempt(1).tokenIds], [expected.slice(2), []]);
  await ok('/resume', {});
  await stream.finished(1);
});

const scoresOf = async (ids) => {
  const scoring = { prompt: [...request.prompt, ...ids], max_tokens: 0, echo: true, logprobs: 0 };
  return (await ok(COMPLETIONS, scoring)).choices[0].logprobs.token_logprobs.slice(request.prompt.length);
};

const FROZEN = '/pause?mode=keep&clear_cache=false';
const pauses = [
  { pause: ['/pause_generation', { mode: 'in_place' }], oldKv: true },
  { pause: [FROZEN, {}], oldKv: true },
  { pause: ['/pause?mode=keep', {}] },
  { pause: [FROZEN, {}], reset: ['/reset_prefix_cache', {}], oldKv: true },
  { pause: [FROZEN, {}], reset: ['/reset_prefix_cache?reset_running_requests=true', {}] },
  { pause: [FROZEN, {}], reset: ['/reset_prefix_cache', { reset_running_requests: true }] },
];
for (const [step, { pause, reset = [], oldKv }] of pauses.entries()) {
  t.test(
    `an update during ${JSON.stringify([...pause, ...reset])} ${oldKv ? 'keeps' : 'recomputes'} the KV`,
    async (t) => {
      const [before, after] = [step ? `${step}` : 'default', `${step + 1}`];
      const { reply } = await startHeld();
      await ok(...pause);
      release();
      await ok('/update_weights', { weight_dir: tinyCheckpoint({ seed: step + 2, folder: join(root, after) }) });
      if (reset.length > 0) await ok(...reset);
      await ok('/resume', {});
      const { choices, metadata } = await reply;
      t.same(metadata.weight_versions, [
        { version: before, start: 0, end: 4 },
        { version: after, start: 4, end: 12, ...(oldKv && { context_version: before }) },
      ]);
      const gap = largestGap(
        choices[0].logprobs.token_logprobs.slice(4),
        (await scoresOf(choices[0].token_ids)).slice(4),
      );
      t.equal(gap > 1e-4, Boolean(oldKv), 'only a recomputed sequence has the logprobs of the new weights');
    },
  );
}

t.test('a new label aborts requests only if it is asked to', async (t) => {
  for (const [fields, finish_reason] of [
    [{ new_version: 'a' }, 'length'],
    [{ new_version: 'b', abort_all_requests: true }, 'abort'],
  ]) {
    const { reply } = await startHeld();
    await ok('/update_weight_version', fields);
    release();
    t.match((await reply).choices, [{ finish_reason }]);
    t.same(await ok('/weight_info'), { weight_version: fields.new_version });
  }
});
