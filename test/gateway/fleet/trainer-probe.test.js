// The trainer's probe through outside engines, whose mocks compute from the tensors that they have really loaded.
import { join } from 'node:path';
import t from 'tap';
import { base, checkpoint, engineFleet, root } from '../../support/engine-fleet.js';
import { logprobUnder, weightsOf } from '../../support/mock-engine-weights.js';
import { tinyAdapter } from '../../support/tiny-adapter.js';

const token_ids = [20, 21, 22, 23, 24, 25, 26, 27, 28];
const refused = { status: 422, body: { success: false, error: { code: 'probe_mismatch', param: 'probe' } } };
const lora_path = tinyAdapter(base, { folder: join(root, 'adapter') }).folder;

/** What a trainer with these weights computes, and `shift` more. */
function probeOf(folder, shift = 0, fields = {}) {
  const weights = weightsOf(folder, base);
  return { token_ids, logprobs: token_ids.slice(1).map((id) => logprobUnder(weights, id) + shift), ...fields };
}

for (const format of ['vllm', 'sglang']) {
  t.test(format, async (t) => {
    const fleet = await engineFleet(t, [format, format]);
    const update = (weight_dir, probe) => fleet.call('/update_weights', { weight_dir, probe });
    const loadAdapter = (probe) => fleet.call('/load_lora_adapter', { lora_name: 'a', lora_path, probe });
    const expectWeights = (t, folder) =>
      t.same(
        fleet.engines.map(({ weights }) => weights),
        Array(2).fill(weightsOf(folder, base)),
      );
    const [first, second] = [checkpoint(), checkpoint()];

    await t.test('an update passes only if every engine has all of it', async (t) => {
      t.has(await update(first, probeOf(first)), { status: 200, body: { probe: { mean_gap: 0 } } });
      for (const engine of fleet.engines) {
        engine.skipped = 'model.norm.weight';
        t.match(await update(second, probeOf(second)), refused);
        engine.skipped = undefined;
        expectWeights(t, first);
      }
      t.match(await update(first, probeOf(second)), refused, 'the last step, saved again');
      t.has(await fleet.ok('/get_weight_version'), { weight_version: '1' });
    });

    await t.test('the tolerance is given, or follows from the coarser precision', async (t) => {
      t.match(await update(first, probeOf(first, 0.5, { tolerance: 0.25 })), {
        ...refused,
        text: /a mean of 0.500, and the tolerance is 0.25/,
      });
      t.has((await update(first, probeOf(first, 0.5, { tolerance: 0.5 }))).body.probe, { mean_gap: 0.5 });
      t.has((await update(first, probeOf(first, 0.125, { dtype: 'bfloat16' }))).body.probe, { tolerance: 0.15 });
    });

    await t.test('an adapter that the engine does not apply is refused', async (t) => {
      t.match(await loadAdapter(probeOf(first, 1)), refused);
      t.equal((await fleet.ok('/v1/models')).data.length, 1);
    });

    await t.test('asleep, weights are checked at the wake, and an adapter cannot be', async (t) => {
      await fleet.ok('/sleep', {});
      t.match(await loadAdapter(probeOf(first)), { status: 409, body: { error: { code: 'probe_not_scored' } } });
      t.has(await update(second, probeOf(first)), { status: 200, body: { probe: { mean_gap: null } } });
      t.match(await fleet.call('/wake_up', {}), { status: 503, text: /logprobs differ/ });
      const third = checkpoint();
      t.equal((await update(third, probeOf(third))).status, 200);
      await fleet.ok('/wake_up', {});
      expectWeights(t, third);
    });
  });
}
