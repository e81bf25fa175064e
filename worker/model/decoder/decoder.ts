// Runs the model over the cache's tensors: spans in, logits out. It knows blocks only as numbers, and nothing of sequences.
import type { Program, Rotation } from '../../architectures/program.js';
import type { BlockCopy, Device } from '../../devices/device.js';
import { narrow } from '../../ground/onnx/floats.js';
import { copyBytes } from '../../ground/onnx/host-memory.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import type { Session } from '../../ground/onnx/session.js';
import type { Tensor } from '../../ground/onnx/tensor.js';
import { DecodeGraphs } from './decode-graphs.js';
import { cutSpans, raggedFeeds, type Span, slotFeed, spareBlocks, stateFeeds } from './feeds.js';
import { KeptRoutes } from './kept-routes.js';
import { ropeTables } from './rope.js';
import { type CacheSize, StateTensors } from './state-tensors.js';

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

const frozenSet = (name: string) => `frozen ${name}`;

/** Its memory is the device's to release. */
export class Decoder {
  readonly routes: KeptRoutes;
  /** How often it has begun to run. Each run overwrites the logits of the last. */
  runs = 0;
  private readonly session: Session;
  private cache?: StateTensors;
  private readonly rotation: DeviceTensors = {};
  private readonly logits: bigint | Float32Array;
  private weights: DeviceTensors = {};
  private adapters: DeviceTensors = {};
  private coarse?: DeviceTensors;
  private frozen = new Map<string, DeviceTensors>();
  private graphs?: DecodeGraphs;

  /** It can run once it has been given a cache and weights. */
  constructor(
    runtime: Runtime,
    private readonly device: Device,
    private readonly program: Program,
    private readonly sizes: DecoderSizes,
  ) {
    const { config, graph, operators } = program;
    const logits = sizes.rows * config.vocabSize;
    this.logits = device.samplesOnHost ? new Float32Array(logits) : device.allocate(4 * logits);
    this.routes = new KeptRoutes(device, program, sizes.sequences);
    for (const rotation of program.rotations) this.placeRotation(rotation);
    const settings = { operators: operators.custom, captures: device.replays && !sizes.eager };
    this.session = runtime.createSession(graph, device.provider, settings);
  }

  /** Replaces the cache with an empty one. With `trial`, no step is captured: another cache is to follow. */
  setCache(size: CacheSize, trial = false): void {
    const { graph, operators } = this.program;
    this.cache?.free();
    this.cache = undefined;
    this.cache = new StateTensors(this.device, this.program, size);
    const limits = {
      ...this.sizes,
      blocks: size.blocks,
      states: this.cache.states,
      blockSize: operators.blockSize,
      slots: Boolean(graph.adapterLimits),
      eager: trial || this.sizes.eager,
    };
    if (this.device.replays) this.graphs = new DecodeGraphs(this.session, this.device, limits);
    this.hold();
  }

  /** Calls `use` over an empty cache of its own, and leaves the real one as it was. No step is replayed meanwhile. */
  withScratchCache<Result>(blocks: number, use: () => Result): Result {
    const { cache, graphs } = this;
    const scratch = new StateTensors(this.device, this.program, { blocks });
    this.cache = scratch;
    this.graphs = undefined;
    try {
      this.hold();
      return use();
    } finally {
      scratch.free();
      this.cache = cache;
      this.graphs = graphs;
      this.hold();
    }
  }

  /** On a device that replays, they must stay at their first addresses. */
  setWeights(weights: DeviceTensors): void {
    this.weights = weights;
    this.hold();
  }

  /** What stands in for some of the weights in a `coarse` run. */
  setCoarseWeights(weights: DeviceTensors): void {
    this.coarse = weights;
    this.hold();
  }

  /** The sets of weights that spans may name. */
  setFrozen(sets: Map<string, DeviceTensors>): void {
    for (const name of this.frozen.keys()) this.session.letGo(frozenSet(name));
    this.frozen = sets;
    this.hold();
  }

  /** The inputs that hold the adapters' slots. This comes before the weights. */
  setAdapters(inputs: DeviceTensors): void {
    this.adapters = inputs;
  }

  copyBlocks(copies: BlockCopy[]): void {
    if (copies.length > 0) this.cache?.copyBlocks(copies);
    this.routes.copyBlocks(copies);
  }

  /** Writes the spans, which are of one set of weights, into their blocks. `wanted` counts through all their tokens, and gives the logits' rows. */
  run(spans: Span[], wanted: number[], coarse = false): Tensor {
    this.runs++;
    const frozen = spans[0]?.frozen;
    const set = frozen ? frozenSet(frozen) : coarse ? 'coarse' : '';
    // A replay reads the addresses of the serving weights.
    if (this.graphs && !frozen && wanted.length === spans.length && spans.every(({ tokens }) => tokens.length === 1)) {
      this.graphs.run(spans, wanted, this.rows(wanted.length), (rows) => this.routes.replayedOutputs(rows));
      this.routes.afterReplay(spans);
    } else {
      const { graph, operators } = this.program;
      const computed = wanted.length === 0 && operators.needsRows ? [0] : wanted;
      const pieces = graph.longestSpan < Infinity ? cutSpans(spans, graph.longestSpan) : spans;
      const { blocks, states } = this.cache as StateTensors;
      const feeds = raggedFeeds(pieces, computed, spareBlocks(blocks).blank);
      if (states > 0) Object.assign(feeds, stateFeeds(spans, spareBlocks(states).blank));
      if (graph.adapterLimits) feeds.slots = slotFeed(spans);
      this.routes.during(spans, (outputs) =>
        this.session.run(feeds, { logits: this.rows(computed.length), ...outputs }, undefined, set),
      );
    }
    return this.rows(wanted.length);
  }

  /** Copies these rows of the last run's logits over its first ones, which none of them may be. */
  gather(rows: number[]): Tensor {
    const { logits } = this;
    const width = this.program.config.vocabSize;
    const copies = rows.map((from, to) => ({ from, to }));
    if (typeof logits === 'bigint') this.device.copyWithin([logits], copies, 4 * width);
    else for (const { from, to } of copies) logits.copyWithin(to * width, from * width, (from + 1) * width);
    return this.rows(rows.length);
  }

  close(): void {
    this.session.close();
  }

  private rows(count: number): Tensor {
    return { type: 'float32', shape: [count, this.program.config.vocabSize], data: this.logits };
  }

  private placeRotation({ rope, tables }: Rotation): void {
    const { device, sizes } = this;
    const type = this.program.operators.precision;
    for (const [index, values] of ropeTables(rope, sizes.context).entries()) {
      const bytes = narrow(type, values);
      const data = device.allocate(bytes.length);
      if (device.upload) device.upload(data, bytes, bytes.length);
      else copyBytes(data, bytes, bytes.length);
      this.rotation[tables[index] as string] = { type, shape: [sizes.context, rope.size / 2], data };
    }
  }

  private hold(): void {
    const states = this.cache?.tensors ?? {};
    const outputs: DeviceTensors = {};
    for (const [name, tensor] of Object.entries(states)) {
      const output = this.program.graph.updates.get(name);
      if (output) outputs[output] = tensor;
    }
    const inputs = { ...this.weights, ...this.adapters, ...states, ...this.rotation };
    this.session.hold(inputs, outputs);
    for (const [name, weights] of this.frozen) this.session.hold({ ...inputs, ...weights }, outputs, frozenSet(name));
    if (this.coarse) this.session.hold({ ...inputs, ...this.coarse }, outputs, 'coarse');
  }
}
