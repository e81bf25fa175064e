// IDs and logprobs against transformers in float32. MORE_MODELS names others to compare as well, separated by commas.
import t from 'tap';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { pythonModule } from './python.js';
import { SMOLLM2, sameLogprobs, serveFromHere } from './server.js';

const reference = pythonModule(t, 'reference_model');
const tokenizer = pythonModule(t, 'reference_tokenizer');

const MIXED = ['sliding_attention', 'full_attention'];
const SLIDING = { use_sliding_window: true, sliding_window: 64 };
const LINEAR = { rope_type: 'linear', factor: 3 };
const YARN = { rope_type: 'yarn', factor: 4, original_max_position_embeddings: 128 };
const TUNED_YARN = {
  type: 'yarn',
  factor: 2.5,
  beta_fast: 16,
  beta_slow: 2,
  mscale: 2,
  mscale_all_dim: 0.5,
  truncate: false,
};
const MULTIMODAL = { mrope_section: [3, 3, 2], mrope_interleaved: true, partial_rotary_factor: 0.5 };
const ODD_HYBRID = {
  head_dim: 256,
  attention_bias: true,
  num_hidden_layers: 3,
  linear_conv_kernel_dim: 3,
  linear_value_head_dim: 80,
};

/** Every architecture meets every dtype and both config styles. */
const TINY = [
  { architecture: 'llama', dtype: 'F32', configStyle: 4, llama3Rope: true, tokenizer: { addBos: true } },
  { architecture: 'llama', dtype: 'BF16', configStyle: 5, llama3Rope: true, tied: true, shards: 3 },
  { architecture: 'llama', dtype: 'F16', configStyle: 4, tokenizer: { style: 'sentencepiece' } },
  { architecture: 'llama', dtype: 'F32', configStyle: 5, config: { attention_bias: true, mlp_bias: true } },
  { architecture: 'qwen2', dtype: 'F32', configStyle: 5, tied: true },
  { architecture: 'qwen2', dtype: 'BF16', configStyle: 4, shards: 2 },
  { architecture: 'qwen2', dtype: 'F16', configStyle: 5, config: { num_key_value_heads: 4 } },
  { architecture: 'qwen3', dtype: 'F32', configStyle: 4, shards: 2 },
  { architecture: 'qwen3', dtype: 'BF16', configStyle: 4, tied: true },
  { architecture: 'qwen3', dtype: 'F16', configStyle: 5, config: { num_key_value_heads: 1 } },
  { architecture: 'mistral', dtype: 'BF16', configStyle: 4 },
  { architecture: 'mistral', dtype: 'F16', configStyle: 5, config: { sliding_window: null } },
  { architecture: 'mistral', dtype: 'F32', configStyle: 5, config: { sliding_window: 5, layer_types: MIXED } },
  { architecture: 'smollm3', dtype: 'BF16', configStyle: 5, tied: true, ropeScaling: YARN },
  { architecture: 'smollm3', dtype: 'F16', configStyle: 4, config: { ...SLIDING, no_rope_layers: [0, 1] } },
  { architecture: 'smollm3', dtype: 'F32', configStyle: 4, config: { attention_bias: true, mlp_bias: true } },
  {
    architecture: 'qwen2',
    dtype: 'F32',
    configStyle: 4,
    ropeScaling: TUNED_YARN,
    config: { ...SLIDING, max_window_layers: 1 },
  },
  { architecture: 'qwen3', dtype: 'F32', configStyle: 4, ropeScaling: { ...YARN, attention_factor: 1.3 } },
  { architecture: 'granitemoe', dtype: 'F32', configStyle: 5, fused: true },
  { architecture: 'qwen3_5', dtype: 'BF16', configStyle: 5, tied: true, ropeScaling: MULTIMODAL },
  { architecture: 'qwen3_5_text', dtype: 'F32', configStyle: 4, ropeScaling: YARN, config: ODD_HYBRID },
  { architecture: 'qwen3_5_moe', dtype: 'F16', configStyle: 5, fused: true },
  { architecture: 'gemma3', dtype: 'BF16', configStyle: 4, tied: true, ropeScaling: LINEAR },
];

const SAVED_BY_TRANSFORMERS = [
  [{ architecture: 'llama', llama3Rope: true }, 'float16'],
  [{ architecture: 'qwen2', tied: true }, 'bfloat16'],
  [{ architecture: 'qwen3', tied: true }, 'float32'],
  [{ architecture: 'mistral' }, 'bfloat16'],
  [{ architecture: 'smollm3', tied: true, ropeScaling: YARN }, 'bfloat16'],
  [{ architecture: 'qwen3_5_moe', configStyle: 5 }, 'bfloat16'],
  [{ architecture: 'gemma3_text', ropeScaling: LINEAR, config: { attention_bias: true } }, 'float32'],
];

const QUESTION = 'What is the weather in Zürich? Steps:\n\n1. Mix 250 g';
const STORY = 'Good morning, said the cat. It sat on the mat for one more day, and then it said hello to the dog. ';
const FILTERS = { repetition_penalty: 1.2, temperature: 0.8, min_p: 0.02, top_k: 40, top_p: 0.9 };

for (const model of [SMOLLM2, ...(process.env.MORE_MODELS?.split(',') ?? [])]) t.test(model, (t) => compare(t, model));

for (const [index, options] of TINY.entries()) {
  t.test(JSON.stringify(options), (t) => compare(t, tinyCheckpoint({ ...options, seed: index })));
}

for (const [options, dtype] of SAVED_BY_TRANSFORMERS) {
  t.test(`${options.architecture}, saved by transformers in ${dtype}`, async (t) => {
    const folder = temporaryFolder();
    await reference('save_again', { model: tinyCheckpoint(options), folder, dtype });
    await compare(t, folder);
  });
}

async function compare(t, model) {
  const { client } = await serveFromHere(t, model);
  await t.test('greedy chat', (t) => compareGreedy(t, client, model));
  await t.test('prompt scores', (t) => comparePromptScores(t, client, model));
  await t.test('a filtered, ragged batch', (t) => compareSampled(t, client, model));
}

async function compareGreedy(t, client, model) {
  const messages = [{ role: 'user', content: QUESTION }];
  const promptIds = await tokenizer('chat_prompt', { model, body: JSON.stringify({ messages }) });
  const outputIds = await reference('greedy', { model, prompt_ids: promptIds, max_tokens: 32 });
  const scores = await reference('score', { model, ids: [...promptIds, ...outputIds], start: promptIds.length });

  for (const cache of ['cold', 'cache hit']) {
    const settings = { temperature: 0, max_tokens: 32, logprobs: true, top_logprobs: 5, return_token_ids: true };
    const { choices, usage, prompt_token_ids } = await client.chat.completions.create({ messages, ...settings });
    const { content } = choices[0].logprobs;
    t.equal(usage.prompt_tokens_details.cached_tokens > 0, cache === 'cache hit', cache);
    t.strictSame(prompt_token_ids, promptIds, 'prompt IDs');
    t.strictSame(choices[0].token_ids, outputIds, 'greedy IDs');
    sameLogprobs(t, content.map(logprobOf), scores.map(logprobOf), 'logprobs');
    const alternatives = content.flatMap((entry) => entry.top_logprobs.map(logprobOf));
    sameLogprobs(t, alternatives, scores.flatMap(topOf), 'alternatives');
  }
}

/** The prompt is long enough to be prefilled in chunks, and to reach the positions that RoPE scaling changes most. */
async function comparePromptScores(t, client, model) {
  const prompt = STORY.repeat(11);
  const ids = await tokenizer('encode', { model, text: prompt });
  const wanted = (await reference('score', { model, ids })).map(logprobOf);
  const request = { prompt, max_tokens: 0, return_token_ids: true };

  const [cold] = (await client.completions.create({ ...request, prompt_logprobs: 1 })).choices;
  t.strictSame(cold.prompt_token_ids, ids, 'prompt IDs');
  const found = cold.prompt_logprobs.slice(1).map((entry, i) => entry[ids[i + 1]].logprob);
  sameLogprobs(t, found, wanted, 'prompt_logprobs, cold');

  const [cached] = (await client.completions.create({ ...request, echo: true, logprobs: 0 })).choices;
  sameLogprobs(t, cached.logprobs.token_logprobs.slice(1), wanted, 'echo, with the prompt in the cache');
}

async function compareSampled(t, client, model) {
  const { choices } = await client.completions.create({
    ...FILTERS,
    prompt: ['Good', `${STORY}Then`, QUESTION],
    n: 2,
    seed: 7,
    max_tokens: 12,
    logprobs: 0,
    return_token_ids: true,
  });
  t.equal(choices.length, 6);
  for (const { index, prompt_token_ids: promptIds, token_ids: outputIds, logprobs } of choices) {
    const ids = [...promptIds, ...outputIds];
    const scores = await reference('score', { model, ids, start: promptIds.length, sampling: FILTERS });
    sameLogprobs(t, logprobs.token_logprobs, scores.map(logprobOf), `processed logprobs of choice ${index}`);
  }

  const sampling_params = { ...FILTERS, seed: 7, max_new_tokens: 12 };
  const body = { text: 'Good', sampling_params, return_logprob: true, return_prompt_token_ids: true };
  const { prompt_token_ids, output_ids, meta_info } = await client.post(new URL('/generate', client.baseURL).href, {
    body,
  });
  const ids = [...prompt_token_ids, ...output_ids];
  const scores = await reference('score', {
    model,
    ids,
    start: prompt_token_ids.length,
    temperature: FILTERS.temperature,
  });
  sameLogprobs(
    t,
    meta_info.output_token_logprobs.map(([logprob]) => logprob),
    scores.map(logprobOf),
    'tempered logprobs',
  );
}

const logprobOf = (entry) => entry.logprob;
const topOf = (entry) => entry.top;
