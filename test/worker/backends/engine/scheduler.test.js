import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import fc from 'fast-check';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { Queue } from '#worker/backends/queue.js';
import { OutOfMemory } from '#worker/ground/out-of-memory.js';
import { ABORTED, orders, tokens } from '../../../support/engine-client.js';
import { cellAfter, freeDrafts, inProcessEngine, SimulatedRunner } from '../../../support/simulated-engine.js';

const { PAUSE_MODE_KEEP, PAUSE_MODE_WAIT } = v1.PauseMode;
const computed = ({ runner }) => runner.runs.flat().reduce((sum, { tokens }) => sum + tokens.length, 0);
const finish = (records) => Promise.all(records.map(({ done }) => done));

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
    shared: fc.integer({ min: 1, max: 50 }),
    tail: fc.array(fc.nat(2), { maxLength: 24, size: 'max' }),
    outputIds: fc.array(fc.nat(1), { maxLength: 3 }),
    budget: fc.nat(48),
    choices: fc.integer({ min: 1, max: 4 }),
    priority: fc.integer({ min: -1, max: 1 }),
    cacheSalt: fc.constantFrom('', '', 'other'),
    stopTokenIds: fc.constantFrom([], [], [2]),
    tokensPerUpdate: fc.constantFrom(0, 1, 3, 32),
    mayBeCut: fc.boolean(),
    // It takes up an earlier sequence's text, less so many tokens, as a next turn does.
    follows: fc.option(fc.record({ record: fc.nat(), less: fc.constantFrom(0, 0, 2, 5) }), { nil: undefined, freq: 2 }),
    scoreAt: fc.option(fc.nat(), { nil: undefined, freq: 2 }),
  });
  const action = fc.oneof(
    { weight: 6, arbitrary: fc.record({ submit }) },
    { weight: 6, arbitrary: fc.record({ turns: fc.nat(25) }) },
    fc.record({ cancel: fc.nat() }),
    fc.record({ abort: fc.nat() }),
    fc.record({ runOut: fc.constant(true) }),
    fc.record({ flush: fc.constant(true) }),
    fc.record({ pause: fc.constantFrom(0, 0, 0, 1, 2, 3, 4), update: fc.boolean() }),
  );
  // The longest sequence has 125 tokens, and the smallest cache holds just that.
  const sizes = fc.record({
    sequences: fc.integer({ min: 1, max: 12 }),
    blockSize: fc.constantFrom(1, 2, 5, 16),
    room: fc.constantFrom(125, 125, 160, 1000),
    headroomTokens: fc.constantFrom(0, 0, 4),
    pureDecode: fc.boolean(),
    states: fc.constantFrom(0, 0, 0, 1, 2, 5, 16, 100),
    snapshotSpacing: fc.constantFrom(1, 3, 8),
    drafts: fc.boolean(),
  });
  const seen = { tokens: 0, preemptions: 0, resumed: 0, failedSteps: 0, drafted: 0 };

  async function play({ room, drafts, ...limits }, actions) {
    const drafter = drafts && limits.states === 0 ? freeDrafts(limits.blockSize) : undefined;
    const client = inProcessEngine({ ...limits, drafter, blocks: Math.ceil(room / limits.blockSize) });
    const { target: engine, runner } = client;
    const records = [];
    let failNext = false;
    runner.run = (copies, tasks) => {
      const outcomes = SimulatedRunner.prototype.run.call(runner, copies, tasks);
      seen.resumed += tasks.filter(({ state }) => state && state.from !== state.to).length;
      if (!failNext || tasks.length < 2) return outcomes;
      failNext = false;
      seen.failedSteps++;
      throw new OutOfMemory('No room.');
    };
    const apply = (pause, update) => {
      if (update) runner.weights++;
      engine.apply(orders({ pause, weightVersion: String(runner.weights) }), update);
      if (!update || pause !== PAUSE_MODE_KEEP) return;
      for (const record of records) if (record.versions.length > 0) record.mixedFrom ??= record.versions.length;
    };
    apply(0, false);
    for (const { submit, turns = 0, cancel, abort, runOut, flush, pause, update } of actions) {
      if (submit) {
        const { text, shared, tail, budget, scoreAt, follows, ...fields } = submit;
        const earlier = records[follows?.record % records.length];
        const history = earlier && [...earlier.asked.promptIds, ...earlier.tokenIds];
        const start = history?.slice(0, Math.max(history.length - follows.less, 1)) ?? tokens(text, shared, 3);
        const promptIds = [...start, ...tail].slice(0, 74);
        const scoreFrom = scoreAt === undefined ? undefined : 1 + (scoreAt % promptIds.length);
        const asked = { ...fields, promptIds, scoreFrom, maxTokens: fields.outputIds.length + budget };
        records.push(...client.submit(asked).map((record) => Object.assign(record, { asked })));
      }
      const chosen = records[(cancel ?? abort) % records.length];
      if (chosen && cancel !== undefined) engine.cancel([Object.assign(chosen, { cancelled: true }).attempt]);
      if (chosen && abort !== undefined) engine.end([chosen.attempt], ABORTED);
      failNext ||= runOut;
      if (flush) engine.flushCache();
      if (pause !== undefined) apply(pause, update);
      for (let count = 0; count < turns; count++) await turn();
      assert(client.load.running <= limits.sequences);
      client.scheduler.audit();
    }
    apply(0, false);
    await Promise.all(records.flatMap(({ cancelled, done }) => (cancelled ? [] : done)));
    await client.until(() => client.load.running + client.load.queued === 0);
    records.forEach(check);
    client.scheduler.audit();
    seen.drafted += client.counters.acceptedTokens;
    seen.preemptions += client.scheduler.cacheStatus().preemptions;
  }

  function check({ asked, tokenIds, logprobs, versions, scores, mixedFrom = Infinity, ...record }) {
    const { promptIds, outputIds, scoreFrom, maxTokens, stopTokenIds } = asked;
    for (const [at, cell] of logprobs.slice(0, mixedFrom).entries()) {
      const text = [...promptIds, ...tokenIds.slice(0, outputIds.length + at)];
      assert.equal(cell, cellAfter(text, Number(versions[at])));
      seen.tokens++;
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
  await fc.assert(fc.asyncProperty(sizes, actions, play), { seed: 1, numRuns: 400 });
  for (const [what, least] of Object.entries({
    tokens: 10_000,
    preemptions: 200,
    resumed: 1000,
    failedSteps: 100,
    drafted: 500,
  })) {
    t.ok(seen[what] > least, `${what}: ${seen[what]}`);
  }
});

t.test('gathered tokens go out first, when enough, on an abort and at the finish', async (t) => {
  const client = inProcessEngine();
  const [whole, aborted] = client.submit({ promptIds: [1], maxTokens: 20, tokensPerUpdate: 8, choices: 2 });
  const seen = new Set();
  while (!whole.finishReason) {
    await turn();
    seen.add(whole.tokenIds.length);
    if (client.runner.runs.length === 12) client.target.end([aborted.attempt], ABORTED);
  }
  seen.delete(0);
  t.same([...seen], [1, 9, 17, 20]);
  t.equal(aborted.tokenIds.length, 12);
});

t.test('a group prefills its prompt once, as choices or as interleaved requests', async (t) => {
  const client = inProcessEngine({ sequences: 24 });
  const [first, second, third] = [1, 2, 3].map((seed) => [seed, ...tokens(seed, 99)]);
  const records = client.submit({ promptIds: first, choices: 8 });
  for (let index = 0; index < 16; index++) records.push(client.submit({ promptIds: index % 2 ? third : second }));
  await finish(records);
  t.equal(computed(client), 3 * 99 + 24 * 16);
  t.equal(records.filter(({ cachedTokens }) => cachedTokens === 99).length, 21);
  const firstBlocks = client.runner.runs.find(({ length }) => length === 24).map(({ blocks }) => blocks[0]);
  t.equal(firstBlocks.filter((block, at) => block !== firstBlocks[at - 1]).length, 3, 'siblings lie side by side');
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
  const client = inProcessEngine({ sequences: 1 });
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
  const before = computed(client) - decoding.tokenIds.length;
  t.ok(before > 0 && before < 500);
  client.target.cancel([long.attempt]);
  await decoding.done;
  t.equal(computed(client) - decoding.tokenIds.length, before);
  t.notOk(long.finishReason);
});

t.test('a prompt of five chunks, sent twice, has all but one token cached', async (t) => {
  const client = inProcessEngine();
  for (const expected of [0, 79]) t.equal((await client.generate({ promptIds: tokens(1, 80) })).cachedTokens, expected);
});

t.test("each turn finds its episode's earlier tokens cached, but for the last one sampled", async (t) => {
  const client = inProcessEngine({ sequences: 5 });
  const playEpisode = async (seed) => {
    let history = [];
    for (let turn = 0; turn < 6; turn++) {
      const promptIds = [...history, 3 + seed, ...tokens(seed + turn, (7 * seed + 5 * turn) % 23)];
      const { cachedTokens, tokenIds } = await client.generate({ promptIds, maxTokens: 1 + ((seed + 3 * turn) % 17) });
      assert.equal(cachedTokens, Math.max(history.length - 1, 0));
      history = [...promptIds, ...tokenIds];
    }
  };
  await t.resolves(Promise.all([...Array(24).keys()].map(playEpisode)));
});

t.test('a full cache evicts what was used longest ago, from its end', async (t) => {
  const client = inProcessEngine({ blocks: 8 });
  const cached = async (seed, length = 24) =>
    (await client.generate({ promptIds: [seed, ...tokens(seed, length)], maxTokens: 0 })).cachedTokens;
  t.same([await cached(1, 23), await cached(2, 23), await cached(1, 23)], [0, 0, 23]);
  await cached(3, 23);
  t.equal(await cached(1, 23), 23);
  t.equal(await cached(2, 23), 16);
});

t.test('when blocks run out, the last by priority and arrival gives way, and loses nothing', async (t) => {
  const asked = [0, 1, 0].map((priority, seed) => ({ promptIds: [3 + seed], maxTokens: 40, priority }));
  const [client, roomy] = [inProcessEngine({ blocks: 10 }), inProcessEngine()];
  const records = asked.map((each) => client.submit(each));
  await client.until(() => client.counters?.cache.preemptions === 1);
  t.match(client.counters.cache, { capacityTokens: 80, usedTokens: 64 });
  await records[0].done;
  t.equal(records[1].tokenIds.length, 24);
  for (const [at, { logprobs, cachedTokens }] of (await finish(records)).entries()) {
    t.same({ logprobs, cachedTokens }, { logprobs: (await roomy.generate(asked[at])).logprobs, cachedTokens: 0 });
  }
  await client.until(() => client.counters.cache.usedTokens === 0);
});

t.test('with headroom, what would be preempted waits instead', async (t) => {
  const client = inProcessEngine({ blocks: 10, headroomTokens: 40 });
  await finish([3, 4, 5, 6].map((id) => client.submit({ promptIds: [id], maxTokens: 39 })));
  t.equal(client.counters.cache.preemptions, 0);
  t.equal(Math.max(...client.runner.runs.map(({ length }) => length)), 2);
});

t.test('a prompt that is preempted while it is scored has every position scored once', async (t) => {
  const client = inProcessEngine({ blocks: 14, scoredTokens: 2 });
  const promptIds = tokens(1, 90);
  const others = [3, 4].map((id) => client.submit({ promptIds: [id], maxTokens: 40 }));
  const [{ scores }] = await finish([client.submit({ promptIds, scoreFrom: 1, maxTokens: 0 }), ...others]);
  t.ok(client.counters.cache.preemptions > 0);
  t.same(
    scores,
    promptIds.slice(1).map((_, at) => SimulatedRunner.score(promptIds.slice(0, at + 2), 0)),
  );
  t.same(
    client.runner.runs.flat().flatMap(({ scoring }) => scoring?.targets ?? []),
    promptIds.slice(1),
  );
});

for (const [name, begin] of Object.entries({
  'a pause that waits': (engine) => engine.apply(orders({ pause: PAUSE_MODE_WAIT }), false),
  'a drain': (engine) => engine.end([1, 2], ABORTED, true),
})) {
  t.test(`${name} lets preempted sequences finish too`, async (t) => {
    const client = inProcessEngine({ blocks: 6 });
    const records = [3, 4].map((id) => client.submit({ promptIds: [id], maxTokens: 40 }));
    await client.until(() => client.counters?.cache.preemptions === 1);
    t.equal(client.load.running, 2);
    begin(client.target);
    t.match(await finish(records), Array(2).fill({ tokenIds: { length: 40 }, error: undefined }));
  });
}

t.test('a device that asks for pure decode steps gets them, in turns with prefill', async (t) => {
  const client = inProcessEngine({ pureDecode: true });
  await finish([
    client.submit({ promptIds: [3], maxTokens: 6 }),
    client.submit({ promptIds: tokens(1, 48), maxTokens: 2 }),
  ]);
  const lengths = client.runner.runs.map((tasks) => tasks.map(({ tokens }) => tokens.length).join('+'));
  t.same(lengths, ['16', '1', '16', '1', '16', '1+1', '1', '1', '1']);
});

t.test('steps that run out of memory get smaller, and only a token that never fits fails', async (t) => {
  const client = inProcessEngine({ sequences: 8 });
  const { run } = SimulatedRunner.prototype;
  let room = 3;
  client.runner.run = function (copies, tasks) {
    const outcomes = run.call(this, copies, tasks);
    const read = tasks.flatMap((task) => task.tokens);
    if (read.length > room || read.includes(255)) throw new OutOfMemory('No room.');
    return outcomes;
  };
  const promptIds = tokens(1, 21);
  const doomed = client.submit({ promptIds: [...promptIds, 255, 1] });
  const records = await Promise.all(client.submit({ promptIds, choices: 6 }).map(({ done }) => done));
  t.match(await doomed.done, { error: { message: /too little memory/ } });
  for (const { tokenIds, logprobs } of records) {
    t.same(
      logprobs,
      Array.from({ length: 16 }, (_, at) => cellAfter([...promptIds, ...tokenIds.slice(0, at)], 0)),
    );
  }
  t.match(client.warnings[0], /ran out of memory/);

  room = Infinity;
  await Promise.all(client.submit({ promptIds, choices: 6, maxTokens: 200 }).map(({ done }) => done));
  t.ok(
    client.runner.runs.some((tasks) => tasks.length === 6 && tasks[0].start > 100),
    'they grow again',
  );
  client.scheduler.audit();
});

t.test('the blocks of a sequence that met NaN are zeroed before anything else runs', async (t) => {
  const client = inProcessEngine({ blocks: 20 });
  const calls = t.capture(client.runner, 'run', (_, tasks) =>
    tasks.map(({ row }) => ({
      tokens: row && [{ tokenId: 1, logprob: 0, fault: row.position === 12 ? 'model' : undefined }],
    })),
  );
  await client.generate({ promptIds: tokens(1, 12) });
  calls();
  await client.generate({ promptIds: [1], maxTokens: 1 });
  t.same(calls()[0].args, [[0, 1].map((to) => ({ from: 20, to })), []]);
});

t.test('the audit finds a block that is held by nobody', async (t) => {
  const client = inProcessEngine();
  const record = client.submit({ promptIds: tokens(1, 20), maxTokens: 50 });
  await client.until(() => record.tokenIds.length > 0);
  client.runner.runs.at(-1)[0].sequence.table.blocks.shift();
  client.target.cancel([record.attempt]);
  t.throws(() => client.scheduler.audit(), /block 0 has 0 holders, not 1/);
});
