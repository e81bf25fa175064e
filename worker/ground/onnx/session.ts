import type { CApi, Handle } from './c-api.js';
import type { Provider } from './provider.js';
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

const noFeeds: Feeds = { inputNames: [], inputs: [], outputNames: [], outputs: [] };

/** The ID of a run that is not to be captured. One without any ID would be, and the next would replay it. */
const uncaptured = -1;

export class Session {
  private readonly api: CApi;
  private readonly handle: Handle;
  private readonly hostMemory: Handle;
  private readonly deviceMemory: Handle;
  /** By graph ID. */
  private readonly runOptions = new Map<number, Handle>();
  private allocator?: Handle;
  /** By name. */
  private readonly held = new Map<string, Feeds>();

  constructor(
    api: CApi,
    handle: Handle,
    private readonly provider: Provider | undefined,
    private readonly onClose: () => void,
  ) {
    const [kind, index] = provider?.memory ?? ['Cpu', 0];
    this.api = api;
    this.handle = handle;
    this.hostMemory = api.create('CreateMemoryInfo', 'Cpu', 0, 0, 0);
    this.deviceMemory = api.create('CreateMemoryInfo', kind, 0, index, 0);
  }

  /**
   * Adds these to every run that names this set, in place of what it held so far. Wrapping hundreds of tensors for each
   * run would be slow.
   */
  hold(inputs: Record<string, Tensor<bigint>>, outputs: Record<string, Tensor<bigint>>, set = ''): void {
    const held = this.wrap(inputs, outputs);
    this.letGo(set);
    this.held.set(set, held);
  }

  letGo(set: string): void {
    this.release(this.held.get(set) ?? noFeeds);
    this.held.delete(set);
  }

  /**
   * Blocks until the results are in `outputs`. A tensor that is both an input and an output is updated in place.
   * With a `graphId`, which must be new, the model runs several times and is captured for `replay`.
   */
  run(inputs: Tensors, outputs: Tensors, graphId = uncaptured, set = ''): void {
    const own = this.wrap(inputs, outputs);
    const held = this.held.get(set) ?? noFeeds;
    try {
      const given = own.inputs.concat(held.inputs);
      const wanted = own.outputs.concat(held.outputs);
      const inputNames = own.inputNames.concat(held.inputNames);
      const outputNames = own.outputNames.concat(held.outputNames);
      const options = this.options(graphId);
      this.api.call('Run', this.handle, options, inputNames, given, given.length, outputNames, wanted.length, wanted);
    } finally {
      this.release(own);
    }
  }

  /** Repeats a captured run, on whatever now lies at the addresses that it used. */
  replay(graphId: number): void {
    this.api.call('Run', this.handle, this.options(graphId), null, null, 0, null, 0, null);
  }

  /** Memory of the session's device. It must be freed before the session closes. */
  allocate(bytes: number): bigint {
    return this.api.create('AllocatorAlloc', this.deviceAllocator(), bytes);
  }

  free(address: bigint): void {
    this.api.call('AllocatorFree', this.deviceAllocator(), address);
  }

  /** What it has taken of its device for the values within a run. */
  arenaBytes(): number {
    if (!this.provider?.hasArena) return 0;
    const statistics = this.api.create('AllocatorGetStats', this.deviceAllocator());
    const bytes = Number(this.api.lookUp(statistics, 'TotalAllocated'));
    this.api.release('KeyValuePairs', statistics);
    return bytes;
  }

  close(): void {
    for (const held of this.held.values()) this.release(held);
    for (const options of this.runOptions.values()) this.api.release('RunOptions', options);
    if (this.allocator) this.api.release('Allocator', this.allocator);
    this.api.release('Session', this.handle);
    this.api.release('MemoryInfo', this.hostMemory);
    this.api.release('MemoryInfo', this.deviceMemory);
    this.onClose();
  }

  private deviceAllocator(): Handle {
    this.allocator ??= this.api.create('CreateAllocator', this.handle, this.deviceMemory);
    return this.allocator;
  }

  private options(graphId: number): Handle {
    const known = this.runOptions.get(graphId);
    if (known) return known;
    const options = this.api.create('CreateRunOptions');
    this.api.call('AddRunConfigEntry', options, 'gpu_graph_id', String(graphId));
    this.runOptions.set(graphId, options);
    return options;
  }

  private wrap(inputs: Tensors, outputs: Tensors): Feeds {
    const values = new Map<Tensor, Handle>();
    const wrap = (tensor: Tensor) => {
      const value = values.get(tensor) ?? this.createValue(tensor);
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

  private release({ inputs, outputs }: Feeds): void {
    for (const value of new Set([...inputs, ...outputs])) this.api.release('Value', value);
  }

  private createValue(tensor: Tensor): Handle {
    const { type, shape, data } = tensor;
    const onDevice = typeof data === 'bigint';
    const bytes = Math.min(byteLength(tensor), onDevice ? Infinity : data.byteLength);
    const [memory, pointer] = onDevice ? [this.deviceMemory, data] : [this.hostMemory, bytes > 0 ? data : nothing];
    const { code } = elementTypes[type];
    return this.api.create('CreateTensorWithDataAsOrtValue', memory, pointer, bytes, shape, shape.length, code);
  }
}
