// Mixtures of experts against transformers and PEFT in float32: every way to save one, and its adapters.
import t from 'tap';
import { listTensors } from '#worker/ground/checkpoint/safetensors.js';
import { largestGap, localEngine, orders, tokens } from '../support/engine-client.js';
import { tinyAdapter } from '../support/tiny-adapter.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { pythonModule } from './python.js';

const reference = pythonModule(t, 'reference_mixture');
const ids = tokens(1, 300);

const FUSED = ['experts.gate_up_proj', 'experts.down_proj'];
const PROJECTIONS = ['q', 'k', 'v', 'o', 'gate', 'up', 'down'].map((name) => `${name}_proj`);

const MODELS = [
  // As in the real Granite, an expert's gate and up make a square.
  { architecture: 'granitemoe', dtype: 'BF16', tied: true, config: { intermediate_size: 32, attention_bias: true } },
  { architecture: 'qwen3_moe', dtype: 'F16', configStyle: 5, config: { num_hidden_layers: 3, mlp_only_layers: [1] } },
  {
    architecture: 'qwen3_moe',
    fused: true,
    config: {
      norm_topk_prob: false,
      num_hidden_layers: 3,
      decoder_sparse_step: 2,
      use_sliding_window: true,
      sliding_window: 70,
    },
  },
  { architecture: 'qwen3_5_moe', dtype: 'BF16', configStyle: 5, fused: true },
];

for (const options of MODELS) {
  t.test(JSON.stringify(options), async (t) => {
    const granite = options.architecture === 'granitemoe';
    const model = tinyCheckpoint(options);
    const client = await localEngine(model, { adapterLimits: { count: 3, rank: 8 } });
    const backend = client.target;
    t.teardown(() => backend.close());
    const score = (adapter) => client.generate({ promptIds: ids, scoreFrom: 1, maxTokens: 0, adapter });
    const expectClose = (t, { scores }, logprobs, name) => {
      const gap = largestGap(scores, logprobs);
      t.ok(gap < 1e-4, `${name}: ${gap}`);
    };

    const base = await reference('score', { model, ids });
    expectClose(t, await score(), base.logprobs, 'the model');
    for (const cached of [0, ids.length - 1]) {
      const record = await client.generate({ promptIds: ids, maxTokens: 1, columns: ['routed_experts'] });
      t.equal(record.cachedTokens, cached);
      t.strictSame(record.routedExperts, base.routes, 'routed experts');
    }

    await t.test('adapters, all in one batch', async (t) => {
      const saved = {
        linear: { target_modules: 'all-linear', use_rslora: true },
        parameters: {
          target_modules: ['q_proj'],
          target_parameters: [...FUSED, granite ? 'router.weight' : 'gate.weight'],
          r: 3,
          rank_pattern: { 'layers.1.*down_proj': 5 },
          alpha_pattern: { gate_up_proj: 20, '(router|gate).weight': 2 },
        },
      };
      const adapters = {};
      for (const [name, settings] of Object.entries(saved)) {
        const folder = temporaryFolder();
        adapters[name] = {
          folder,
          logprobs: await reference('save_and_score', { model, folder, settings, dtype: 'float32', ids }),
        };
      }
      if (options.architecture === 'qwen3_moe') {
        // A module for each expert, as under transformers 4.
        const { folder } = tinyAdapter(model, { config: { target_modules: PROJECTIONS } });
        adapters.split = { folder, ...(await reference('score', { model, ids, adapter: folder })) };
      }
      for (const [name, { folder }] of Object.entries(adapters)) await backend.stageAdapter(name, folder);
      const names = Object.keys(adapters);
      await backend.apply(orders({ adapters: names.map((name) => ({ name, digest: name, version: name })) }));
      for (const [at, record] of (await Promise.all(names.map(score))).entries()) {
        const { logprobs } = adapters[names[at]];
        expectClose(t, record, logprobs, names[at]);
        t.ok(largestGap(logprobs, base.logprobs) > 0.05);
      }
    });

    await t.test('updates in every layout', async (t) => {
      const next = tinyCheckpoint({ ...options, fused: false, seed: 2 });
      const { logprobs } = await reference('score', { model: next, ids });
      for (const [name, folder] of Object.entries(
        await reference('save_every_way', { model: next, folder: temporaryFolder() }),
      )) {
        const fused = [...listTensors(folder).keys()].some((tensor) => tensor.endsWith(FUSED[0]));
        t.equal(fused, name === 'fused' || (name === 'pushed' && options.architecture !== 'qwen3_moe'));
        await backend.stage(name, folder);
        const state = { weightVersion: name, checkpointDigest: name };
        await backend.apply(orders({ ...state, asleep: true }));
        await backend.apply(orders(state));
        expectClose(t, await score(), logprobs, name);
      }
    });
  });
}
