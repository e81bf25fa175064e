import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import fc from 'fast-check';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { Queue } from '#worker/engine/queue.js';
import { tokens } from '../../support/engine-client.js';
import { cellAfter, inProcessEngine, SimulatedRunner } from '../../support/simulated-engine.js';

const { PAUSE_MODE_KEEP } = v1.PauseMode;
const prefilled = ({ runner }) => runner.runs.reduce((sum, run) => sum + (run.tokenIds?.length ?? 0), 0);

t.test('the queue gives its items in order, whatever is added and deleted', async (t) => {
  const property = fc.property(fc.array(fc.nat(40), { size: 'large' }), (toggled) => {
    const queue = new Queue((a, b) => a < b);
    const model = new Set();
    for (const item of toggled) {
      if (model.delete(item)) queue.delete(item);
      else if (model.add(item)) queue.add(item);
      assert.equal(queue.first(), model.size ? Math.min(...model) : undefined);
    }
  });
  t.doesNotThrow(() => fc.assert(property, { seed: 1 }));
});

t.test('under any traffic and control, each token and score is that of its own text and weights', async (t) => {
  const submit = fc.record({
    text: fc.nat(2),
    shared: fc.integer({ min: 1, max: 70 }),
    tail: fc.array(fc.nat(2), { maxLength: 40, size: 'max' }),
    outputIds: fc.array(fc.nat(1), { maxLength: 3 }),
    budget: fc.nat(12),
    choices: fc.integer({ min: 1, max: 4 }),
    priority: fc.integer({ min: -1, max: 1 }),
    cacheSalt: fc.constantFrom('', '', 'other'),
    stopTokenIds: fc.constantFrom([], [], [2]),
    tokensPerUpdate: fc.constantFrom(0, 1, 3, 32),
    scoreAt: fc.option(fc.nat(), { nil: undefined, freq: 2 }),
  });
  const action = fc.oneof(
    { weight: 6, arbitrary: fc.record({ submit }) },
    { weight: 6, arbitrary: fc.record({ turns: fc.nat(25) }) },
    fc.record({ cancel: fc.nat() }),
    fc.record({ abort: fc.nat() }),
    fc.record({ flush: fc.constant(true) }),
    fc.record({ pause: fc.constantFrom(0, 0, 0, 1, 2, 3, 4), update: fc.boolean() }),
  );
  let checked = 0;

  async function play(slots, actions) {
    const client = inProcessEngine({ slots });
    const { target: engine, runner } = client;
    const records = [];
    const apply = (pause, update) => {
      if (update) runner.weights++;
      engine.apply({ pause, weightVersion: String(runner.weights) }, update);
      if (!update || pause !== PAUSE_MODE_KEEP) return;
      for (const record of records) if (record.versions.length > 0) record.mixedFrom ??= record.versions.length;
    };
    apply(0, false);
    for (const { submit, turns = 0, cancel, abort, flush, pause, update } of actions) {
      if (submit) {
        const { text, shared, tail, budget, scoreAt, ...fields } = submit;
        const promptIds = [...tokens(text, shared, 3), ...tail];
        const scoreFrom = scoreAt === undefined ? undefined : 1 + (scoreAt % promptIds.length);
        const asked = { ...fields, promptIds, scoreFrom, maxTokens: fields.outputIds.length + budget };
        records.push(...client.submit(asked).map((record) => Object.assign(record, { asked })));
      }
      const chosen = records[(cancel ?? abort) % records.length];
      if (chosen && cancel !== undefined) engine.cancel([Object.assign(chosen, { cancelled: true }).attempt]);
      if (chosen && abort !== undefined) engine.abort([chosen.attempt]);
      if (flush) engine.flushCache();
      if (pause !== undefined) apply(pause, update);
      for (let count = 0; count < turns; count++) await turn();
      assert(client.load.running <= slots);
    }
    apply(0, false);
    await Promise.all(records.flatMap(({ cancelled, done }) => (cancelled ? [] : done)));
    await client.until(() => client.load.running + client.load.queued === 0);
    records.forEach(check);
  }

  function check({ asked, tokenIds, logprobs, versions, scores, mixedFrom = Infinity, ...record }) {
    const { promptIds, outputIds, scoreFrom, maxTokens, stopTokenIds } = asked;
    for (const [at, cell] of logprobs.slice(0, mixedFrom).entries()) {
      const text = [...promptIds, ...tokenIds.slice(0, outputIds.length + at)];
      assert.equal(cell, cellAfter(text, Number(versions[at])));
      checked++;
    }
    if (!record.finishReason || record.finishReason === v1.FinishReason.FINISH_REASON_ABORT) return;
    const stop = tokenIds.findIndex((id) => stopTokenIds.includes(id));
    assert.equal(tokenIds.length, stop < 0 ? maxTokens : stop + 1);
    assert.equal(record.finishReason, stop < 0 ? 2 : 1);
    const scored = scoreFrom ? promptIds.map((_, at) => promptIds.slice(0, at + 1)).slice(scoreFrom) : [];
    const expected = scored.map((text) => SimulatedRunner.score(text, Number(record.scoreVersion)));
    assert.deepEqual(scores, expected);
  }

  const actions = fc.array(action, { maxLength: 40, size: 'max' });
  await fc.assert(fc.asyncProperty(fc.integer({ min: 1, max: 12 }), actions, play), { seed: 1, numRuns: 300 });
  t.ok(checked > 10_000, `${checked} tokens`);
});

t.test('gathered tokens go out first, when enough, on an abort and at the finish', async (t) => {
  const client = inProcessEngine();
  const [whole, aborted] = client.submit({ promptIds: [1], maxTokens: 20, tokensPerUpdate: 8, choices: 2 });
  const seen = new Set();
  while (!whole.finishReason) {
    await turn();
    seen.add(whole.tokenIds.length);
    if (client.runner.runs.length === 12) client.target.abort([aborted.attempt]);
  }
  seen.delete(0);
  t.same([...seen], [1, 9, 17, 20]);
  t.equal(aborted.tokenIds.length, 12);
});

t.test('a group prefills its prompt once, as choices or as interleaved requests', async (t) => {
  const client = inProcessEngine({ slots: 24 });
  const [first, second, third] = [1, 2, 3].map((seed) => [seed, ...tokens(seed, 99)]);
  const records = client.submit({ promptIds: first, choices: 8 });
  for (let index = 0; index < 16; index++) records.push(client.submit({ promptIds: index % 2 ? third : second }));
  await Promise.all(records.map(({ done }) => done));
  t.equal(prefilled(client), 3 * 99);
  t.equal(records.filter(({ cachedTokens }) => cachedTokens === 99).length, 21);
});

t.test('prefixes survive other conversations, but not another salt or a flush', async (t) => {
  const client = inProcessEngine();
  const cached = async (seed, fields) =>
    (await client.generate({ promptIds: [seed, ...tokens(seed, 60)], ...fields })).cachedTokens;
  for (const seed of [1, 2, 3]) t.equal(await cached(seed), 0);
  for (const seed of [1, 2, 3, 1]) t.equal(await cached(seed), 60);
  t.equal(await cached(1, { scoreFrom: 21 }), 20, 'scored positions are computed');
  t.equal(await cached(1, { cacheSalt: 'other' }), 0);
  client.target.flushCache();
  t.equal(await cached(1), 0);
});

t.test('a lower priority value goes first, then an earlier arrival', async (t) => {
  const client = inProcessEngine({ slots: 1 });
  const order = [];
  const submit = (priority, index) => client.generate({ promptIds: [1], priority }).then(() => order.push(index));
  await Promise.all([0, 5, -3, 0, -3].map(submit));
  t.same(order, [2, 4, 0, 3, 1]);
});

t.test('a long prefill lets others decode, and ends within a step of its cancellation', async (t) => {
  const client = inProcessEngine();
  const decoding = client.submit({ promptIds: [1], maxTokens: 1000 });
  const long = client.submit({ promptIds: tokens(1, 5000) });
  await client.until(() => decoding.tokenIds.length === 5);
  const before = prefilled(client);
  t.ok(before > 0 && before < 500);
  client.target.cancel([long.attempt]);
  await decoding.done;
  t.equal(prefilled(client), before);
  t.notOk(long.finishReason);
});

t.test('the last sequences move down, so that a decode step covers few idle slots', async (t) => {
  const client = inProcessEngine({ slots: 32 });
  const budgets = Array.from({ length: 32 }, (_, index) => (index % 16 === 15 ? 60 : 20));
  await Promise.all(budgets.map((maxTokens) => client.generate({ promptIds: [1], maxTokens })));
  t.equal(client.runner.runs[10].length, 32);
  t.equal(client.runner.runs[21].length, 2);
});

t.test('a drain hands back what has no slot, and lets the rest finish', async (t) => {
  const client = inProcessEngine({ slots: 1 });
  const [running, queued] = client.submit({ promptIds: [1], choices: 2 });
  await client.until(() => running.started);
  client.target.drain();
  const error = { code: v1.ErrorCode.ERROR_CODE_UNAVAILABLE };
  t.match(await queued.done, { error });
  t.match(await client.generate({ promptIds: [1] }), { error });
  t.equal((await running.done).tokenIds.length, 16);
});
