// Where the serving weights lie. A GPU has one copy, which every update overwrites, and the host then has none.
import type { Device } from '../../devices/device.js';
import { allocateHost, copyBytes, freeHost } from '../../ground/onnx/host-memory.js';
import { byteLength } from '../../ground/onnx/tensor.js';
import type { DeviceTensors } from '../decoder/decoder.js';
import { layOut, type WeightSet } from './packing.js';

export class PlacedWeights {
  /** On the CPU always, and otherwise until they have been moved to the device. */
  private host?: WeightSet;
  private onDevice?: DeviceTensors;

  constructor(private readonly device: Device) {}

  /** Takes over these weights, in place of the last. They serve after `place` and `fill`. */
  replace(packed: WeightSet | undefined): void {
    if (this.host) freeHost(this.host.memory);
    this.host = packed;
  }

  /** The tensors for the device to read. It makes room for them the first time, and after `evict`. */
  place(): DeviceTensors {
    if (this.onDevice) return this.onDevice;
    const { tensors } = this.host as WeightSet;
    if (!this.device.upload) return tensors;
    const placed: DeviceTensors = {};
    try {
      for (const [name, tensor] of Object.entries(tensors)) {
        placed[name] = { ...tensor, data: this.device.allocate(byteLength(tensor)) };
      }
    } catch (error) {
      this.freeOnDevice(placed);
      throw error;
    }
    this.onDevice = placed;
    return placed;
  }

  /** Moves the weights into their place. */
  fill(): void {
    if (!this.onDevice || !this.host) return;
    this.upload(this.host);
    this.replace(undefined);
  }

  /** The tensors of a `guest`, or else the serving ones, for the device to read until the next `fill` or `evict`. */
  lend(guest: WeightSet | undefined): DeviceTensors {
    const placed = this.place();
    if (!this.onDevice) return guest?.tensors ?? placed;
    if (guest) this.copyToHost();
    const missing = guest ?? this.host;
    if (missing) this.upload(missing);
    return placed;
  }

  /** Brings the weights back to the host, as their folder may be gone. The device's memory can then be released. */
  evict(): void {
    this.copyToHost();
    this.onDevice = undefined;
  }

  /** The same weights in new host memory, which the caller must free. */
  copy(): WeightSet {
    if (!this.host) return this.download(this.onDevice as DeviceTensors);
    const { memory: from, tensors } = this.host;
    const memory = allocateHost(from.bytes);
    copyBytes(memory.address, from.address, from.bytes);
    const moved = Object.entries(tensors).map(([name, tensor]) => [
      name,
      { ...tensor, data: tensor.data - from.address + memory.address },
    ]);
    return { memory, tensors: Object.fromEntries(moved) };
  }

  /** Gives its memory back, while the device goes on. */
  free(): void {
    this.freeOnDevice(this.onDevice ?? {});
    this.onDevice = undefined;
    this.replace(undefined);
  }

  private freeOnDevice(tensors: DeviceTensors): void {
    for (const { data } of Object.values(tensors)) this.device.free(data);
  }

  private upload({ tensors }: WeightSet): void {
    for (const [name, tensor] of Object.entries(tensors)) {
      this.device.upload?.(this.onDevice?.[name]?.data as bigint, tensor.data, byteLength(tensor));
    }
  }

  private copyToHost(): void {
    if (this.onDevice) this.host ??= this.download(this.onDevice);
  }

  private download(tensors: DeviceTensors): WeightSet {
    const packed = layOut(tensors);
    for (const [name, tensor] of Object.entries(packed.tensors)) {
      this.device.download?.(tensor.data, tensors[name]?.data as bigint, byteLength(tensor));
    }
    return packed;
  }
}
