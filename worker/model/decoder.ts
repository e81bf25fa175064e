// Runs the model over the KV tensors: spans in, logits out. It knows blocks only as numbers, and nothing of sequences.
import type { ModelConfig } from '../checkpoint/config.js';
import type { Device } from '../onnx/device.js';
import { narrow } from '../onnx/floats.js';
import { copyBytes, freeHost, type HostMemory } from '../onnx/host-memory.js';
import type { Runtime } from '../onnx/runtime.js';
import type { Session } from '../onnx/session.js';
import { byteLength, hostTensor, type Tensor } from '../onnx/tensor.js';
import { type Operators, updated } from '../operators/operators.js';
import { cacheNames, modelGraph } from './model-graph.js';
import type { PackedWeights, WeightLayout } from './packing.js';
import { ropeTables } from './rope.js';

/** Adjacent tokens of one sequence, from position `start` on. The blocks hold all before them, and have room for them. */
export interface Span {
  blocks: readonly number[];
  start: number;
  tokens: number[];
}

export interface BlockCopy {
  from: number;
  to: number;
}

/** What stays the same when the weights change. */
export interface ModelSpec {
  config: ModelConfig;
  operators: Operators;
}

export interface DecoderSizes {
  /** The most tokens in a sequence. */
  context: number;
  blocks: number;
  /** The most rows of logits in a step. */
  rows: number;
}

/** The keys and values of one block, in all layers. */
export function blockBytes({ config, operators }: ModelSpec): number {
  const shape = [2 * config.layers, operators.blockSize, config.kvHeads, config.headSize];
  return byteLength({ type: operators.precision, shape });
}

export class Decoder {
  readonly layout: WeightLayout;
  readonly #spec: ModelSpec;
  readonly #device: Device;
  readonly #session: Session;
  readonly #caches: Record<string, Tensor<bigint>> = {};
  readonly #rotation: Record<string, Tensor<bigint>> = {};
  readonly #logits: bigint;
  #weights: Record<string, Tensor<bigint>> = {};
  /** Holds the weights, if the device reads them where they were packed. */
  #weightMemory?: HostMemory;

  /** It can run once it has been given weights. */
  constructor(runtime: Runtime, device: Device, spec: ModelSpec, { context, blocks, rows }: DecoderSizes) {
    const { config, operators } = spec;
    const type = operators.precision;
    const graph = modelGraph(config, operators);
    this.layout = { parameters: graph.parameters, library: operators.library };
    this.#spec = spec;
    this.#device = device;
    this.#session = runtime.createSession(graph, device.gpu, operators.custom);
    this.#logits = device.allocate(rows * config.vocabSize * 4);

    const allocate = (shape: number[]) => ({ type, shape, data: device.allocate(byteLength({ type, shape })) });
    for (const name of Array.from({ length: config.layers }, (_, layer) => cacheNames(layer)).flat()) {
      this.#caches[name] = allocate([blocks, operators.blockSize, config.kvHeads, config.headSize]);
    }
    for (const [name, values] of Object.entries(ropeTables(config, context))) {
      const [table, bytes] = [allocate([context, config.headSize / 2]), narrow(type, values)];
      if (device.upload) device.upload(table.data, bytes, bytes.length);
      else copyBytes(table.data, bytes, bytes.length);
      this.#rotation[name] = table;
    }
  }

  /** Takes over these weights, and frees the last. The cache stays as it is. */
  setWeights({ memory, tensors }: PackedWeights): void {
    const device = this.#device;
    if (device.upload) {
      for (const [name, tensor] of Object.entries(tensors)) {
        this.#weights[name] ??= { ...tensor, data: device.allocate(byteLength(tensor)) };
        device.upload(this.#weights[name].data, tensor.data, byteLength(tensor));
      }
      freeHost(memory);
    } else {
      if (this.#weightMemory) freeHost(this.#weightMemory);
      [this.#weights, this.#weightMemory] = [tensors, memory];
    }
    const inPlace = this.#spec.operators.custom ? [] : Object.entries(this.#caches);
    const outputs = Object.fromEntries(inPlace.map(([name, cache]) => [updated(name), cache]));
    this.#session.hold({ ...this.#weights, ...this.#caches, ...this.#rotation }, outputs);
  }

  copyBlocks(copies: BlockCopy[]): void {
    if (copies.length === 0) return;
    const buffers = Object.values(this.#caches).map(({ data }) => data);
    const bytes = blockBytes(this.#spec) / buffers.length;
    const ranges = copies.map(({ from, to }) => ({ from: from * bytes, to: to * bytes, bytes }));
    this.#device.copyWithin(buffers, ranges);
  }

  /** Writes the spans into their blocks. `wanted` counts through all their tokens, and gives the logits' rows. */
  run(spans: Span[], wanted: number[]): Tensor {
    const width = spans.reduce((most, { blocks }) => Math.max(most, blocks.length), 0);
    const table = new Int32Array(spans.length * width);
    const bounds = new Int32Array(spans.length + 1);
    for (const [index, { blocks, tokens }] of spans.entries()) {
      table.set(blocks, index * width);
      bounds[index + 1] = (bounds[index] as number) + tokens.length;
    }
    const inputs = {
      token_ids: hostTensor(Int32Array.from(spans.flatMap(({ tokens }) => tokens))),
      bounds: hostTensor(bounds),
      starts: hostTensor(Int32Array.from(spans, ({ start }) => start)),
      block_table: hostTensor(table, [spans.length, width]),
      wanted: hostTensor(Int32Array.from(wanted)),
    };
    const logits: Tensor = { type: 'float32', shape: [wanted.length, this.#spec.config.vocabSize], data: this.#logits };
    this.#session.run(inputs, { logits });
    return logits;
  }

  close(): void {
    this.#session.close();
    if (this.#weightMemory) freeHost(this.#weightMemory);
  }
}
