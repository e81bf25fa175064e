// What a hybrid's snapshots save. That they never change a result is among the properties in scheduler.test.js.
import assert from 'node:assert/strict';
import t from 'tap';
import { OutOfMemory } from '#worker/ground/out-of-memory.js';
import { tokens } from '../../../support/engine-client.js';
import { cellAfter, inProcessEngine, SimulatedRunner } from '../../../support/simulated-engine.js';

const hybrid = (sizes) => inProcessEngine({ states: 64, snapshotSpacing: 8, ...sizes });
const computed = ({ runner }) => runner.runs.flat().reduce((sum, { tokens }) => sum + tokens.length, 0);
const finish = (records) => Promise.all(records.map(({ done }) => done));
/** Texts of different seeds differ from their first token on. */
const text = (seed, length) => [3 + seed, ...tokens(seed, length - 1)];

t.test('a group computes its prompt once: as choices, as interleaved requests, or one after the other', async (t) => {
  for (const sequences of [24, 1]) {
    const client = hybrid({ sequences });
    const records = client.submit({ promptIds: text(1, 100), choices: 8 });
    for (let index = 0; index < 16; index++) records.push(client.submit({ promptIds: text(2 + (index % 2), 100) }));
    await finish(records);
    t.equal(computed(client), 3 * 99 + 24 * 16);
    t.equal(records.filter(({ cachedTokens }) => cachedTokens === 99).length, 21);
  }
});

t.test("an episode's next turn computes only what is new, though old snapshots have to go", async (t) => {
  // Each episode needs its last turn's two snapshots, and each running sequence three states.
  const client = hybrid({ sequences: 5, states: 2 * 24 + 3 * 5 });
  const playEpisode = async (seed) => {
    let history = [];
    for (let turn = 0; turn < 8; turn++) {
      const promptIds = [...history, 3 + seed, ...tokens(seed + turn, (7 * seed + 5 * turn) % 23)];
      const { cachedTokens, tokenIds } = await client.generate({ promptIds, maxTokens: 1 + ((seed + 3 * turn) % 17) });
      assert.equal(cachedTokens, Math.max(history.length - 1, 0));
      history = [...promptIds, ...tokenIds];
    }
  };
  await t.resolves(Promise.all([...Array(24).keys()].map(playEpisode)));
});

t.test('an episode that waits keeps its snapshot while another takes many turns', async (t) => {
  const client = hybrid({ states: 8 });
  const takeTurn = async (history, seed) => {
    const promptIds = [...history, ...text(seed, 10)];
    const { tokenIds, cachedTokens } = await client.generate({ promptIds });
    return Object.assign([...promptIds, ...tokenIds], { cachedTokens });
  };
  const waiting = await takeTurn([], 1);
  for (let turn = 0, busy = []; turn < 20; turn++) busy = await takeTurn(busy, 2);
  t.equal((await takeTurn(waiting, 3)).cachedTokens, waiting.length - 1);
});

t.test('after an output that was cut at a stop string, less than the spacing is computed again', async (t) => {
  for (let kept = 40; kept < 48; kept++) {
    for (const late of [1, 7]) {
      const client = hybrid();
      const promptIds = text(1, 30);
      const record = client.submit({ promptIds, maxTokens: 100, mayBeCut: true });
      await client.until(() => record.tokenIds.length >= kept + late);
      client.target.cancel([record.attempt]);
      const history = [...promptIds, ...record.tokenIds.slice(0, kept)];
      const { cachedTokens } = await client.generate({ promptIds: [...history, ...text(2, 5)] });
      assert(history.length - cachedTokens < 8, `${cachedTokens} of ${history.length} tokens were cached`);
    }
  }
  t.pass();
});

t.test('prompts that share a system prompt compute it once if they come together, and else twice', async (t) => {
  const prompts = [2, 3, 4, 5, 6].map((seed) => [...text(1, 200), ...text(seed, 40)]);
  const together = hybrid();
  await finish(prompts.flatMap((promptIds) => together.submit({ promptIds, choices: 2, maxTokens: 1 })));
  t.equal(computed(together), 200 + 5 * (39 + 2));

  const apart = hybrid();
  const cached = [];
  for (const promptIds of prompts) cached.push((await apart.generate({ promptIds })).cachedTokens);
  t.same(cached, [0, 0, 200, 200, 200]);
});

t.test('completions of one prompt are scored from its snapshot', async (t) => {
  const client = hybrid();
  await client.generate({ promptIds: text(1, 50) });
  const promptIds = [...text(1, 50), ...text(2, 9)];
  const { cachedTokens, scores } = await client.generate({ promptIds, scoreFrom: 50, maxTokens: 0 });
  t.equal(cachedTokens, 49);
  t.same(
    scores,
    text(2, 9).map((_, at) => SimulatedRunner.score(promptIds.slice(0, 51 + at), 0)),
  );
});

t.test('a long prompt is finished though every large step runs out of memory', async (t) => {
  const client = hybrid({ blocks: 200 });
  const { run } = SimulatedRunner.prototype;
  client.runner.run = function (copies, tasks) {
    const outcomes = run.call(this, copies, tasks);
    if (tasks.flatMap((task) => task.tokens).length > 4) throw new OutOfMemory('No room.');
    return outcomes;
  };
  const promptIds = text(1, 1000);
  const { logprobs } = await client.generate({ promptIds, maxTokens: 1 });
  t.same(logprobs, [cellAfter(promptIds, 0)]);
  t.ok(computed(client) < 1200, `${computed(client)} tokens`);
});

t.test('the audit finds a state that is held by nobody', async (t) => {
  const client = hybrid();
  const record = client.submit({ promptIds: text(1, 20), maxTokens: 50 });
  await client.until(() => record.tokenIds.length > 0);
  client.runner.runs.at(-1)[0].sequence.table.recurrence = undefined;
  client.target.cancel([record.attempt]);
  t.throws(() => client.scheduler.audit(), /state 1 has 0 holders, not 1/);
});

t.test("the cache's usage is that of its states or of its blocks, whichever are fuller", async (t) => {
  // Two sequences hold a state and a block of 8 tokens each.
  for (const [states, usedTokens] of [
    [4, 400],
    [200, 16],
  ]) {
    const client = hybrid({ blocks: 100, states });
    const records = [1, 2].map((seed) => client.submit({ promptIds: text(seed, 1), maxTokens: 6 }));
    await client.until(() => records.every(({ tokenIds }) => tokenIds.length > 0));
    t.match(client.counters.cache, { capacityTokens: 800, usedTokens });
    await finish(records);
    await client.until(() => client.counters.cache.usedTokens === 0);
  }
});
