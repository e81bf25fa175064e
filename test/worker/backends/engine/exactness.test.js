// On the CPU a logprob is one number. The expected ones come from another process, with one thread and one request at a time.
import assert from 'node:assert/strict';
import { setImmediate as turn } from 'node:timers/promises';
import fc from 'fast-check';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { embeddingName } from '#worker/architectures/blocks/vocabulary.js';
import { BlockCache } from '#worker/backends/engine/block-cache.js';
import { Cpu } from '#worker/devices/cpu/cpu.js';
import { copyBytes } from '#worker/ground/onnx/host-memory.js';
import { Runtime } from '#worker/ground/onnx/runtime.js';
import { byteLength } from '#worker/ground/onnx/tensor.js';
import { blockCost } from '#worker/model/decoder/state-tensors.js';
import { tokens } from '../../../support/engine-client.js';
import { httpClient } from '../../../support/http-client.js';
import { startServe } from '../../../support/processes.js';
import { cpuOperators, realModel } from '../../../support/real-engine.js';
import { inProcessEngine } from '../../../support/simulated-engine.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const runtime = new Runtime({ threads: 5 });
const context = 256;
const maxTokens = 70;
/** They branch at and beside the ends of blocks. */
const prompts = [1, 63, 64, 65, 128, 150].flatMap((shared, seed) => [
  tokens(0, shared),
  [...tokens(0, shared), ...tokens(seed + 1, 1 + 6 * seed)],
]);

/** A cache whose every cell is NaN until it is written, and again as soon as the cache has no more use for it. */
function dirtyModel(folder, operators, edit) {
  const buffers = [];
  class WatchedCpu extends Cpu {
    copyWithin(given, ...rest) {
      buffers.splice(0, Infinity, ...given);
      super.copyWithin(given, ...rest);
    }
  }
  const { program, decoder, runner } = realModel(runtime, folder, {
    operators,
    device: new WatchedCpu(),
    context,
    edit,
  });
  decoder.copyBlocks([{ from: 0, to: 1 }]);
  const nans = new Uint8Array(blockCost(program).bytes / buffers.length).fill(0xff);
  const spoil = (block) => {
    for (const buffer of buffers) copyBytes(buffer + BigInt(block * nans.length), nans, nans.length);
  };
  const fixed = [...program.states].flatMap(([name, { kind }]) =>
    kind === 'fixed' ? decoder.cache.tensors[name] : [],
  );
  const spoilState = (state) => {
    for (const { type, shape, data } of fixed) {
      const bytes = byteLength({ type, shape: shape.slice(1) });
      copyBytes(data + BigInt(state * bytes), new Uint8Array(bytes).fill(0xff), bytes);
    }
  };
  class DirtyCache extends BlockCache {
    /** Blocks that a table has just been given. A copy may still read one of them. */
    given = new Set();
    reserve(table, length) {
      const before = table.blocks.length;
      const reserved = super.reserve(table, length);
      for (const block of table.blocks.slice(before)) this.given.add(block);
      return reserved;
    }
  }
  return (blocks, { states, ...limits }) => {
    const cache = new DirtyCache(blocks, operators.blockSize, fixed.length && states);
    for (let block = 0; block < blocks; block++) spoil(block);
    const run = (copies, tasks) => {
      runner.run(copies, []);
      for (const { to } of copies) cache.given.delete(to);
      if (tasks.length === 0) return [];
      for (const block of cache.given) if (tasks.some((task) => task.blocks.includes(block))) spoil(block);
      cache.given.clear();
      for (const { start, state } of tasks) if (state && (start === 0 || state.from !== state.to)) spoilState(state.to);
      return runner.run([], tasks);
    };
    return inProcessEngine({ cache, runner: { run }, ...limits });
  };
}

async function aloneOnOneThread(folder, quantize) {
  const server = await startServe(['--model', folder, '--threads', 1, ...(quantize ? ['--quantize', quantize] : [])]);
  const client = httpClient(server.url);
  const samples = [];
  for (const [seed, prompt] of prompts.entries()) {
    const request = { prompt, seed, max_tokens: maxTokens, logprobs: 0, ignore_eos: true, cache_salt: `${seed}` };
    const [choice] = (await client.ok('/v1/completions', { ...request, return_token_ids: true })).choices;
    samples.push({ tokenIds: choice.token_ids, logprobs: choice.logprobs.token_logprobs.map(Math.fround) });
  }
  await server.stop();
  return samples;
}

const schedule = fc.record({
  blocks: fc.constantFrom(4, 5, 7, 40),
  sequences: fc.integer({ min: 1, max: 20 }),
  prefillTokens: fc.integer({ min: 1, max: 200 }),
  scoredTokens: fc.integer({ min: 1, max: 100 }),
  pureDecode: fc.boolean(),
  states: fc.constantFrom(3, 12, 32, 32),
  snapshotSpacing: fc.constantFrom(1, 8),
  requests: fc.array(
    fc.record({
      seed: fc.nat(prompts.length - 1),
      // How much of the sample is already there, and whether it comes as output, as prompt, or as a prompt to score.
      given: fc.nat(maxTokens - 1),
      as: fc.constantFrom('output', 'prompt', 'scored'),
      priority: fc.nat(1),
      turns: fc.nat(6),
      flush: fc.constantFrom(false, false, false, false, true),
    }),
    { minLength: 1, maxLength: 16, size: 'max' },
  ),
});

for (const [architecture, dtype, config, quantize] of [
  ['llama', 'BF16', { hidden_size: 72, intermediate_size: 100, attention_bias: true, vocab_size: 4099 }],
  ['gemma3_text', 'F32', { head_dim: 80, hidden_size: 72 }],
  ['smollm3', 'F16', { num_key_value_heads: 4 }, 'int8'],
  ['granitemoe', 'BF16', { intermediate_size: 37 }],
  ['qwen3_5_moe', 'BF16', { linear_value_head_dim: 80 }, 'int8'],
]) {
  t.test(`${architecture} in ${quantize ?? dtype} gives the same bits under any schedule`, async (t) => {
    const folder = tinyCheckpoint({ architecture, dtype, config });
    const expected = await aloneOnOneThread(folder, quantize);
    const newEngine = dirtyModel(folder, cpuOperators({ quantize }));
    const seen = { logprobs: 0, preemptions: 0, cachedTokens: 0 };

    async function play({ blocks, requests, ...limits }) {
      const client = newEngine(blocks, limits);
      const checks = [];
      for (const { seed, given, as, priority, turns, flush } of requests) {
        const { tokenIds, logprobs } = expected[seed];
        const [prompt, head] = [prompts[seed], tokenIds.slice(0, given)];
        const asPrompt = { promptIds: [...prompt, ...head], maxTokens: maxTokens - given };
        const fields = {
          output: { promptIds: prompt, outputIds: head, maxTokens },
          prompt: asPrompt,
          scored: { ...asPrompt, scoreFrom: prompt.length },
        }[as];
        const check = (record) => {
          assert.deepEqual(record.tokenIds.slice(given - maxTokens), tokenIds.slice(given));
          const found = [...record.scores, ...record.logprobs].map(Math.fround);
          assert.deepEqual(found, logprobs.slice(as === 'scored' ? 0 : given));
          seen.logprobs += found.length;
          seen.cachedTokens += record.cachedTokens;
        };
        checks.push(
          client.generate({ ...fields, seed, priority, mayBeCut: given % 2 > 0 }).then((record) => () => check(record)),
        );
        for (let count = 0; count < turns; count++) await turn();
        if (flush) client.target.flushCache();
      }
      for (const check of await Promise.all(checks)) check();
      client.scheduler.audit();
      seen.preemptions += client.scheduler.cacheStatus().preemptions;
    }

    await fc.assert(fc.asyncProperty(schedule, play), { seed: 1, numRuns: 16, endOnFailure: true });
    t.ok(seen.logprobs > 3000 && seen.preemptions > 5 && seen.cachedTokens > 2000, JSON.stringify(seen));
  });
}

t.test('a token that makes NaN fails its own sequence, and reaches none that shares its prefix', async (t) => {
  const folder = tinyCheckpoint();
  const poison = 255;
  const edit = (weights) => {
    const embedding = weights.get(embeddingName);
    const read = (bytes, start) => {
      embedding.read(bytes, start);
      bytes.fill(0xff, poison * 64 * 4, (poison + 1) * 64 * 4);
    };
    weights.set(embeddingName, { ...embedding, read });
  };
  for (const quantize of [undefined, 'int8']) {
    const operators = cpuOperators({ quantize });
    const [clean, client] = [undefined, edit].map((each) =>
      dirtyModel(folder, operators, each)(12, { prefillTokens: 70 }),
    );
    const runs = prompts.map(async (promptIds, seed) => {
      const healthy = { promptIds, seed, allowedTokenIds: [...Array(poison).keys()] };
      const poisoned = { promptIds: [...promptIds, poison, 1, 2], scoreFrom: seed % 2 || undefined };
      const [failed, record, expected] = await Promise.all([
        client.generate(poisoned),
        client.generate(healthy),
        clean.generate(healthy),
      ]);
      t.match(failed, { tokenIds: { length: 0 }, error: { code: v1.ErrorCode.ERROR_CODE_INTERNAL, message: /NaN/ } });
      t.same(record.logprobs, expected.logprobs);
    });
    await Promise.all(runs);
  }
});
