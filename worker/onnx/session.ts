import type { CApi, Handle } from './c-api.js';
import { byteLength, elementTypes, type Tensor } from './tensor.js';

export type Tensors = Record<string, Tensor>;

/** Tensors as onnxruntime takes them. */
interface Feeds {
  inputNames: string[];
  inputs: Handle[];
  outputNames: string[];
  outputs: Handle[];
}

/** Stands in for an empty array, which has no address. */
const nothing = new Uint8Array(128);

export class Session {
  readonly #api: CApi;
  readonly #handle: Handle;
  readonly #hostMemory: Handle;
  readonly #deviceMemory: Handle;
  #held: Feeds = { inputNames: [], inputs: [], outputNames: [], outputs: [] };

  constructor(api: CApi, handle: Handle, gpu: number | undefined) {
    this.#api = api;
    this.#handle = handle;
    this.#hostMemory = api.create('CreateMemoryInfo', 'Cpu', 0, 0, 0);
    this.#deviceMemory = api.create('CreateMemoryInfo', gpu === undefined ? 'Cpu' : 'Cuda', 0, gpu ?? 0, 0);
  }

  /** Adds these to every run, in place of those held so far. Wrapping hundreds of tensors for each run would be slow. */
  hold(inputs: Record<string, Tensor<bigint>>, outputs: Record<string, Tensor<bigint>>): void {
    const held = this.#wrap(inputs, outputs);
    this.#release(this.#held);
    this.#held = held;
  }

  /** Blocks until the results are in `outputs`. A tensor that is both an input and an output is updated in place. */
  run(inputs: Tensors, outputs: Tensors): void {
    const [own, held] = [this.#wrap(inputs, outputs), this.#held];
    try {
      const [given, wanted] = [own.inputs.concat(held.inputs), own.outputs.concat(held.outputs)];
      const inputNames = own.inputNames.concat(held.inputNames);
      const outputNames = own.outputNames.concat(held.outputNames);
      this.#api.call('Run', this.#handle, null, inputNames, given, given.length, outputNames, wanted.length, wanted);
    } finally {
      this.#release(own);
    }
  }

  close(): void {
    this.#release(this.#held);
    this.#api.release('Session', this.#handle);
    this.#api.release('MemoryInfo', this.#hostMemory);
    this.#api.release('MemoryInfo', this.#deviceMemory);
  }

  #wrap(inputs: Tensors, outputs: Tensors): Feeds {
    const values = new Map<Tensor, Handle>();
    const wrap = (tensor: Tensor) => {
      const value = values.get(tensor) ?? this.#createValue(tensor);
      values.set(tensor, value);
      return value;
    };
    return {
      inputNames: Object.keys(inputs),
      inputs: Object.values(inputs).map(wrap),
      outputNames: Object.keys(outputs),
      outputs: Object.values(outputs).map(wrap),
    };
  }

  #release({ inputs, outputs }: Feeds): void {
    for (const value of new Set([...inputs, ...outputs])) this.#api.release('Value', value);
  }

  #createValue(tensor: Tensor): Handle {
    const { type, shape, data } = tensor;
    const onDevice = typeof data === 'bigint';
    const bytes = onDevice ? byteLength(tensor) : data.byteLength;
    const [memory, pointer] = onDevice ? [this.#deviceMemory, data] : [this.#hostMemory, bytes > 0 ? data : nothing];
    const { code } = elementTypes[type];
    return this.#api.create('CreateTensorWithDataAsOrtValue', memory, pointer, bytes, shape, shape.length, code);
  }
}
