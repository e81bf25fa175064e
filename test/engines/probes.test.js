// A real vLLM in bfloat16, whose rounding a probe must tell from a tensor that has not arrived.
import t from 'tap';
import { unpacked } from '../support/packed-arrays.js';
import { largestGap, serveAndTrain } from './setup.js';

const { http, trainer } = await serveAndTrain(t, ['--dtype', 'bfloat16']);

t.test('the best tokens have the logprobs that they have as the next token', async (t) => {
  const [ids, start] = [[1, 9690, 198, 2683, 359, 253, 5356], 6];
  const score = async (fields) => (await http.ok('/score', { start, ...fields })).scores.map(unpacked);
  const [{ top_ids, top_logprobs }] = await score({ sequences: [ids], top_k: 3 });
  const found = [];
  // One at a time, since a batch rounds otherwise.
  for (const id of top_ids[0]) found.push(...(await score({ sequences: [ids.with(start, id)] }))[0].logprobs);
  const gap = largestGap(found, top_logprobs[0]);
  t.ok(gap < 1e-3, `largest gap ${gap}`);

  // This version scores candidates only in its V2 model runner, which its CPU build lacks.
  const { status, body } = await http.call('/score', { sequences: [ids], start, candidates: [top_ids] });
  t.has([status, body.error], [400, { param: 'candidates' }]);
});

t.test('right updates pass', async (t) => {
  for (const [number, dtype] of ['float32', 'bfloat16', 'bfloat16'].entries()) {
    const { mean_gap, tolerance } = await trainer('push', { number, dtype });
    t.ok(mean_gap < 0.75 * tolerance, `from a trainer in ${dtype}, with room: a gap of ${mean_gap} in ${tolerance}`);
  }
});

t.test('a damaged update is refused, and the engine goes back to its weights', async (t) => {
  // It is square, so its shape does not give it away.
  const name = 'model.layers.15.self_attn.o_proj.weight';
  for (const [damage, status, message] of [
    ['missing', 400, `lacks the tensor ${name}`],
    ['transposed', 422, "differ from the trainer's"],
  ]) {
    const refusal = await trainer('push_damaged', { number: 3, dtype: 'bfloat16', name, damage });
    t.match(refusal, { status, message }, `${damage}: ${refusal.message}`);
    t.has((await http.ok('/workers')).workers, [{ condition: 'serving', weight_version: 'v2' }]);
    const gap = await trainer('served_gap', { number: 2, dtype: 'bfloat16' });
    t.ok(gap < 0.15, `the engine's logprobs are still those of v2 (mean gap ${gap})`);
  }
});
