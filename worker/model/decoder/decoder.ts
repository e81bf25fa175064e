// Runs the model over the KV tensors: spans in, logits out. It knows blocks only as numbers, and nothing of sequences.
import type { ModelConfig } from '../../architectures/config.js';
import type { BlockCopy, Device } from '../../devices/device.js';
import { type AdapterLimits, type Operators, updated } from '../../devices/operators.js';
import { narrow } from '../../ground/onnx/floats.js';
import { copyBytes } from '../../ground/onnx/host-memory.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import type { Session } from '../../ground/onnx/session.js';
import { byteLength, type Tensor } from '../../ground/onnx/tensor.js';
import { DecodeGraphs } from './decode-graphs.js';
import { cutSpans, raggedFeeds, type Span, slotFeed, spareBlocks } from './feeds.js';
import { cacheNames, modelGraph } from './model-graph.js';
import { ropeTables } from './rope.js';

/** What stays the same when the weights change. */
export interface ModelSpec {
  config: ModelConfig;
  operators: Operators;
  adapters?: AdapterLimits;
}

export interface DecoderSizes {
  /** The most tokens in a sequence. */
  context: number;
  /** The most spans in a step, and the most rows of logits. */
  sequences: number;
  rows: number;
  /** No step is captured as a CUDA graph. */
  eager?: boolean;
}

export type DeviceTensors = Record<string, Tensor<bigint>>;

/** The keys and values of one block, in all layers. */
export function blockBytes({ config, operators }: ModelSpec): number {
  const shape = [2 * config.layers, operators.blockSize, config.kvHeads, config.headSize];
  return byteLength({ type: operators.precision, shape });
}

/** Its memory is the device's to release. */
export class Decoder {
  private readonly session: Session;
  private caches: DeviceTensors = {};
  private readonly rotation: DeviceTensors = {};
  private readonly logits: bigint | Float32Array;
  private weights: DeviceTensors = {};
  private adapters: DeviceTensors = {};
  private blocks = 0;
  private graphs?: DecodeGraphs;

  /** It can run once it has been given a cache and weights. */
  constructor(
    runtime: Runtime,
    private readonly device: Device,
    private readonly spec: ModelSpec,
    private readonly sizes: DecoderSizes,
  ) {
    const { config, operators } = spec;
    const logits = sizes.rows * config.vocabSize;
    this.logits = device.samplesOnHost ? new Float32Array(logits) : device.allocate(4 * logits);
    for (const [name, values] of Object.entries(ropeTables(config, sizes.context))) {
      const [table, bytes] = [this.allocate(sizes.context, config.headSize / 2), narrow(operators.precision, values)];
      if (device.upload) device.upload(table.data, bytes, bytes.length);
      else copyBytes(table.data, bytes, bytes.length);
      this.rotation[name] = table;
    }
    const settings = { operators: operators.custom, captures: device.replays && !sizes.eager };
    this.session = runtime.createSession(modelGraph(config, operators, spec.adapters), device.gpu, settings);
  }

  /** Replaces the cache with an empty one. With `trial`, no step is captured: another cache is to follow. */
  setCache(blocks: number, trial = false): void {
    const { blockSize } = this.spec.operators;
    this.freeCache();
    this.allocateCache(blocks);
    const limits = {
      ...this.sizes,
      blocks,
      blockSize,
      slots: Boolean(this.spec.adapters),
      eager: trial || this.sizes.eager,
    };
    if (this.device.replays) this.graphs = new DecodeGraphs(this.session, this.device, limits);
    this.hold();
  }

  /** Calls `use` over an empty cache of its own, and leaves the real one as it was. No step is replayed meanwhile. */
  withScratchCache<Result>(count: number, use: () => Result): Result {
    const { caches, blocks, graphs } = this;
    this.caches = {};
    this.graphs = undefined;
    try {
      this.allocateCache(count);
      this.hold();
      return use();
    } finally {
      this.freeCache();
      this.caches = caches;
      this.blocks = blocks;
      this.graphs = graphs;
      this.hold();
    }
  }

  /** On a device that replays, they must stay at their first addresses. */
  setWeights(weights: DeviceTensors): void {
    this.weights = weights;
    this.hold();
  }

  /** The inputs that hold the adapters' slots. This comes before the weights. */
  setAdapters(inputs: DeviceTensors): void {
    this.adapters = inputs;
  }

  copyBlocks(copies: BlockCopy[]): void {
    if (copies.length === 0) return;
    const buffers = Object.values(this.caches).map(({ data }) => data);
    this.device.copyWithin(buffers, copies, blockBytes(this.spec) / buffers.length);
  }

  /** Writes the spans into their blocks. `wanted` counts through all their tokens, and gives the logits' rows. */
  run(spans: Span[], wanted: number[]): Tensor {
    if (this.graphs && wanted.length === spans.length && spans.every(({ tokens }) => tokens.length === 1)) {
      this.graphs.run(spans, wanted, this.rows(wanted.length));
    } else {
      // Not every kernel of a GPU takes an empty tensor.
      const computed = wanted.length === 0 && this.device.gpu !== undefined ? [0] : wanted;
      const longest = this.spec.config.windows && this.spec.operators.longestWindowedSpan;
      const feeds = raggedFeeds(longest ? cutSpans(spans, longest) : spans, computed, spareBlocks(this.blocks).blank);
      if (this.spec.adapters) feeds.slots = slotFeed(spans);
      this.session.run(feeds, { logits: this.rows(computed.length) });
    }
    return this.rows(wanted.length);
  }

  close(): void {
    this.session.close();
  }

  private rows(count: number): Tensor {
    return { type: 'float32', shape: [count, this.spec.config.vocabSize], data: this.logits };
  }

  private allocate(...shape: number[]): Tensor<bigint> {
    const type = this.spec.operators.precision;
    return { type, shape, data: this.device.allocate(byteLength({ type, shape })) };
  }

  private allocateCache(blocks: number): void {
    const { config, operators } = this.spec;
    const shape = [spareBlocks(blocks).sink + 1, operators.blockSize, config.kvHeads, config.headSize];
    for (const name of Array.from({ length: config.layers }, (_, layer) => cacheNames(layer)).flat()) {
      this.caches[name] = this.allocate(...shape);
    }
    this.blocks = blocks;
  }

  private freeCache(): void {
    for (const { data } of Object.values(this.caches)) this.device.free(data);
    this.caches = {};
  }

  private hold(): void {
    const inPlace = this.spec.operators.custom ? [] : Object.entries(this.caches);
    const outputs = Object.fromEntries(inPlace.map(([name, cache]) => [updated(name), cache]));
    this.session.hold({ ...this.weights, ...this.adapters, ...this.caches, ...this.rotation }, outputs);
  }
}
