// Turns the operator's flags, the checkpoint and the device into the sizes that the engine runs with.
import type { ModelConfig } from '../checkpoint/config.js';
import { embeddingName, type Weights, weightNamed } from '../checkpoint/weights.js';
import type { ModelSpec } from '../model/model-graph.js';
import { maxScoredRows, slotBytes } from '../model/runner.js';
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
  quantize?: 'int8';
}

export interface Plan {
  spec: ModelSpec;
  limits: SchedulerLimits;
  /** The bytes that the slots take when full. */
  kvMemory: number;
}

const mebibytes = (bytes: number) => `${Math.ceil(bytes / 2 ** 20)} MiB`;

export function plan(options: SizeOptions, config: ModelConfig, weights: Weights, device: Device): Plan {
  const onCpu = device.gpu === undefined;
  const capacity = options.maxModelLen ?? Math.min(config.maxPositions, 8192);
  if (capacity > config.maxPositions) {
    throw new Error(`--max-model-len is ${capacity}, but the model has only ${config.maxPositions} positions.`);
  }
  if (options.quantize && !onCpu) throw new Error(`--quantize ${options.quantize} works only with --device cpu.`);
  const precision = device.precision(weightNamed(weights, embeddingName).type);
  const spec = { config, precision, capacity, quantize: options.quantize };

  const perSlot = slotBytes(spec);
  const budget = options.kvMemory ?? defaultBudget(spec, weights, device, options.workersOnHost ?? 1);
  const slots = Math.min(Math.floor(budget / perSlot), options.maxNumSeqs ?? 256);
  if (slots < 1) {
    throw new Error(
      `One sequence of ${capacity} tokens needs ${mebibytes(perSlot)} of KV cache, but only ` +
        `${mebibytes(Math.max(budget, 0))} are available. Lower --max-model-len or raise --kv-memory.`,
    );
  }
  const chunkTokens = onCpu ? 256 : 2048;
  const limits = { slots, chunkTokens, scoredTokens: maxScoredRows(config.vocabSize), prefillTokens: 2 * chunkTokens };
  return { spec, limits, kvMemory: slots * perSlot };
}

/** This worker's share of what is free before the model loads, less two sets of weights and room to work. */
function defaultBudget(spec: ModelSpec, weights: Weights, device: Device, workersOnHost: number): number {
  let weightBytes = 0;
  for (const { shape } of weights.values()) weightBytes += byteLength({ type: spec.precision, shape });
  const perSlot = slotBytes(spec);
  // The sampler holds several float32 copies of each row's logits.
  const cacheShare = perSlot / (perSlot + 8 * 4 * spec.config.vocabSize);
  const memory = (0.9 * device.freeMemory()) / workersOnHost;
  if (device.gpu !== undefined) return (memory - 2 * weightBytes - 2 ** 30) * cacheShare;
  // Loading takes a third set for a moment. One slot is always worth a try, as its pages cost nothing until used.
  return Math.max((memory - 3 * weightBytes) * cacheShare, perSlot);
}
