// Episodes on a simulated engine. The least that one can compute is each of its tokens but the last, once.
import t from 'tap';
import { tokens } from '../../../support/engine-client.js';
import { inProcessEngine } from '../../../support/simulated-engine.js';

const [CALL, ANSWER, STOP] = [300, 301, 302];

/** An engine whose model writes the tokens that a request forces. */
function engine(limits) {
  const run = (_, tasks) =>
    tasks.map(({ tokens, row }) => {
      client.computed += tokens.length;
      client.widest = Math.max(client.widest, tasks.length);
      return { tokens: row && [{ tokenId: row.sampling.forcedTokenIds[row.outputLength] ?? 1, logprob: 0 }] };
    });
  const client = inProcessEngine({ runner: { run }, sequences: 64, prefillTokens: 64, headroomTokens: 32, ...limits });
  return Object.assign(client, { computed: 0, widest: 0 });
}

const ending = (token) => ({ forcedTokenIds: [1, 1, 1, 1, 1, 1, token, STOP], stopTokenIds: [STOP] });

/** Each turn adds 16 tokens, and the model 8. */
async function play(client, seed, turns) {
  const promptIds = [1000 + seed];
  for (let turn = 1; turn <= turns; turn++) {
    promptIds.push(...tokens(seed + turn, 16));
    const { tokenIds } = await client.generate({ promptIds: [...promptIds], ...ending(turn < turns ? CALL : ANSWER) });
    promptIds.push(...tokenIds);
  }
}

t.test('in a cache of a third of their need, episodes compute little twice', async (t) => {
  const need = 24 * 6 * 24;
  const client = engine({ blocks: need / 3 / 8 });
  for (const [wave, most] of [2, 1.3].entries()) {
    client.computed = 0;
    await Promise.all(Array.from({ length: 24 }, (_, episode) => play(client, 24 * wave + episode, 6)));
    t.ok(client.computed < most * need, `${client.computed / need} times their tokens`);
  }
  client.scheduler.audit();
});

t.test('a next turn goes before new episodes, but not before a better priority or under another salt', async (t) => {
  const client = engine({ sequences: 1 });
  const next = { promptIds: [5, 6, ...(await client.generate({ promptIds: [5, 6] })).tokenIds, 7] };
  const asked = {
    new: { promptIds: [8] },
    salted: { ...next, cacheSalt: 's' },
    next,
    urgent: { promptIds: [9], priority: -1 },
  };
  const order = [];
  await Promise.all(Object.entries(asked).map(([name, each]) => client.generate(each).then(() => order.push(name))));
  t.same(order, ['urgent', 'next', 'new', 'salted']);
});

t.test('the prefix of an episode that has called a tool outlasts later ones that have answered', async (t) => {
  const client = engine({ blocks: 16 });
  for (const seed of [1, 2, 3]) await play(client, seed, 2);
  const promptIds = tokens(9, 24);
  const { tokenIds } = await client.generate({ promptIds, ...ending(CALL) });
  // These take 18 blocks.
  for (const seed of [4, 5, 6, 7, 8, 9]) await play(client, seed, 1);
  t.equal((await client.generate({ promptIds: [...promptIds, ...tokenIds, 1] })).cachedTokens, 31);
});

t.test('requests that never go on keep no room from others', async (t) => {
  const client = engine({ blocks: 24 });
  for (const wave of [0, 1]) {
    client.widest = 0;
    await Promise.all(
      Array.from({ length: 20 }, (_, at) => client.generate({ promptIds: [20 * wave + at], maxTokens: 23 })),
    );
    t.equal(client.widest, 8, 'each needs three blocks');
  }
});
