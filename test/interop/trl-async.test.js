// TRL's asynchronous trainer, with no plug-in, reads the server's information and load, and samples.
import t from 'tap';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { pythonModule, TRL_FOLDER } from './python.js';
import { sameLogprobs, serve } from './server.js';

const model = tinyCheckpoint();
const folder = temporaryFolder();
const lora = ['--enable-lora', '--max-loras', 6, '--max-lora-rank', 8, '--weights-root', folder];
const trl = pythonModule(t, 'trl_async_client');
const [{ url, client }] = await Promise.all([
  serve(t, model, '--workers', 2, '--max-model-len', 128, '--kv-memory', '1MiB', ...lora),
  trl('use_packages', { folder: TRL_FOLDER }),
]);
const prompt_ids = [5, 6, 7];
const settings = { temperature: 0.7, max_completion_length: 8 };

t.test('it sizes its concurrency from the whole pool, and gets the logprobs that it would compute', async (t) => {
  const { concurrency, ids, logprobs } = await trl('roll_out', { url, model, prompt_ids, settings });
  // A token takes 512 bytes of this model's cache.
  t.equal(concurrency, (2 * 2 ** 20) / 512 / 128);
  sameLogprobs(t, logprobs, await trl('score', { model, prompt_ids, ids, temperature: 0.7 }), 'logprobs');
});

t.test('it checks the limits on adapters, and samples from the one that it loads', async (t) => {
  const adapter = { url, model, folder, name: 'policy-v1', rank: 4, max_staleness: 4 };
  await t.rejects(trl('publish_adapter', { ...adapter, rank: 16 }), /started with `--max-lora-rank 8`/);
  await t.rejects(trl('publish_adapter', { ...adapter, max_staleness: 5 }), /started with `--max-loras 6`/);
  t.equal(await trl('publish_adapter', adapter), true, 'two workers are no reason to fall back to NCCL');

  const { ids, logprobs } = await trl('roll_out', {
    url,
    model,
    prompt_ids,
    settings,
    lora_name: 'policy',
    version: 1,
  });
  sameLogprobs(
    t,
    logprobs,
    await trl('score', { model, prompt_ids, ids, temperature: 0.7, rank: 4 }),
    "PEFT's logprobs",
  );
  await trl('unload_adapter', { url, name: adapter.name });
  t.strictSame(
    (await client.models.list()).data.map(({ id }) => id),
    [model],
  );
});

// Given a /version below 0.28, it would go on without the sampling mask, and train on biased ratios.
t.test('with a filter, which needs a sampling mask, it stops at the start', async (t) => {
  const filtered = { ...settings, top_k: 20 };
  await t.rejects(trl('roll_out', { url, model, prompt_ids, settings: filtered }), /404.*\/version/);
});
