// Runs the model over the KV tensors. It knows slots only as numbers, and nothing of sequences.
import type { Device } from '../onnx/device.js';
import type { Runtime, Session } from '../onnx/runtime.js';
import { byteLength, hostTensor, int64s, type Tensor } from '../onnx/tensor.js';
import type { ModelSpec } from './model-graph.js';
import { type SampleRow, Sampler, type Scored } from './sampler.js';

/** Copies the keys and values of positions `start` to `end` from one slot to another. */
export interface SlotCopy {
  from: number;
  to: number;
  start: number;
  end: number;
}

/** Adjacent tokens of one slot. */
export interface Chunk {
  slot: number;
  start: number;
  tokenIds: number[];
  /** The tokens that follow the chunk's last `targets.length` positions, to be scored. */
  targets: number[];
  alternatives: number;
}

/** What a decode step writes into one slot. Without `row`, the token is a dummy and nothing is sampled. */
export interface Feed {
  tokenId: number;
  position: number;
  row?: SampleRow;
}

/** A session of `modelGraph`. */
type Model = Pick<Session, 'run' | 'close'>;

export function slotBytes({ config, precision, capacity }: ModelSpec): number {
  return byteLength({ type: precision, shape: [2 * config.layers, config.kvHeads, capacity, config.headSize] });
}

/** How many positions one run may score: their logits take 32 MiB at most, or else they are 32. */
export function maxScoredRows(vocabSize: number): number {
  return Math.min(Math.max(Math.floor(2 ** 23 / vocabSize), 32), 512);
}

export class Runner {
  readonly #device: Device;
  readonly #spec: ModelSpec;
  readonly #sampler: Sampler;
  /** Each layer's keys, then its values: [slots, kv heads, capacity, head size]. */
  readonly #caches: bigint[];
  readonly #logits: bigint;
  #model: Model;

  /** Takes over the session `model`. */
  constructor(runtime: Runtime, device: Device, spec: ModelSpec, slots: number, model: Model) {
    const { layers, vocabSize } = spec.config;
    this.#device = device;
    this.#spec = spec;
    this.#model = model;
    this.#caches = Array.from({ length: 2 * layers }, () => device.allocate((slots * slotBytes(spec)) / (2 * layers)));
    this.#logits = device.allocate(Math.max(slots, maxScoredRows(vocabSize)) * vocabSize * 4);
    this.#sampler = new Sampler(runtime, device, vocabSize, slots);
  }

  /** Writes a chunk into its slot, and scores its targets. */
  prefill({ slot, start, tokenIds, targets, alternatives }: Chunk): Scored[] {
    const wanted = targets.map((_, at) => tokenIds.length - targets.length + at);
    const logits = this.#forward(slot, tokenIds, [start + tokenIds.length - 1], wanted);
    return this.#sampler.score(logits, targets, alternatives);
  }

  /** Writes one token into each slot from 0 on, and samples the next for those that have a row. */
  decode(feeds: Feed[]): Scored[] {
    const tokenIds = feeds.map(({ tokenId }) => tokenId);
    const positions = feeds.map(({ position }) => position);
    const wanted = feeds.flatMap(({ row }, slot) => (row ? [slot] : []));
    const rows = feeds.flatMap(({ row }) => row ?? []);
    return this.#sampler.sample(this.#forward(0, tokenIds, positions, wanted), rows);
  }

  copy({ from, to, start, end }: SlotCopy): void {
    const copies = this.#caches.map((cache) => ({
      from: cache + BigInt(this.#offset(from, start)),
      to: cache + BigInt(this.#offset(to, start)),
      bytes: this.#offset(0, end - start),
      rows: this.#spec.config.kvHeads,
      pitch: this.#offset(0, this.#spec.capacity),
    }));
    this.#device.copy(copies);
  }

  /** Takes over a session with other weights. The cache stays as it is. */
  replaceModel(model: Model): void {
    this.#model.close();
    this.#model = model;
  }

  close(): void {
    this.#model.close();
    this.#sampler.close();
  }

  /** Where a position of a slot's first head lies in each cache, in bytes. */
  #offset(slot: number, position: number): number {
    const { config, precision, capacity } = this.#spec;
    return byteLength({ type: precision, shape: [slot * config.kvHeads * capacity + position, config.headSize] });
  }

  #forward(firstSlot: number, tokenIds: number[], lastPositions: number[], wanted: number[]): Tensor {
    const { config, precision, capacity } = this.#spec;
    const batch = lastPositions.length;
    const logits: Tensor = { type: 'float32', shape: [wanted.length, config.vocabSize], data: this.#logits };
    const inputs: Record<string, Tensor> = {
      token_ids: hostTensor(Int32Array.from(tokenIds)),
      batch_shape: int64s([batch, tokenIds.length / batch, -1]),
      last_position: hostTensor(Int32Array.from(lastPositions)),
      longest: hostTensor(Int32Array.of(Math.max(...lastPositions) + 1), []),
      wanted: hostTensor(Int32Array.from(wanted)),
    };
    const outputs: Record<string, Tensor> = { logits };
    const shape = [batch, config.kvHeads, capacity, config.headSize];
    const offset = BigInt(this.#offset(firstSlot, 0));
    for (const [index, address] of this.#caches.entries()) {
      const cache = { type: precision, shape, data: address + offset };
      inputs[`past.${index}`] = cache;
      outputs[`present.${index}`] = cache;
    }
    this.#model.run(inputs, outputs);
    return logits;
  }
}
