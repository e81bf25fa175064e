// Which adapter is in which slot of the graph's adapter inputs. Slots count from 1, and 0 is the base model.
// The adapters themselves stay in the host's memory, from where the CPU reads them and a GPU is filled after a sleep.
import type { Device } from '../../devices/device.js';
import { adapterTensors, type ModelGraph } from '../../devices/model-graph.js';
import { copyBytes } from '../../ground/onnx/host-memory.js';
import { byteLength, type Tensor } from '../../ground/onnx/tensor.js';
import type { DeviceTensors } from '../decoder/decoder.js';
import type { WeightSet } from './packing.js';

export class AdapterSlots {
  private readonly slots: (WeightSet | undefined)[];
  private inputs?: DeviceTensors;

  constructor(
    private readonly device: Device,
    private readonly graph: Pick<ModelGraph, 'adapterInputs' | 'adapterLimits'>,
  ) {
    this.slots = Array(graph.adapterLimits?.count ?? 0).fill(undefined);
  }

  slotOf(adapter: WeightSet): number {
    return this.slots.indexOf(adapter) + 1;
  }

  /** Returns the adapter's slot. If it has none, it gets an empty one, or else that of one that is not `busy`. */
  take(adapter: WeightSet, busy: WeightSet[]): number {
    if (this.slotOf(adapter)) return this.slotOf(adapter);
    const empty = this.slots.indexOf(undefined);
    const index = empty >= 0 ? empty : this.slots.findIndex((other) => !busy.includes(other as WeightSet));
    if (index < 0) throw new Error('Every slot has an adapter that is in use.');
    this.slots[index] = adapter;
    this.write(index);
    return index + 1;
  }

  /** This must come before an adapter is freed. */
  vacate(adapter: WeightSet): void {
    if (this.slotOf(adapter)) this.slots[this.slotOf(adapter) - 1] = undefined;
  }

  /** Calls `use` with a slot that holds this adapter meanwhile. All slots may be taken, so it borrows the last. */
  withGuest<Result>(adapter: WeightSet, use: (slot: number) => Result): Result {
    const index = this.slots.length - 1;
    const resident = this.slots[index];
    try {
      this.slots[index] = adapter;
      this.write(index);
      return use(index + 1);
    } finally {
      this.slots[index] = resident;
      this.write(index);
    }
  }

  /** Makes the inputs on the device, with every adapter in its slot. */
  place(): DeviceTensors {
    const inputs: DeviceTensors = {};
    for (const [name, form] of this.graph.adapterInputs)
      inputs[name] = { ...form, data: this.device.allocate(byteLength(form)) };
    this.inputs = inputs;
    for (const index of this.slots.keys()) this.write(index);
    return inputs;
  }

  /** The device is about to release its memory. */
  evict(): void {
    this.inputs = undefined;
  }

  private write(index: number): void {
    const inputs = this.inputs;
    const tensors = this.slots[index]?.tensors;
    if (!inputs || !tensors) return;
    for (const [name, input] of Object.entries(inputs)) {
      if (this.device.upload) this.upload(name, input, index);
      else {
        const addresses = BigUint64Array.from(adapterTensors(name), (tensor) => tensors[tensor]?.data ?? 0n);
        copyBytes(input.data + BigInt((index + 1) * addresses.byteLength), addresses, addresses.byteLength);
      }
    }
  }

  private upload(name: string, input: Tensor<bigint>, index: number): void {
    const bytes = byteLength(input) / this.slots.length;
    const sources = this.slots.map((adapter) => adapter?.tensors[name]?.data);
    if (this.device.replays) {
      this.device.upload?.(input.data + BigInt(index * bytes), sources[index] as bigint, bytes);
      return;
    }
    // This device's buffers can only be written whole.
    const whole = new Uint8Array(byteLength(input));
    for (const [slot, source] of sources.entries()) if (source) copyBytes(whole.subarray(slot * bytes), source, bytes);
    this.device.upload?.(input.data, whole, whole.length);
  }
}
