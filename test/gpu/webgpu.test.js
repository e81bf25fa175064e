// The GPU path's results, on WebGPU's software adapter. The expected ones are the CPU's, which match transformers'.
import { join } from 'node:path';
import t from 'tap';
import { largestGap, localEngine, tokens } from '../support/engine-client.js';
import { httpClient } from '../support/http-client.js';
import { startServe, until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

const root = temporaryFolder();

for (const [architecture, dtype, config] of [
  ['qwen3', 'BF16', { use_sliding_window: true, sliding_window: 70, max_window_layers: 1, attention_bias: true }],
  ['smollm3', 'F16', { tie_word_embeddings: true }],
]) {
  t.test(`${architecture} is within 0.05 of the CPU, through sharing, preemption, an update and a wake`, async (t) => {
    const [first, next] = [1, 2].map((seed) =>
      tinyCheckpoint({ architecture, dtype, config, seed, folder: join(root, `${architecture}-${seed}`) }),
    );
    // Ten blocks, at 256 bytes a token.
    const flags = ['--model', first, '--device', 'webgpu', '--kv-memory', 640 * 256, '--weights-root', root];
    const server = await startServe(flags);
    const judges = await Promise.all([localEngine(first), localEngine(next)]);
    t.teardown(() => Promise.all([server.stop(), ...judges.map(({ target }) => target.close())]));
    const client = httpClient(server.url);
    const load = async () => (await client.ok('/v1/loads')).loads[0];

    const sample = async (prompt, fields) => {
      const body = { prompt, seed: 1, logprobs: 0, ignore_eos: true, return_token_ids: true, ...fields };
      return { prompt, ...(await client.ok('/v1/completions', body)) };
    };
    const assertClose = async ({ prompt, choices }, judge, name) => {
      const gaps = choices.map(async ({ token_ids, logprobs }) => {
        const { scores } = await judge.generate({
          promptIds: [...prompt, ...token_ids],
          maxTokens: 0,
          scoreFrom: prompt.length,
        });
        return largestGap(logprobs.token_logprobs, scores);
      });
      const gap = Math.max(...(await Promise.all(gaps)));
      t.ok(gap < 0.05, `${name}: ${gap}`);
    };

    await assertClose(await sample(tokens(1, 100), { n: 4, max_tokens: 20 }), judges[0], 'a group');
    const longer = await sample(tokens(1, 140), { max_tokens: 8 });
    t.equal(longer.usage.prompt_tokens_details.cached_tokens, 100);
    await assertClose(longer, judges[0], 'a cached prefix');

    if (architecture === 'qwen3') {
      await assertClose(await sample(tokens(2, 50), { n: 2, max_tokens: 280 }), judges[0], 'preemption');
      t.ok((await load()).num_preemptions > 0);
    }

    await client.ok('/update_weights', { weight_dir: next });
    const running = sample(tokens(1, 100), { n: 2, max_tokens: 40 });
    await until(async () => (await load()).num_running_reqs === 2);
    await client.ok('/sleep', {});
    t.match(await load(), { num_waiting_reqs: 2, num_used_tokens: 0 });
    await client.ok('/wake_up', {});
    await assertClose(await running, judges[1], 'an update and a wake');
  });
}
