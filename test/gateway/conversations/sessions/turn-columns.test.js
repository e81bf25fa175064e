import t from 'tap';
import { parseExchange } from '#gateway/conversations/sessions/session-record.js';
import { loadColumns } from '#gateway/conversations/sessions/turn-columns.js';

const neutral = { temperature: 1, top_p: 1, top_k: 0, min_p: 0, repetition_penalty: 1, logprobs_mode: 'processed' };
const [logprobs, raw] = [
  [-1, -2, -3],
  [-4, -5, -6],
];

/** The columns of a turn that release 0.1.0 stored, as lists. */
function stored(settings, rawLogprobs) {
  const turns = [{ tokenIds: [7, 8, 9], logprobs, rawLogprobs, alternatives: [] }];
  const exchange = parseExchange(
    JSON.stringify({ format: 1, sampling: JSON.stringify({ ...neutral, ...settings }), turns }),
  );
  return Object.fromEntries([...loadColumns(exchange.turns[0].columns)].map(([name, column]) => [name, column.list()]));
}

t.test('a turn stored without tempered logprobs has them only where its settings prove them', async (t) => {
  for (const [settings, rawLogprobs, tempered] of [
    [{}, undefined, logprobs],
    [{ temperature: 0.7 }, raw, logprobs],
    [{ temperature: 0, top_k: 3 }, undefined, logprobs],
    [{ top_p: 0.9 }, raw, raw],
    [{ structured_outputs: { regex: 'a+' } }, raw, raw],
    [{ top_p: 0.9 }, undefined, undefined],
    [{ temperature: 0.7, top_k: 3 }, raw, undefined],
    [{ temperature: 0.7, min_tokens: 2 }, raw, undefined],
    [{ temperature: 0.7, logprobs_mode: 'raw' }, 'same', undefined],
  ]) {
    t.strictSame(stored(settings, rawLogprobs).tempered_logprobs, tempered, JSON.stringify(settings));
  }
});

t.test('and its loss mask has the zeros that they prove', async (t) => {
  t.same(stored({ forced_token_ids: [7] }).loss_mask, [0, 1, 1]);
  t.same(stored({ forced_token_ids: [7, 8, 9, 10] }).loss_mask, [0, 0, 0]);
  t.same(stored({ allowed_token_ids: [7, 7] }).loss_mask, [0, 0, 0]);
  t.same(stored({ allowed_token_ids: [7, 8, 9] }).loss_mask, [1, 1, 1]);
});
