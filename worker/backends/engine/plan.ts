// Turns the operator's flags, the checkpoint and the device into the sizes that the engine runs with.

import type { Program } from '../../architectures/program.js';
import type { Device } from '../../devices/device.js';
import { byteLength } from '../../ground/onnx/tensor.js';
import { spareBlocks } from '../../model/decoder/feeds.js';
import { blockCost, stateCost } from '../../model/decoder/state-tensors.js';
import type { ModelSizes } from '../../model/largest-steps.js';
import { buildProgram, type ModelSpec } from '../../model/model-spec.js';
import { maxScoredRows } from '../../model/runner.js';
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
  /** How many recurrent states a hybrid has room for, its snapshots among them. Other models have none. */
  states: number;
  /** The bytes that the cache takes when full. */
  kvMemory: number;
}

const modestTokens = 8192;
/** A running sequence has a state of its own, its prompt's snapshot, and two in its output at most. */
const statesPerSequence = 4;

const mebibytes = (bytes: number) => `${Math.max(Math.ceil(bytes / 2 ** 20), 0)} MiB`;

/** For a device that `budgetsLast`, plan again once the model is there. */
export function plan(options: SizeOptions, spec: ModelSpec, device: Device): Plan {
  const { config, operators } = spec;
  const { blockSize, prefillTokens } = operators;
  const { maxModelLen, maxNumSeqs = 256 } = options;
  if (maxModelLen && maxModelLen > config.maxPositions) {
    throw new Error(`--max-model-len is ${maxModelLen}, but the model has only ${config.maxPositions} positions.`);
  }
  const program = buildProgram(spec);
  const blockBytes = blockCost(program).bytes;
  const stateBytes = stateCost(program).bytes;
  const budget = options.kvMemory ?? defaultBudget(options, program, device);
  const states = stateBytes && stateCount(options, program, budget);

  // A budget that holds the context's tokens is enough, though its last block reaches a little beyond.
  const fits = Math.floor(((budget - states * stateBytes) / blockBytes) * blockSize);
  const context = maxModelLen ?? Math.min(config.maxPositions, Math.max(fits - (fits % blockSize), blockSize));
  if (fits < context) {
    const flag = (!options.kvMemory && device.budgetFlag) || '--kv-memory';
    throw new Error(
      `One sequence of ${context} tokens needs ${mebibytes(bytesFor(context, program) + stateBytes)} of KV cache, but only ` +
        `${mebibytes(budget)} are available. Lower --max-model-len or raise ${flag}.`,
    );
  }
  const blocks = Math.max(Math.floor(fits / blockSize), Math.ceil(context / blockSize));
  // A quarter of the states is left for snapshots.
  const sequences = Math.min(maxNumSeqs, blocks, states > 0 ? Math.ceil(0.75 * states) : Infinity);
  const scoredTokens = maxScoredRows(config.vocabSize);
  return {
    context,
    blocks,
    states,
    kvMemory: blocks * blockBytes + states * stateBytes,
    sequences,
    rows: sequences + scoredTokens,
    prefillTokens,
    scoredTokens,
    headroomTokens: 256,
    pureDecode: Boolean(device.decodesApart),
    eager: options.enforceEager,
  };
}

/** States get half of the budget, unless the context needs more or that would be more than they can use. */
function stateCount({ maxModelLen = 1, maxNumSeqs = 0 }: SizeOptions, program: Program, budget: number): number {
  const share = Math.min(budget / 2, budget - bytesFor(maxModelLen, program));
  const most = statesPerSequence * Math.max(maxNumSeqs, 256);
  return Math.max(Math.min(Math.floor(share / stateCost(program).bytes), most), 1);
}

function bytesFor(tokens: number, program: Program): number {
  return Math.ceil(tokens / program.operators.blockSize) * blockCost(program).bytes;
}

function defaultBudget(options: SizeOptions, program: Program, device: Device): number {
  const { config, graph, operators } = program;
  const block = blockCost(program);
  const state = stateCost(program);
  const modestBlocks = bytesFor(options.maxModelLen ?? modestTokens, program);
  let weightBytes = 0;
  for (const { shape } of graph.tensors.values()) weightBytes += byteLength({ type: operators.precision, shape });
  return device.cacheBudget({
    workers: options.workersOnHost ?? 1,
    utilization: options.gpuMemoryUtilization,
    weightBytes,
    // The sampler holds several float32 copies of each row's logits.
    samplerBytes: 8 * 4 * config.vocabSize * Math.min(options.maxNumSeqs ?? 256, 256),
    spareBytes: (spareBlocks(0).sink + 1) * (block.bytes + state.bytes),
    modestBytes: state.bytes > 0 ? 2 * Math.max(modestBlocks, statesPerSequence * state.bytes) : modestBlocks,
    largestShare: Math.max(block.largestShare, state.largestShare / 2),
  });
}
