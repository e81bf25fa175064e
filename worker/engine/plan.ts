// Turns the operator's flags, the checkpoint and the device into the sizes that the engine runs with.
import type { Weights } from '../checkpoint/weights.js';
import { blockBytes, type DecoderSizes, type ModelSpec } from '../model/decoder.js';
import { maxScoredRows } from '../model/runner.js';
import type { Device } from '../onnx/device.js';
import { byteLength } from '../onnx/tensor.js';
import type { SchedulerLimits } from './scheduler.js';

export interface SizeOptions {
  maxModelLen?: number;
  maxNumSeqs?: number;
  /** In bytes. */
  kvMemory?: number;
  /** How many workers share the device: one GPU, or the host's cores and memory. */
  workersOnHost?: number;
}

export interface Plan extends DecoderSizes {
  limits: SchedulerLimits;
  /** The bytes that the cache takes when full. */
  kvMemory: number;
}

/** On the CPU the default cache is never smaller than this, as its pages cost nothing until they are used. */
const leastDefaultTokens = 8192;

/** Nor is any of its tensors larger than this, so that the TypeScript operators can read it. */
const mostDefaultTensorBytes = 2 ** 31;

const mebibytes = (bytes: number) => `${Math.ceil(bytes / 2 ** 20)} MiB`;

export function plan(options: SizeOptions, spec: ModelSpec, weights: Weights, device: Device): Plan {
  const { config, operators } = spec;
  const { blockSize, prefillTokens } = operators;
  const { maxModelLen, maxNumSeqs = 256 } = options;
  if (maxModelLen && maxModelLen > config.maxPositions) {
    throw new Error(`--max-model-len is ${maxModelLen}, but the model has only ${config.maxPositions} positions.`);
  }
  const bytesFor = (tokens: number) => Math.ceil(tokens / blockSize) * blockBytes(spec);
  const least = device.gpu === undefined ? bytesFor(maxModelLen ?? leastDefaultTokens) : 0;
  const budget = options.kvMemory ?? Math.max(freeForCache(options, spec, weights, device), least);

  // A budget that holds the context's tokens is enough, though its last block reaches a little beyond.
  const fits = Math.floor((budget / blockBytes(spec)) * blockSize);
  const context = maxModelLen ?? Math.min(config.maxPositions, Math.max(fits - (fits % blockSize), blockSize));
  if (fits < context) {
    throw new Error(
      `One sequence of ${context} tokens needs ${mebibytes(bytesFor(context))} of KV cache, but only ` +
        `${mebibytes(budget)} are available. Lower --max-model-len or raise --kv-memory.`,
    );
  }
  const blocks = Math.max(Math.floor(fits / blockSize), Math.ceil(context / blockSize));
  const sequences = Math.min(maxNumSeqs, blocks);
  const scoredTokens = maxScoredRows(config.vocabSize);
  const limits = { sequences, prefillTokens, scoredTokens, headroomTokens: 256, pureDecode: device.gpu !== undefined };
  return { context, blocks, rows: sequences + scoredTokens, limits, kvMemory: blocks * blockBytes(spec) };
}

/** This worker's share of what is free before the model loads, less the weights and room to work. */
function freeForCache(options: SizeOptions, spec: ModelSpec, weights: Weights, device: Device): number {
  let weightBytes = 0;
  for (const { shape } of weights.values()) weightBytes += byteLength({ type: spec.operators.precision, shape });
  // The sampler holds several float32 copies of each row's logits.
  const samplerBytes = 8 * 4 * spec.config.vocabSize * Math.min(options.maxNumSeqs ?? 256, 256);
  const memory = (0.9 * device.freeMemory()) / (options.workersOnHost ?? 1) - samplerBytes;
  if (device.gpu !== undefined) return memory - weightBytes - 2 ** 30;
  // Idle prefixes fill the cache in the end, and the host has other uses for its memory. An update stages a second set.
  return Math.min((memory - 2 * weightBytes) / 2, 2 * spec.config.layers * mostDefaultTensorBytes);
}
