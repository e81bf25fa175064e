// Turns the operator's flags, the checkpoint and the device into the sizes that the engine runs with.

import type { Device, Memory } from '../../devices/device.js';
import { byteLength } from '../../ground/onnx/tensor.js';
import { blockBytes, type ModelSpec } from '../../model/decoder/decoder.js';
import { spareBlocks } from '../../model/decoder/feeds.js';
import type { ModelSizes } from '../../model/largest-steps.js';
import { maxScoredRows } from '../../model/runner.js';
import { weightShapes } from '../../model/weights/weights.js';
import type { SchedulerLimits } from './scheduler.js';

export interface SizeOptions {
  maxModelLen?: number;
  maxNumSeqs?: number;
  /** In bytes. */
  kvMemory?: number;
  /** The share of a CUDA device's whole memory that its workers take between them. */
  gpuMemoryUtilization?: number;
  enforceEager?: boolean;
  /** How many workers share the device: one GPU, or the host's cores and memory. */
  workersOnHost?: number;
}

export interface Plan extends ModelSizes, SchedulerLimits {
  blocks: number;
  /** The bytes that the cache takes when full. */
  kvMemory: number;
}

/** On the CPU the default cache is never smaller than this, as its pages cost nothing until they are used. */
const leastHostTokens = 8192;
/** The most that one tensor of a default cache takes: what the TypeScript operators read, and what any adapter binds. */
const mostTensorBytes = { host: 2 ** 31, webGpu: 2 ** 27 };
/** WebGPU does not tell how much memory there is. */
const webGpuCacheBytes = 2 ** 30;
/** What stays free on a CUDA device in any case, for graphs that are yet to be captured. */
const cudaMarginBytes = 2 ** 29;

const mebibytes = (bytes: number) => `${Math.max(Math.ceil(bytes / 2 ** 20), 0)} MiB`;

/** On CUDA the cache gets what this process has not yet taken of its share, so plan again once the model is there. */
export function plan(options: SizeOptions, spec: ModelSpec, device: Device): Plan {
  const { config, operators } = spec;
  const { blockSize, prefillTokens } = operators;
  const { maxModelLen, maxNumSeqs = 256 } = options;
  if (maxModelLen && maxModelLen > config.maxPositions) {
    throw new Error(`--max-model-len is ${maxModelLen}, but the model has only ${config.maxPositions} positions.`);
  }
  const budget = options.kvMemory ?? defaultBudget(options, spec, device);

  // A budget that holds the context's tokens is enough, though its last block reaches a little beyond.
  const fits = Math.floor((budget / blockBytes(spec)) * blockSize);
  const context = maxModelLen ?? Math.min(config.maxPositions, Math.max(fits - (fits % blockSize), blockSize));
  if (fits < context) {
    const flag = typeof device.gpu === 'number' && !options.kvMemory ? '--gpu-memory-utilization' : '--kv-memory';
    throw new Error(
      `One sequence of ${context} tokens needs ${mebibytes(bytesFor(context, spec))} of KV cache, but only ` +
        `${mebibytes(budget)} are available. Lower --max-model-len or raise ${flag}.`,
    );
  }
  const blocks = Math.max(Math.floor(fits / blockSize), Math.ceil(context / blockSize));
  const sequences = Math.min(maxNumSeqs, blocks);
  const scoredTokens = maxScoredRows(config.vocabSize);
  return {
    context,
    blocks,
    kvMemory: blocks * blockBytes(spec),
    sequences,
    rows: sequences + scoredTokens,
    prefillTokens,
    scoredTokens,
    headroomTokens: 256,
    pureDecode: device.gpu !== undefined,
    eager: options.enforceEager,
  };
}

function bytesFor(tokens: number, spec: ModelSpec): number {
  return Math.ceil(tokens / spec.operators.blockSize) * blockBytes(spec);
}

function defaultBudget(options: SizeOptions, spec: ModelSpec, device: Device): number {
  const memory = device.memory();
  if (device.gpu === undefined) return hostBudget(options, spec, memory as Memory);
  const spare = (spareBlocks(0).sink + 1) * blockBytes(spec);
  if (!memory) return Math.min(webGpuCacheBytes, 2 * spec.config.layers * mostTensorBytes.webGpu - spare);
  const share = ((options.gpuMemoryUtilization ?? 0.9) * memory.total) / (options.workersOnHost ?? 1);
  return Math.min(share - memory.held, memory.free - cudaMarginBytes) - spare;
}

function hostBudget(options: SizeOptions, spec: ModelSpec, { free }: Memory): number {
  const { config, operators } = spec;
  let weightBytes = 0;
  for (const shape of weightShapes(config).values()) weightBytes += byteLength({ type: operators.precision, shape });
  // The sampler holds several float32 copies of each row's logits.
  const samplerBytes = 8 * 4 * config.vocabSize * Math.min(options.maxNumSeqs ?? 256, 256);
  // An update stages a second set of weights.
  const left = (0.9 * free) / (options.workersOnHost ?? 1) - samplerBytes - 2 * weightBytes;
  // Idle prefixes fill the cache in the end, and the host has other uses for its memory.
  const budget = Math.min(left / 2, 2 * config.layers * mostTensorBytes.host);
  return Math.max(budget, bytesFor(options.maxModelLen ?? leastHostTokens, spec));
}
