// Measures how far `--quantize int8` moves logprobs from float32, as one line of JSON.
//   node test/bench/quantization.js [--model M] [--threads T]
// `sampled` is over answers that the int8 model samples at temperature 1, which is the gap that a trainer would see.
// `text` is over the start of this repository's licence.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { Template } from '@huggingface/jinja';
import { pino } from 'pino';
import { Tokenizer } from 'tokenizers';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { localEngine } from '../support/engine-client.js';

const QUESTIONS = [
  'Why is the sky blue?',
  'Write a short story about a lighthouse keeper.',
  'A train covers 180 km in 2.5 hours. What is its speed? Show your steps.',
  'Write a Python function that merges two sorted lists.',
  'Compare cats and dogs as pets for a small flat.',
  'Explain what a hash table is to a ten-year-old.',
  'Give me a recipe for lentil soup.',
  'What caused the fall of the Western Roman Empire?',
];

const { values } = parseArgs({
  options: { model: { type: 'string', default: 'HuggingFaceTB/SmolLM2-135M-Instruct' }, threads: { type: 'string' } },
});
const folder = await resolveModel(values.model, { logger: pino({ level: 'silent' }) });
const settings = JSON.parse(readFileSync(join(folder, 'tokenizer_config.json'), 'utf8'));
const template = new Template(settings.chat_template ?? readFileSync(join(folder, 'chat_template.jinja'), 'utf8'));
const tokenizer = Tokenizer.fromFile(join(folder, 'tokenizer.json'));
const encode = async (text) => (await tokenizer.encode(text, null, { addSpecialTokens: false })).getIds();

const options = { threads: values.threads && Number(values.threads), maxModelLen: 1024, maxNumSeqs: 16 };
const [exact, quantized] = [
  await localEngine(folder, options),
  await localEngine(folder, { ...options, quantize: 'int8' }),
];
const score = async (engine, promptIds, scoreFrom) =>
  (await engine.generate({ promptIds, scoreFrom, maxTokens: 0 })).scores;
const differences = (a, b) => a.map((value, at) => Math.abs(value - b[at]));

function summary(gaps) {
  const mean = gaps.reduce((sum, gap) => sum + gap) / gaps.length;
  return { tokens: gaps.length, mean: Number(mean.toFixed(4)), largest: Number(Math.max(...gaps).toFixed(3)) };
}

const stopTokenIds = [tokenizer.tokenToId(settings.eos_token)];
const sampled = await Promise.all(
  QUESTIONS.map(async (content, seed) => {
    const messages = [{ role: 'user', content }];
    const promptIds = await encode(template.render({ ...settings, messages, add_generation_prompt: true }));
    const { tokenIds, logprobs } = await quantized.generate({ promptIds, seed, stopTokenIds, maxTokens: 192 });
    return differences(logprobs, await score(exact, [...promptIds, ...tokenIds], promptIds.length));
  }),
);
const licence = (await encode(readFileSync(new URL('../../LICENSE', import.meta.url), 'utf8'))).slice(0, 512);
const text = differences(await score(quantized, licence, 1), await score(exact, licence, 1));
console.log(JSON.stringify({ sampled: summary(sampled.flat()), text: summary(text) }));
await Promise.all([exact.target.close(), quantized.target.close()]);
