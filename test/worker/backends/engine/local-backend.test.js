import { join } from 'node:path';
import t from 'tap';
import { countGpus } from '#worker/devices/devices.js';
import { localEngine, tokens } from '../../../support/engine-client.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const folder = tinyCheckpoint({ config: { max_position_embeddings: 10_000 } });
// Keys and values of 2 layers with 2 heads of 16 float32 values.
const tokenBytes = 2 * 2 * 2 * 16 * 4;

t.test("the context is the model's, or the longest that the cache fits, which the log says", async (t) => {
  for (const [options, sizes, warning] of [
    [
      { maxNumSeqs: 3, device: 'auto' },
      { slots: 3, maxModelLen: 10_000 },
    ],
    [{ kvMemory: 650 * tokenBytes }, { slots: 10, maxModelLen: 640 }, /context is 640 tokens.*10000.*--kv-memory/],
    [{ kvMemory: 100 * tokenBytes, maxModelLen: 100, maxNumSeqs: 9 }, { slots: 2, maxModelLen: 100 }, /only 2 seq/],
  ]) {
    const warnings = [];
    const { target } = await localEngine(folder, {
      ...options,
      logger: { info() {}, warn: (text) => warnings.push(text) },
    });
    t.match(target, { device: 'cpu', ...sizes });
    t.match(warnings.join(), warning ?? /^$/);
    await target.close();
  }
});

t.test('start-up names what stops it', async (t) => {
  await t.rejects(
    localEngine(folder, { kvMemory: 1000, maxModelLen: 8192 }),
    /needs 4 MiB of KV cache.*--max-model-len/,
  );
  await t.rejects(localEngine(folder, { maxModelLen: 10_001 }), /only 10000 positions/);
  await t.rejects(localEngine(folder, { ortLibrary: join(folder, 'absent.so') }), /Cannot load .*absent.so/);
  await t.rejects(localEngine(tinyCheckpoint({ config: { hidden_act: 'relu' } })), /hidden_act/);
  await t.rejects(localEngine(folder, { device: 'cuda' }), /Cannot use cuda: .*libonnxruntime_providers/);
  t.equal(countGpus(), 0);
});

t.test('the backend counts tokens, and can close in mid-generation', async (t) => {
  const client = await localEngine(folder, { maxNumSeqs: 2 });
  const backend = client.target;
  for (const _ of [1, 2]) await client.generate({ promptIds: tokens(1, 30), maxTokens: 5 });
  t.match(backend.counters(), { promptTokens: 60, cachedTokens: 29, outputTokens: 10, cache: { preemptions: 0 } });

  const [first] = client.submit({ promptIds: tokens(2, 100), maxTokens: 8000, choices: 50 });
  await client.until(() => first.tokenIds.length > 0);
  await backend.close();
  await t.rejects(backend.flushCache(), /closed/);
});
