// Adapters as PEFT saves them, against PEFT's own logprobs in float32, and weights as torch.save writes them.
import { cpSync, existsSync, readdirSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { weightsDigest } from '#worker/model/weights/weights-digest.js';
import { largestGap, localEngine, orders, tokens } from '../support/engine-client.js';
import { COMPLETIONS, httpClient } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { uploadFolder } from '../support/uploads.js';
import { pythonModule } from './python.js';

const peft = pythonModule(t, 'reference_adapter');
const [root, ids] = [temporaryFolder(), tokens(1, 150)];
const model = tinyCheckpoint({ architecture: 'qwen3', dtype: 'BF16', tied: true });
const kept = temporaryFolder();
const flags = ['--enable-lora', '--max-loras', 3, '--weights-root', root, '--checkpoint-dir', kept];
const server = await startServe(['--model', model, ...flags]);
t.teardown(() => server.stop());
const client = httpClient(server.url);

async function load(name, settings, dtype = 'float32', saving = {}) {
  const folder = join(root, name);
  const expected = await peft('save_and_score', { model, folder, settings, dtype, ids, saving });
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
  pickled: [{ target_modules: ['q_proj', 'lm_head'] }, 'bfloat16', { safe_serialization: false }],
  embedding: [{ target_modules: ['embed_tokens', 'v_proj'] }],
  tied: [{ target_modules: ['embed_tokens', 'lm_head'], ensure_weight_tying: true }],
  dora: [{ target_modules: ['embed_tokens', 'lm_head', 'k_proj', 'up_proj'], use_dora: true, use_rslora: true }],
  saved: [{ target_modules: ['q_proj'], modules_to_save: ['lm_head', 'q_norm', 'mlp'] }],
  savedTwice: [
    { target_modules: ['q_proj'], modules_to_save: ['embed_tokens'] },
    'float32',
    { save_embedding_layers: true },
  ],
  savedTied: [{ target_modules: ['q_proj'], modules_to_save: ['embed_tokens'], ensure_weight_tying: true }],
  tokens: [{ target_modules: ['q_proj'], trainable_token_indices: [ids[9], ids[3]] }],
  tokensApart: [{ target_modules: ['q_proj'], trainable_token_indices: { embed_tokens: [ids[9]], lm_head: [ids[3]] } }],
  olora: [{ target_modules: ['o_proj', 'gate_proj'], init_lora_weights: 'olora', lora_alpha: 4 }],
  invoked: [{ target_modules: 'all-linear', alora_invocation_tokens: ids.slice(70, 73), task_type: 'CAUSAL_LM' }],
  blocks: [
    {
      target_modules: ['up_proj', 'down_proj'],
      use_bdlora: { nblocks: 2, target_modules_bd_a: ['down_proj'], target_modules_bd_b: ['up_proj'] },
    },
  ],
  normalized: [{ target_modules: ['v_proj'], init_lora_weights: 'nora', velora_config: {} }],
  sampled: [{ target_modules: ['v_proj'], monteclora_config: { num_samples: 2 } }],
};

async function score(model) {
  const { choices } = await client.ok(COMPLETIONS, { model, prompt: ids, echo: true, logprobs: 0, max_tokens: 0 });
  return choices[0].logprobs.token_logprobs.slice(1);
}

t.test('all at once, and more than --max-loras, are within 1e-4', async (t) => {
  const expected = {};
  for (const [name, settings] of Object.entries(SETTINGS)) {
    const loaded = await load(name, ...settings);
    t.match(loaded.reply, { status: 200 }, name);
    expected[name] = loaded.expected;
  }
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

t.test('biases, on a model that has some', async (t) => {
  const model = tinyCheckpoint({ architecture: 'qwen2' });
  const engine = await localEngine(model, { adapterLimits: { count: 1, rank: 8 } });
  t.teardown(() => engine.target.close());
  const kinds = {
    all: { bias: 'all', use_dora: true },
    own: { bias: 'lora_only', lora_bias: true },
    untied: { target_modules: ['lm_head'], trainable_token_indices: [ids[4]] },
  };
  for (const [digest, own] of Object.entries(kinds)) {
    const [folder, settings] = [join(root, `biased-${digest}`), { target_modules: ['q_proj', 'v_proj'], ...own }];
    const expected = await peft('save_and_score', { model, folder, settings, dtype: 'float32', ids });
    await engine.target.stageAdapter(digest, folder);
    const gap = largestGap(await engine.target.score({ kind: 'adapter', digest }, ids), expected);
    t.ok(gap < 1e-4, `${digest}: ${gap}`);
  }
});

t.test('other variants are refused by name', async (t) => {
  const variants = { init_lora_weights: 'pissa', lora_bias: true, kasa_config: { beta: 0.1 } };
  for (const [field, value] of Object.entries(variants)) {
    const { reply } = await load(field, { target_modules: ['q_proj'], [field]: value });
    t.match(reply, { status: 400, body: { message: new RegExp(field) } });
  }
});

t.test('what torch.save writes', async (t) => {
  await peft('save_pickles', { model, root });
  const at = (...names) => join(root, ...names);
  const update = (name) => client.call('/update_weights_from_disk', { model_path: at(name) });
  const sets = () => readdirSync(kept).filter((name) => name.length === 64);
  t.match(await update('safetensors'), { status: 200 });
  const [expected, [digest]] = [await score('default'), sets()];
  for (const name of ['single', 'flat', 'strided', 'sharded']) {
    t.equal(weightsDigest(at(name)), weightsDigest(at('safetensors')), `${name}, at start`);
    t.match(await update(name), { status: 200 });
    t.strictSame(await score('default'), expected);
    if (name !== 'sharded') t.strictSame(sets(), [digest], 'it is kept as the same files');
  }

  const started = await localEngine(at('sharded'));
  const { scores } = await started.generate({ promptIds: ids, scoreFrom: 1, maxTokens: 0 });
  await started.target.close();
  t.ok(largestGap(scores, expected) < 1e-5, 'an engine starts from it');

  const before = sets();
  t.match(await uploadFolder(client, at('strided')), { status: 200 });
  t.strictSame([sets(), await score('default')], [before, expected], 'as an upload');

  for (const name of ['dora', 'tokens', 'pickled']) {
    const gap = largestGap(await score(name), await peft('score', { model: at('safetensors'), folder: at(name), ids }));
    t.ok(gap < 1e-4, `${name} follows the base: ${gap}`);
  }

  cpSync(at('single'), at('cut'), { recursive: true });
  truncateSync(at('cut', 'pytorch_model.bin'), 9000);
  const problems = {
    command: /pickle names posix.mkdir/,
    nested: /entry module is no plain tensor/,
    legacy: /zip format of torch.save/,
    expanded: /times its size/,
    cut: /truncated/,
  };
  for (const [name, message] of Object.entries(problems)) {
    t.match(await update(name), { status: 400, body: { message } });
    t.throws(() => weightsDigest(at(name)), message);
  }
  t.notOk(existsSync(at('ran')));
});
