// Measures the engine alone, with no gRPC or HTTP: output tokens/s with prefill included, as one line of JSON.
//   node test/bench/session.js [--model M] [--quantize int8] [--operators O] [--threads T] [--rounds N] [--filters]
//     [workload...]
import { randomInt } from 'node:crypto';
import { parseArgs } from 'node:util';
import { pino } from 'pino';
import { readModelConfig } from '#worker/architectures/config.js';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { localEngine, tokens } from '../support/engine-client.js';

const WORKLOADS = {
  single: { prompts: 1, length: 128, choices: 1, logprobs: null },
  batch: { prompts: 32, length: 128, choices: 1, logprobs: null },
  rollout: { prompts: 4, length: 512, choices: 8, logprobs: 1 },
  agent: { prompts: 2, length: 1792, choices: 16, logprobs: 1 },
};
const FILTERS = { topP: 0.95, topK: 50, logprobs: 5 };
const maxTokens = 128;

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    model: { type: 'string', default: 'HuggingFaceTB/SmolLM2-135M-Instruct' },
    quantize: { type: 'string' },
    operators: { type: 'string' },
    threads: { type: 'string' },
    rounds: { type: 'string', default: '1' },
    filters: { type: 'boolean' },
  },
});
const folder = await resolveModel(values.model, { logger: pino({ level: 'silent' }) });
const { vocabSize } = readModelConfig(folder);
const threads = values.threads && Number(values.threads);

const began = performance.now();
const { quantize, operators } = values;
const client = await localEngine(folder, { quantize, operators, threads, maxModelLen: 2048, kvMemory: 2 ** 31 });
const result = { startSeconds: Math.round(performance.now() - began) / 1000 };

async function tokensPerSecond({ prompts, length, ...fields }) {
  const start = performance.now();
  const records = Array.from({ length: prompts }, () => randomInt(2 ** 30)).flatMap((seed) => {
    const promptIds = tokens(seed, length, vocabSize);
    return client.submit({ promptIds, seed, maxTokens, ...fields, ...(values.filters && FILTERS) });
  });
  await Promise.all(records.map(({ done }) => done));
  return (1000 * records.reduce((sum, { tokenIds }) => sum + tokenIds.length, 0)) / (performance.now() - start);
}

await client.generate({ promptIds: tokens(0, 32, vocabSize) });
for (const name of positionals.length > 0 ? positionals : Object.keys(WORKLOADS)) {
  const rates = [];
  for (let round = 0; round < Number(values.rounds); round++) rates.push(await tokensPerSecond(WORKLOADS[name]));
  result[name] = Number(rates.sort((a, b) => a - b)[rates.length >> 1].toFixed(1));
}
await client.target.close();
console.log(JSON.stringify({ ...result, peakMebibytes: Math.round(process.resourceUsage().maxRSS / 1024) }));
