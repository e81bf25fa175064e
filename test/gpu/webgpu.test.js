// The GPU path's results, on WebGPU's software adapter. The expected ones are the CPU's, which match transformers'.
import { copyFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { largestGap, localEngine, orders, tokens } from '../support/engine-client.js';
import { httpClient } from '../support/http-client.js';
import { startServe, until } from '../support/processes.js';
import { tinyAdapter } from '../support/tiny-adapter.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

const root = temporaryFolder();

for (const [architecture, dtype, config] of [
  ['qwen3', 'BF16', { use_sliding_window: true, sliding_window: 70, max_window_layers: 1, attention_bias: true }],
  ['smollm3', 'F16', { tie_word_embeddings: true }],
]) {
  t.test(`${architecture} is within 0.05 of the CPU, through sharing, preemption, an update and a wake`, async (t) => {
    // The update has a head of its own, also where its config.json says that it is tied.
    const [first, next] = [config, { ...config, tie_word_embeddings: false }].map((config, at) =>
      tinyCheckpoint({ architecture, dtype, config, seed: at + 1, folder: join(root, `${architecture}-${at}`) }),
    );
    copyFileSync(join(first, 'config.json'), join(next, 'config.json'));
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
    // One that had the whole of that prompt would count as a next turn, and the engine would keep room for more.
    const similar = [...tokens(1, 99), ...tokens(4, 41)];
    const longer = await sample(similar, { max_tokens: 8 });
    t.equal(longer.usage.prompt_tokens_details.cached_tokens, 99);
    await assertClose(longer, judges[0], 'a cached prefix');

    if (architecture === 'qwen3') {
      await assertClose(await sample(tokens(2, 50), { n: 2, max_tokens: 280 }), judges[0], 'preemption');
      t.ok((await load()).num_preemptions > 0);
    }

    const token_ids = tokens(3, 70);
    const probes = judges.map(async (judge) => {
      const { scores } = await judge.generate({ promptIds: token_ids, maxTokens: 0, scoreFrom: 1 });
      return { token_ids, logprobs: scores };
    });
    const [stale, probe] = await Promise.all(probes);
    t.equal((await client.call('/update_weights', { weight_dir: next, probe: stale })).status, 422);
    await assertClose(await sample(similar, { max_tokens: 4 }), judges[0], 'after a refused probe');

    await client.ok('/snapshots', { name: 'first' });
    await client.ok('/update_weights', { weight_dir: next, probe });
    const frozen = sample(tokens(1, 100), { max_tokens: 8, model: 'first' });
    await assertClose(await sample(tokens(1, 100), { max_tokens: 8 }), judges[1], 'beside a snapshot');
    await assertClose(await frozen, judges[0], 'a snapshot');
    const running = sample(tokens(1, 100), { n: 2, max_tokens: 40 });
    await until(async () => (await load()).num_running_reqs === 2);
    await client.ok('/sleep', {});
    t.match(await load(), { num_waiting_reqs: 2, num_used_tokens: 0 });
    await client.ok('/wake_up', {});
    await assertClose(await running, judges[1], 'an update and a wake');
    await assertClose(await sample(tokens(1, 20), { max_tokens: 2, model: 'first' }), judges[0], 'a woken snapshot');
  });
}

t.test('tokens that follow drafts have logprobs within 0.05 of the CPU', async (t) => {
  const model = tinyCheckpoint({ architecture: 'mistral' });
  const engines = await Promise.all([localEngine(model, { device: 'webgpu', kvMemory: 2 ** 20 }), localEngine(model)]);
  t.teardown(() => Promise.all(engines.map(({ target }) => target.close())));
  // Refrains of three lengths, which a look-up guesses until they break off.
  const requests = [3, 5, 8].map((length) => ({
    promptIds: tokens(length, 30),
    forcedTokenIds: Array.from({ length: 60 }, (_, at) => (at % 23 === 22 ? 200 : 10 + (at % length))),
    maxTokens: 60,
  }));
  const [actual, expected] = await Promise.all(
    engines.map((engine) => Promise.all(requests.map((request) => engine.generate(request)))),
  );
  const gap = largestGap(...[actual, expected].map((records) => records.flatMap(({ logprobs }) => logprobs)));
  t.ok(gap < 0.05, `${gap}`);
  const { acceptedTokens, proposedTokens } = engines[0].target.counters();
  t.ok(acceptedTokens > 0, `${acceptedTokens} of ${proposedTokens}`);
});

t.test('with a window in every layer, each position of a ragged prefill is within 0.05 of the CPU', async (t) => {
  const model = tinyCheckpoint({ architecture: 'mistral' });
  const engines = await Promise.all([localEngine(model, { device: 'webgpu', kvMemory: 2 ** 20 }), localEngine(model)]);
  t.teardown(() => Promise.all(engines.map(({ target }) => target.close())));
  const scored = [12, 32, 33, 34, 64, 300].map(async (length) => {
    const request = { promptIds: tokens(length, length), maxTokens: 0, scoreFrom: 1 };
    const [actual, expected] = await Promise.all(engines.map((engine) => engine.generate(request)));
    const gap = largestGap(actual.scores, expected.scores);
    t.ok(gap < 0.05, `${length} tokens: ${gap}`);
  });
  await Promise.all(scored);
});

t.test(
  'adapters in one batch are within 0.05 of their merged checkpoints, through a replacement and a wake',
  async (t) => {
    const checkpoint = { architecture: 'qwen2' };
    const model = tinyCheckpoint(checkpoint);
    const adapters = [8, 3, 5].map((rank) =>
      tinyAdapter(model, { seed: rank, rank, modules: rank === 3 ? /(k|up)_proj$/ : undefined }),
    );
    const subject = await localEngine(model, {
      device: 'webgpu',
      kvMemory: 2 ** 20,
      adapterLimits: { count: 2, rank: 8 },
    });
    const judges = await Promise.all(
      [model, ...adapters.map(({ merged }) => merged(checkpoint))].map((each) => localEngine(each)),
    );
    t.teardown(() => Promise.all([subject, ...judges].map(({ target }) => target.close())));
    for (const [other, states] of [
      [1, [false]],
      [2, [true, false]],
    ]) {
      const list = [0, other].map((index, at) => ({ name: 'ab'[at], digest: `${index}`, version: '1' }));
      for (const { digest } of list) await subject.target.stageAdapter(digest, adapters[digest].folder);
      const promptIds = tokens(1, 30);
      const { scores: probe } = await judges[1].generate({ promptIds, maxTokens: 0, scoreFrom: 1 });
      for (const asleep of states) {
        await subject.target.apply(orders({ adapters: list, asleep }));
        const gap = largestGap(await subject.target.score({ kind: 'adapter', digest: '0' }, promptIds), probe);
        t.ok(gap < 0.05, `a probe in the other's slot: ${gap}`);
      }
      const records = await Promise.all(
        ['', 'a', 'b'].map((adapter) => subject.generate({ promptIds, adapter, maxTokens: 8 })),
      );
      for (const [at, { tokenIds, logprobs }] of records.entries()) {
        const { scores } = await judges[[0, 1, other + 1][at]].generate({
          promptIds: [...promptIds, ...tokenIds],
          maxTokens: 0,
          scoreFrom: 30,
        });
        t.ok(largestGap(logprobs, scores) < 0.05, `${largestGap(logprobs, scores)}`);
      }
    }
  },
);

// Each engine also starts with the self-check, where the routers are decided.
for (const [architecture, config] of [
  ['qwen3_5_moe', { head_dim: 64 }],
  ['qwen3_moe', { norm_topk_prob: false }],
]) {
  t.test(
    `${architecture} runs the experts that it reports, also where all tie, and goes on from a cached turn`,
    async (t) => {
      const edit = (tensor) =>
        /mlp\.gate\.weight/.test(tensor.name) ? { ...tensor, values: tensor.values.fill(0) } : tensor;
      const model = tinyCheckpoint({ architecture, config, edit });
      const [subject, judge] = await Promise.all([
        localEngine(model, { device: 'webgpu', kvMemory: 2 ** 22 }),
        localEngine(model),
      ]);
      t.teardown(() => Promise.all([subject, judge].map(({ target }) => target.close())));
      const turn = async (promptIds, choices) => {
        const request = { promptIds, choices, maxTokens: 6, columns: ['routed_experts'] };
        const records = await Promise.all(subject.submit(request).map(({ done }) => done));
        for (const { tokenIds, logprobs, routedExperts } of records) {
          const whole = { promptIds: [...promptIds, ...tokenIds], maxTokens: 0, scoreFrom: promptIds.length };
          const gap = largestGap(logprobs, (await judge.generate(whole)).scores);
          t.ok(gap < 0.05, `${gap}`);
          t.same(
            routedExperts,
            Array(2 * (promptIds.length + 5))
              .fill([0, 1, 2])
              .flat(),
          );
        }
        return records[0];
      };
      const prompt = tokens(1, 70);
      const { tokenIds } = await turn(prompt, 3);
      t.equal((await turn([...prompt, ...tokenIds, ...tokens(2, 9)], 1)).cachedTokens, 75);
    },
  );
}
