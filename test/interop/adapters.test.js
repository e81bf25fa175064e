// Adapters as PEFT saves them, against PEFT's own logprobs in float32.
import { join } from 'node:path';
import t from 'tap';
import { largestGap, localEngine, orders, tokens } from '../support/engine-client.js';
import { COMPLETIONS, httpClient } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { pythonModule } from './python.js';

const peft = pythonModule(t, 'reference_adapter');
const [root, ids] = [temporaryFolder(), tokens(1, 150)];
const model = tinyCheckpoint({ architecture: 'qwen3', dtype: 'BF16', tied: true });
const server = await startServe(['--model', model, '--enable-lora', '--weights-root', root]);
t.teardown(() => server.stop());
const client = httpClient(server.url);

async function load(name, settings, dtype = 'float32') {
  const folder = join(root, name);
  const expected = await peft('save_and_score', { model, folder, settings, dtype, ids });
  return { expected, reply: await client.call('/v1/load_lora_adapter', { lora_name: name, lora_path: folder }) };
}

const SETTINGS = {
  usual: [{ target_modules: ['q_proj', 'v_proj'], lora_dropout: 0.1, task_type: 'CAUSAL_LM' }],
  all: [{ target_modules: 'all-linear', r: 64, lora_alpha: 16, use_rslora: true }, 'bfloat16'],
  patterns: [
    {
      target_modules: 'all-linear',
      exclude_modules: ['o_proj'],
      rank_pattern: { 'layers.0.mlp.up_proj': 3, '^model.layers.1.*k_proj': 17 },
      alpha_pattern: { v_proj: 1.5, _proj: 99 },
    },
    'float16',
  ],
  layers: [{ target_modules: ['gate_proj', 'down_proj'], layers_to_transform: [1], init_lora_weights: 'gaussian' }],
};

t.test('all in one batch are within 1e-4', async (t) => {
  const expected = {};
  for (const [name, settings] of Object.entries(SETTINGS)) expected[name] = (await load(name, ...settings)).expected;
  const score = async (name) => {
    const { choices } = await client.ok(COMPLETIONS, {
      model: name,
      prompt: ids,
      echo: true,
      logprobs: 0,
      max_tokens: 0,
    });
    return choices[0].logprobs.token_logprobs.slice(1);
  };
  const [base, ...found] = await Promise.all(['default', ...Object.keys(SETTINGS)].map(score));
  for (const [at, name] of Object.keys(SETTINGS).entries()) {
    const gap = largestGap(found[at], expected[name]);
    t.ok(gap < 1e-4 && largestGap(base, expected[name]) > 0.05, `${name}: ${gap}`);
  }
});

t.test("Qwen3.5's, whether the trainer loads the language model alone or with its vision tower", async (t) => {
  const model = tinyCheckpoint({ architecture: 'qwen3_5', dtype: 'BF16' });
  const engine = await localEngine(model, { adapterLimits: { count: 2, rank: 8 } });
  t.teardown(() => engine.target.close());
  const kinds = {
    CausalLM: { target_modules: ['in_proj_qkv', 'in_proj_a', 'out_proj', 'q_proj'], rank_pattern: { in_proj_a: 2 } },
    ImageTextToText: { target_modules: 'all-linear', alpha_pattern: { '^model.language_model.*in_proj_z': 40 } },
  };
  const expected = {};
  for (const [kind, settings] of Object.entries(kinds)) {
    const folder = join(root, kind);
    expected[kind] = await peft('save_and_score', { model, folder, settings, dtype: 'float32', ids, kind });
    await engine.target.stageAdapter(kind, folder);
  }
  const names = Object.keys(kinds);
  await engine.target.apply(orders({ adapters: names.map((name) => ({ name, digest: name, version: name })) }));
  const score = (adapter) => engine.generate({ promptIds: ids, scoreFrom: 1, maxTokens: 0, adapter });
  const [base, ...found] = await Promise.all(['', ...names].map(score));
  for (const [at, name] of names.entries()) {
    const gap = largestGap(found[at].scores, expected[name]);
    t.ok(gap < 1e-4 && largestGap(base.scores, expected[name]) > 0.05, `${name}: ${gap}`);
  }
});

t.test('other variants are refused by name', async (t) => {
  const variants = { use_dora: true, modules_to_save: ['norm'], init_lora_weights: 'olora', lora_bias: true };
  for (const [field, value] of Object.entries(variants)) {
    const { reply } = await load(field, { target_modules: ['q_proj'], [field]: value });
    t.match(reply, { status: 400, body: { message: new RegExp(field) } });
  }
});
