import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { pino } from 'pino';
import t from 'tap';
import { Tokenizer } from 'tokenizers';
import { startGateway } from '#gateway/gateway.js';
import { CHAT, httpClient, idsThrough, user } from '../../support/http-client.js';
import { mockWorker } from '../../support/pool.js';
import { until } from '../../support/processes.js';
import { needsRedis, startRedis } from '../../support/redis.js';
import { byteIds, EOS, saying } from '../../support/scripted-gateway.js';
import { temporaryFolder, tinyCheckpoint } from '../../support/tiny-checkpoint.js';
import { sendFolder, UPLOADS } from '../../support/uploads.js';

// The two say the same text, so only their names can keep their turns apart.
const script = saying([...byteIds('Yes'), EOS]);
const folders = { student: tinyCheckpoint(), teacher: tinyCheckpoint({ tokenizer: { style: 'sentencepiece' } }) };
const worker = (t, name, describe) =>
  mockWorker(t, {
    script,
    folder: folders[name],
    describe: { model: name === 'student' ? name : 'large', fingerprint: name, arithmetic: name, ...describe },
  });
const pair = (t) => Promise.all([worker(t, 'student'), worker(t, 'teacher', { pool: 'teacher' })]);

async function gatewayOf(t, [student, teacher], options) {
  const addresses = [...(teacher ? [`teacher=${teacher.address}`] : []), student.address];
  const gateway = await startGateway({ port: 0, worker: addresses, ...options }, pino({ level: 'silent' }));
  t.teardown(() => gateway.close());
  const client = httpClient(`http://127.0.0.1:${gateway.port}`);
  const healthy = (model) => until(async () => (await client.send(`/health?model=${model}`)).ok, { interval: 5 });
  await healthy('default');
  const problem = async (model) => (await client.ok(`/workers?model=${model}`)).workers[0].problem;
  return { ...client, healthy, problem };
}

const workers = await pair(t);
const [student, teacher] = workers;
const [root, checkpointDir] = [temporaryFolder(), temporaryFolder()];
const { ok, call, send, healthy } = await gatewayOf(t, workers, { weightsRoot: [root], checkpointDir });
await healthy('teacher');

t.test('`model` chooses on every route that runs one, and a mistyped name reaches none', async (t) => {
  const messages = [user('Hi')];
  for (const [path, body] of Object.entries({
    [CHAT]: { messages },
    '/v1/messages': { messages, max_tokens: 9 },
    '/v1/responses': { input: 'Hi' },
    '/v1/completions': { prompt: 'Hi' },
    '/generate': { text: 'Hi' },
    '/inference/v1/generate': { token_ids: [5] },
    '/score': { sequences: [[5, 6]] },
  })) {
    const outcomes = [];
    for (const model of [undefined, 'default', 'student', 'teacher', 'Teacher', 'large']) {
      for (const { submissions } of workers) submissions.length = 0;
      const { status } = await call(path, { ...body, model });
      outcomes.push(`${status} ${student.submissions.length} ${teacher.submissions.length}`);
    }
    t.same(outcomes, ['200 1 0', '200 1 0', '200 1 0', '200 0 1', '404 0 0', '404 0 0'], path);
  }
  const spans = async (model) => (await ok('/generate', { text: 'Hi', model })).meta_info.weight_versions;
  t.strictSame(await spans(), [{ version: 'default', start: 0, end: 4 }]);
  t.strictSame(await spans('teacher'), [{ version: 'default', start: 0, end: 4, model: 'teacher' }]);
  t.equal((await ok('/score', { sequences: [[5, 6]], model: 'teacher' })).scores[0].model, 'teacher');
});

t.test("a guard knows a model by each of its names, and leaves another's label alone", async (t) => {
  const guarded = async ([model, name]) =>
    (await call('/generate', { text: 'Hi', model, min_weight_version: { [name]: 1 } })).status;
  const pairs = ['default', 'teacher'].flatMap((model) =>
    ['default', 'student', 'teacher'].map((name) => [model, name]),
  );
  t.same(await Promise.all(pairs.map(guarded)), [409, 409, 200, 200, 200, 409]);
});

t.test('each model has its own tokenizer and description', async (t) => {
  for (const [model, folder] of Object.entries(folders)) {
    const expected = (await Tokenizer.fromFile(join(folder, 'tokenizer.json')).encode('Hi there')).getIds();
    t.same((await ok('/tokenize', { prompt: 'Hi there', model })).tokens, expected);
  }
  t.match((await ok('/v1/models')).data, [
    { id: 'student', sampled_as: null },
    { id: 'teacher', root: 'large', parent: null, sampled_as: 'teacher' },
  ]);
  t.equal((await ok('/model_info?model=teacher')).model_path, 'large');
  for (const path of ['/model_info', '/workers', '/tokenizer_info', '/health']) {
    t.equal((await call(`${path}?model=techer`)).status, 404, path);
  }
  const metrics = await (await send('/metrics')).text();
  t.equal(metrics.match(/^# TYPE tokenwire_gateway_workers /gm).length, 1);
  t.same(metrics.match(/^tokenwire_gateway_workers.*serving.*/gm), [
    'tokenwire_gateway_workers{condition="serving",model="default"} 1',
    'tokenwire_gateway_workers{condition="serving",model="teacher"} 1',
  ]);
  t.match(metrics, /^tokenwire_gateway_time_to_first_token_seconds_count\{model="teacher"\} [1-9]/m);
});

t.test('a control call acts on one model, whose checkpoints no other prunes', async (t) => {
  const states = () => workers.map(({ status }) => `${status().state.weightVersion} ${status().state.pause}`);
  await ok('/pause?model=teacher&mode=wait', {});
  t.same(states(), ['default 0', 'default 2']);
  await ok('/resume', { model: 'teacher' });
  t.equal((await call('/pause', { model: 'techer' })).status, 404);
  t.equal((await call('/pause?model=teacher', { model: 'student' })).status, 400);
  await send('/flush_cache', { model: 'teacher' });
  t.same(
    workers.map(({ calls }) => calls.some(({ method }) => method === 'flushCache')),
    [false, true],
  );

  const update = (model, seed) => {
    const tokenizer = model && { style: 'sentencepiece' };
    const model_path = tinyCheckpoint({ seed, tokenizer, folder: join(root, `${seed}`) });
    return ok('/update_weights_from_disk', { model, model_path });
  };
  await update('teacher', 2);
  for (const seed of [3, 4, 5]) await update(undefined, seed);
  t.same(states(), ['3 0', '1 0']);
  t.ok(existsSync(join(checkpointDir, 'models/teacher', teacher.status().state.checkpointDigest)));
  t.equal(readdirSync(checkpointDir).filter((name) => name.length === 64).length, 2);
  const taken = await call('/load_lora_adapter', { lora_name: 'teacher', lora_path: root });
  t.match(taken, { status: 400, body: { error: { param: 'lora_name' } } });
});

t.test('an upload is committed to no other model than the commit names', async (t) => {
  const id = await sendFolder({ ok, call }, tinyCheckpoint({ seed: 6 }));
  const refused = { status: 400, body: { error: { param: 'model' } } };
  t.match(await call(`${UPLOADS}/${id}/commit`, { model: 'teacher' }), refused);
  t.match(await call(`${UPLOADS}/${id}/commit?model=teacher`, {}), refused);
  t.equal((await ok(`${UPLOADS}/${id}/commit`, { model: 'student' })).weight_version, '4');
});

t.test("a trajectory is one model's", async (t) => {
  const chat = (session, model, messages, headers) =>
    call(`/sessions/${session}${CHAT}`, { model, messages, return_token_ids: true }, { headers });
  const history = [user('Hi'), { role: 'assistant', content: 'Yes' }, user('Sure?')];
  await chat('a', 'student', history.slice(0, 1));
  const { body: judged } = await chat('a', 'teacher', history);
  const { tokens } = await ok('/tokenize', { model: 'teacher', messages: history });
  t.same(judged.sglext.prompt_token_ids, tokens, "the teacher reads the student's turn as text");
  const { body: continued } = await chat('a', 'student', history);
  const { trajectories } = await ok('/sessions/a/trajectories');
  t.same(
    trajectories.map(({ token_ids, turns, weight_versions }) => [
      token_ids,
      turns.map(({ model }) => model),
      weight_versions.map(({ model }) => model),
    ]),
    [
      [idsThrough(judged), ['teacher'], ['teacher']],
      [idsThrough(continued), ['student', 'student'], [undefined, undefined]],
    ],
  );

  const pin = (model) => call('/sessions/b', { model }, { method: 'PATCH' });
  t.equal((await pin('techer')).status, 404);
  await pin('teacher');
  const once = () => chat('b', 'gpt-4', history, { 'idempotency-key': 'k' });
  t.match(
    (await once()).body,
    { model: 'teacher', sglext: { prompt_token_ids: tokens } },
    "a pin brings its model's text",
  );
  await pin('student');
  t.equal((await once()).status, 409, "the teacher's answer is not replayed as the student's");
});

t.test('a gateway with one model still ignores a name where its peer does', async (t) => {
  const { call } = await gatewayOf(t, [student]);
  t.equal((await call('/generate', { text: 'Hi', model: 'gpt-4' })).status, 200);
  t.equal((await call('/model_info?model=gpt-4')).status, 200);
});

t.test("a worker serves under no name but its own, even if it is the same model's", async (t) => {
  const { problem } = await gatewayOf(t, [student, await worker(t, 'student')]);
  await until(async () =>
    /started with no --pool, and this model's workers have --pool teacher/.test(await problem('teacher')),
  );
  const start = (worker) => startGateway({ port: 0, worker }, pino({ level: 'silent' }));
  await t.rejects(start([`teacher=${teacher.address}`]), /without a name/);
  await t.rejects(start([student.address, `default=${teacher.address}`]), /cannot name a model/);
});

t.test('a store opens as the first model, and keeps each name for its model', needsRedis, async (t) => {
  const redis = await startRedis();
  t.teardown(redis.stop);
  const options = { redis: redis.url };
  const before = await gatewayOf(t, [await worker(t, 'student')], options);
  await before.ok('/update_weight_version', { new_version: 'alone' });
  const both = await gatewayOf(t, await pair(t), options);
  await both.healthy('teacher');
  const versions = ({ ok }) =>
    Promise.all(['default', 'teacher'].map(async (model) => (await ok(`/weight_info?model=${model}`)).weight_version));
  t.same(await versions(both), ['alone', 'default']);
  await both.ok('/update_weight_version', { new_version: 'wise', model: 'teacher' });
  await until(async () => /"wise"/.test(await redis.call('GET', 'tokenwire:v1:register:"pool:teacher"')));

  const stranger = await worker(t, 'student', { pool: 'teacher' });
  const later = await gatewayOf(t, [await worker(t, 'student'), stranger], options);
  await until(async () => /describes another model/.test(await later.problem('teacher')));
  stranger.close();
  const describe = { pool: 'teacher', fingerprint: 'teacher', arithmetic: 'teacher' };
  await mockWorker(t, { port: stranger.port, folder: folders.teacher, describe });
  await later.healthy('teacher');
  t.same(await versions(later), ['alone', 'wise']);
});
