import t from 'tap';
import { v1 } from '#proto/contract.js';
import { localEngine, tokens } from '../../../support/engine-client.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const settings = { seed: 42, temperature: 0.9, topP: 0.95, repetitionPenalty: 1.2, frequencyPenalty: 0.2 };
const request = { promptIds: tokens(0, 300), maxTokens: 40, ...settings };
const crowd = Array.from({ length: 31 }, (_, seed) => ({
  promptIds: [...request.promptIds.slice(0, (seed % 3) * 50), ...tokens(seed + 1, 1 + 9 * seed)],
  maxTokens: 5 + ((seed * 7) % 50),
  topK: seed % 4,
  seed,
}));

function assertReplay(t, record, expected, message) {
  t.same(record.tokenIds, expected.tokenIds, message);
  t.same(record.logprobs, expected.logprobs.slice(-record.logprobs.length));
}

for (const architecture of ['llama', 'qwen2', 'qwen3', 'mistral', 'smollm3']) {
  t.test(`a seeded request on ${architecture} gives the same IDs wherever it runs`, async (t) => {
    const folder = tinyCheckpoint({ architecture, tied: architecture === 'qwen2', dtype: 'BF16' });
    const [client, other] = await Promise.all([localEngine(folder), localEngine(folder, { maxNumSeqs: 3 })]);
    t.teardown(() => Promise.all([client.target.close(), other.target.close()]));

    const alone = await client.generate(request);
    t.match(alone, { cachedTokens: 0, tokenIds: { length: 40 }, finishReason: v1.FinishReason.FINISH_REASON_LENGTH });
    const warm = await client.generate(request);
    t.equal(warm.cachedTokens, 299);
    assertReplay(t, warm, alone, 'on a cache hit');

    for (const engine of [client, other]) {
      await engine.target.flushCache();
      const records = await Promise.all(crowd.toSpliced(20, 0, request).map((each) => engine.generate(each)));
      assertReplay(t, records[20], alone, `among 31 others with ${engine.target.slots} at once`);
    }
    const resumed = await other.generate({ ...request, cacheSalt: 'new', outputIds: alone.tokenIds.slice(0, 17) });
    assertReplay(t, resumed, alone, 'continued on another worker');

    const choices = await Promise.all(client.submit({ ...request, choices: 4 }).map(({ done }) => done));
    assertReplay(t, choices[0], alone, 'as the first of four choices');
    t.equal(new Set(choices.map(({ tokenIds }) => String(tokenIds))).size, 4);
  });
}

t.test('prompt scores are the logprobs of generation, the same on a cache hit, up to the last position', async (t) => {
  const client = await localEngine(tinyCheckpoint());
  t.teardown(() => client.target.close());
  const promptIds = tokens(1, 200);
  const generated = await client.generate({ promptIds, maxTokens: 312, logprobs: 3 });
  const scoring = { promptIds: [...promptIds, ...generated.tokenIds], maxTokens: 0, promptLogprobs: 3 };

  const part = await client.generate({ ...scoring, scoreFrom: 200 });
  t.match(part, { tokenIds: { length: 0 }, cachedTokens: 199, finishReason: v1.FinishReason.FINISH_REASON_LENGTH });
  t.same(part.scores, generated.logprobs);
  const best = (tops) => tops.flatMap(({ logprobs }) => logprobs);
  t.same(best(part.scoreTops), best(generated.topLogprobs));
  t.same(
    part.ranks.map((rank) => (rank <= 3 ? rank : 0)),
    part.scoreTops.map((top, at) => top.tokenIds.indexOf(generated.tokenIds[at]) + 1),
  );

  const warm = await client.generate({ ...scoring, scoreFrom: 1 });
  const cold = await client.generate({ ...scoring, scoreFrom: 1, cacheSalt: 'new' });
  t.equal(warm.scores.length, 511);
  t.same(warm.scores, cold.scores);
  t.match(await client.generate({ promptIds: [5], maxTokens: 0, scoreFrom: 1 }), { scores: { length: 0 } });
});

t.test('a client that resends the prompt with part of its output gets the rest of the same sample', async (t) => {
  const client = await localEngine(tinyCheckpoint());
  t.teardown(() => client.target.close());
  const asked = { promptIds: tokens(1, 9), seed: 5, temperature: 3, maxTokens: 40 };
  const whole = await client.generate(asked);
  const rest = await client.generate({
    ...asked,
    promptIds: [...asked.promptIds, ...whole.tokenIds.slice(0, 15)],
    maxTokens: 25,
  });
  t.same(rest.tokenIds, whole.tokenIds.slice(15));
  t.same(rest.logprobs, whole.logprobs.slice(15));
});

t.test('penalties, min_tokens, forced tokens and a grammar give the same IDs under pressure as alone', async (t) => {
  const folder = tinyCheckpoint({ config: { max_position_embeddings: 640 } });
  // Room for one context, at 512 bytes a token.
  const [roomy, tight] = await Promise.all([localEngine(folder), localEngine(folder, { kvMemory: 640 * 512 })]);
  t.teardown(() => Promise.all([roomy.target.close(), tight.target.close()]));
  const grammar = new v1.Grammar({ kind: v1.GrammarKind.GRAMMAR_KIND_REGEX, source: '([a-f]{3}-[0-9]{2} ){400}' });
  const alone = [];
  const requests = [
    { presencePenalty: 0.7, frequencyPenalty: 0.4, repetitionPenalty: 1.3 },
    { minTokens: 380, stopTokenIds: tokens(9, 40) },
    { forcedTokenIds: tokens(8, 350) },
    { grammar },
  ].map((fields, seed) => ({ promptIds: tokens(seed, 20), maxTokens: 400, seed, ...fields }));
  for (const each of requests) alone.push(await roomy.generate(each));

  for (const [at, each] of requests.entries()) {
    const before = tight.target.counters().cache.preemptions;
    // A grammar takes a while to compile, so the rival must not start first.
    const record = tight.submit(each);
    await tight.until(() => record.started);
    const rival = tight.submit({ promptIds: tokens(20 + at, 30), maxTokens: 500, priority: -1 });
    await Promise.all([record.done, rival.done]);
    t.ok(tight.target.counters().cache.preemptions > before && record.tokenIds.length > 380);
    assertReplay(t, record, alone[at], Object.keys(each).at(-1));
  }
});
