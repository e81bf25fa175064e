// Whole sets of weights beside the serving one, by their checkpoints' digests. They sleep and wake with it.
import type { Device } from '../../devices/device.js';
import type { DeviceTensors } from '../decoder/decoder.js';
import type { WeightSet } from './packing.js';
import { PlacedWeights } from './placed-weights.js';

export class FrozenWeights {
  private readonly sets = new Map<string, PlacedWeights>();
  /** The digest behind each name that spans may give. */
  names = new Map<string, string>();

  constructor(private readonly device: Device) {}

  get size(): number {
    return this.sets.size;
  }

  has(digest: string): boolean {
    return this.sets.has(digest);
  }

  /** Takes over these weights. With `awake` they go to the device now, which may be `OutOfMemory`. */
  add(digest: string, packed: WeightSet, awake: boolean): void {
    const set = new PlacedWeights(this.device);
    set.replace(packed);
    try {
      if (awake) set.place();
      set.fill();
    } catch (error) {
      set.free();
      throw error;
    }
    this.sets.set(digest, set);
  }

  /** Frees those that `goes` is true of. The decoder must be given `place()` before it runs again. */
  remove(goes: (digest: string) => boolean): void {
    for (const [digest, set] of this.sets) {
      if (!goes(digest)) continue;
      set.free();
      this.sets.delete(digest);
    }
  }

  /** Moves all sets to the device, and gives their tensors by name. */
  place(): Map<string, DeviceTensors> {
    for (const set of this.sets.values()) {
      set.place();
      set.fill();
    }
    const held = [...this.names].filter(([, digest]) => this.sets.has(digest));
    return new Map(held.map(([name, digest]) => [name, (this.sets.get(digest) as PlacedWeights).place()]));
  }

  evict(): void {
    for (const set of this.sets.values()) set.evict();
  }
}
