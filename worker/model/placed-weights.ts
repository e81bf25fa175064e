// Where the serving weights lie. A GPU has one copy, which every update overwrites, and the host then has none.
import type { Device } from '../onnx/device.js';
import { freeHost } from '../onnx/host-memory.js';
import { byteLength } from '../onnx/tensor.js';
import type { DeviceTensors } from './decoder.js';
import { layOut, type PackedWeights } from './packing.js';

export class PlacedWeights {
  /** On the CPU always, and otherwise until they have been moved to the device. */
  #host?: PackedWeights;
  #onDevice?: DeviceTensors;

  constructor(private readonly device: Device) {}

  /** Takes over these weights, in place of the last. They serve after `place` and `fill`. */
  replace(packed: PackedWeights | undefined): void {
    if (this.#host) freeHost(this.#host.memory);
    this.#host = packed;
  }

  /** The tensors for the device to read. It makes room for them the first time, and after `evict`. */
  place(): DeviceTensors {
    if (this.#onDevice) return this.#onDevice;
    const { tensors } = this.#host as PackedWeights;
    if (!this.device.upload) return tensors;
    const placed: DeviceTensors = {};
    for (const [name, tensor] of Object.entries(tensors)) {
      placed[name] = { ...tensor, data: this.device.allocate(byteLength(tensor)) };
    }
    this.#onDevice = placed;
    return placed;
  }

  /** Moves the weights into their place. */
  fill(): void {
    if (!this.#onDevice || !this.#host) return;
    for (const [name, tensor] of Object.entries(this.#host.tensors)) {
      this.device.upload?.(this.#onDevice[name]?.data as bigint, tensor.data, byteLength(tensor));
    }
    this.replace(undefined);
  }

  /** Brings the weights back to the host, as their folder may be gone. The device's memory can then be released. */
  evict(): void {
    if (this.#onDevice && !this.#host) {
      const packed = layOut(this.#onDevice);
      for (const [name, tensor] of Object.entries(packed.tensors)) {
        this.device.download?.(tensor.data, this.#onDevice[name]?.data as bigint, byteLength(tensor));
      }
      this.#host = packed;
    }
    this.#onDevice = undefined;
  }
}
