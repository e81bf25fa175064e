import t from 'tap';
import { packedIds, unpacked } from '../../../support/packed-arrays.js';
import { ABORT, LENGTH, logprobAt, saying, scriptedGateway } from '../../../support/scripted-gateway.js';

const { ok, call, play, worker } = await scriptedGateway(t, {
  checkpoint: { config: { max_position_embeddings: 2 ** 18 }, generationConfig: { temperature: 0.5 } },
});
const sequence = [10, 11, 12, 13];

t.test('a result has only what was asked for, from its own start', async (t) => {
  const { scores, usage } = await ok('/score', { sequences: [sequence, sequence, [5]], start: [1, 3, 1] });
  const bare = (start, logprobs) => ({ weight_version: 'default', start, logprobs });
  t.strictSame(scores.map(unpacked), [bare(1, [1, 2, 3].map(logprobAt)), bare(3, [logprobAt(3)]), bare(1, [])]);
  t.has(usage, { prompt_tokens: 9, completion_tokens: 0 });
});

t.test('short rows are padded, in the request and in the reply', async (t) => {
  play(({ submission: { sampling }, send }) => {
    const given = (row) => sampling.candidateIds.slice(2 * row, 2 * row + 2).map((id) => -id);
    const topLogprobs = [
      { tokenIds: [7, 8], logprobs: [-1, -2], givenLogprobs: given(0) },
      { tokenIds: [9], logprobs: [-3], givenLogprobs: given(1) },
    ];
    send({ promptScores: { start: 2, logprobs: [-1, -1], ranks: [1, 1], topLogprobs }, finishReason: LENGTH });
  });
  for (const rows of [[[4], [5, 6]], packedIds([4, -1], [5, 6])]) {
    const { scores } = await ok('/score', { sequences: [sequence], start: 2, top_k: 2, candidates: [rows] });
    const { top_ids, top_logprobs, candidate_logprobs } = unpacked(scores[0]);
    t.strictSame([top_ids, top_logprobs, candidate_logprobs].map(String), [
      '7,8,9,-1',
      '-1,-2,-3,-Infinity',
      '-4,-Infinity,-5,-6',
    ]);
  }
});

t.test('the label is that of the weights that scored, whatever served before and after', async (t) => {
  play(({ send }) => {
    const run = (start, logprobs) => ({ start, logprobs, ranks: logprobs.map(() => 1) });
    send({ promptScores: run(1, [-1, -1]), weightVersion: 'before' });
    send({ promptScores: run(1, [-2]), weightVersion: 'scored' });
    send({ promptScores: run(2, [-3, -4]), weightVersion: 'scored' });
    send({ finishReason: LENGTH, weightVersion: 'after' });
  });
  const { scores } = await ok('/score', { sequences: [sequence] });
  t.strictSame(unpacked(scores[0]), { weight_version: 'scored', start: 1, logprobs: [-2, -3, -4] });

  play(({ send }) => send({ promptScores: { start: 1, logprobs: [-1], ranks: [1] }, finishReason: ABORT }));
  t.has(await call('/score', { sequences: [sequence] }), { status: 409, body: { error: { code: 'aborted' } } });
});

t.test('what cannot be scored is refused before any worker hears of it', async (t) => {
  play(saying([]));
  const before = worker.submissions.length;
  const rows = [[1], [2], [3]];
  for (const [fields, param, message] of [
    [{ sequences: [] }, 'sequences'],
    [{ sequences: [[]] }, 'sequences[0]', /no tokens/],
    [{ sequences: [[1, 1e6]] }, 'sequences', /not a token ID/],
    [{ sequences: ['text'] }, 'sequences[0]'],
    [{ start: 0 }, 'start', /first token/],
    [{ start: 5 }, 'start', /past the 4 tokens/],
    [{ start: [1, 1] }, 'start', /2 items for 1 sequences/],
    [{ top_k: 129 }, 'top_k', /--max-logprobs/],
    [{ top_k: 128, sequences: [Array(2 ** 17 + 2).fill(5)] }, 'sequences', /16777216/],
    [{ temperature: 0.7 }, 'temperature'],
    [{ stream: true }, 'stream'],
    [{ candidates: [rows, rows] }, 'candidates', /2 items/],
    [{ candidates: [rows.slice(1)] }, 'candidates[0]', /2 rows for 3 scored tokens/],
    [{ candidates: [rows.with(0, Array(129).fill(1))] }, 'candidates[0]', /--max-logprobs/],
    ...[1e6, -2, 1.5].map((id) => [{ candidates: [rows.with(1, [id])] }, 'candidates[0]', /not a token ID/]),
    [{ candidates: [{ ...packedIds(...rows), shape: [3, 2] }] }, 'candidates[0]', /12 bytes/],
    [{ candidates: [{ ...packedIds(...rows), dtype: 'int64' }] }, 'candidates[0].dtype'],
    [{ candidates: [{ ...packedIds(...rows), data: '?'.repeat(16) }] }, 'candidates[0].data'],
  ]) {
    const { status, body } = await call('/score', { sequences: [sequence], ...fields });
    t.strictSame([status, body.error.param], [400, param], body.error.message);
    if (message) t.match(body.error.message, message);
  }
  t.equal((await call('/score', { sequences: [sequence], model: 'other' })).status, 404);
  t.equal(worker.submissions.length, before);
});
