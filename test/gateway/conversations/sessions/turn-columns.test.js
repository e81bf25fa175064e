import t from 'tap';
import { columnsOf } from '#gateway/conversations/sessions/turn-columns.js';

const neutral = { temperature: 1, top_p: 1, top_k: 0, min_p: 0, repetition_penalty: 1, logprobs_mode: 'processed' };
const [logprobs, raw] = [
  [-1, -2, -3],
  [-4, -5, -6],
];
const stored = (settings, rawLogprobs) =>
  columnsOf({ tokenIds: [7, 8, 9], logprobs, rawLogprobs }, JSON.stringify({ ...neutral, ...settings }));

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
    t.equal(stored(settings, rawLogprobs).tempered_logprobs, tempered, JSON.stringify(settings));
  }
});

t.test('and its loss mask has the zeros that they prove', async (t) => {
  t.same(stored({ forced_token_ids: [7] }).loss_mask, [0, 1, 1]);
  t.same(stored({ forced_token_ids: [7, 8, 9, 10] }).loss_mask, [0, 0, 0]);
  t.same(stored({ allowed_token_ids: [7, 7] }).loss_mask, [0, 0, 0]);
  t.same(stored({ allowed_token_ids: [7, 8, 9] }).loss_mask, [1, 1, 1]);
});
