// An int8 copy of the serving weights' matrices, which proposes drafts. It is made from the packed weights, so it follows
// an update from any source, and only when it is wanted, so a worker whose batches are full never pays for it.
import { embeddingName } from '../../architectures/blocks/vocabulary.js';
import type { Quantizer } from '../../devices/device.js';
import { freeHost } from '../../ground/onnx/host-memory.js';
import type { DeviceTensors } from '../decoder/decoder.js';
import { layOut, type WeightLayout, type WeightSet } from './packing.js';

export class CoarseWeights {
  readonly bytes: number;
  private readonly forms: Record<string, { type: 'uint8'; shape: [number] }> = {};
  private copy?: WeightSet;
  /** The parameters whose copy is missing or out of date. */
  private pending: string[] = [];

  /** Any of the model's sets of weights can give the sizes. */
  constructor(
    private readonly quantizer: Quantizer,
    { parameters }: WeightLayout,
    weights: DeviceTensors,
  ) {
    for (const [name, { form, tensors }] of parameters) {
      if (typeof form !== 'object' || tensors[0] === embeddingName) continue;
      this.forms[name] = { type: 'uint8', shape: [quantizer.bytes(weights[name]?.data as bigint)] };
    }
    this.bytes = Object.values(this.forms).reduce((sum, { shape }) => sum + shape[0], 0);
    this.outdate();
  }

  get current(): boolean {
    return this.pending.length === 0;
  }

  outdate(): void {
    this.pending = Object.keys(this.forms);
  }

  /** Copies matrices for about this long. Returns the copy's tensors once it is current. */
  catchUp(serving: DeviceTensors, ms: number): DeviceTensors | undefined {
    this.copy ??= layOut(this.forms);
    const { tensors } = this.copy;
    const end = performance.now() + ms;
    for (let name = this.pending.pop(); name; name = this.pending.pop()) {
      this.quantizer.write(serving[name]?.data as bigint, tensors[name]?.data as bigint);
      if (performance.now() > end) break;
    }
    return this.current ? tensors : undefined;
  }

  /** It can be made again. */
  free(): void {
    if (this.copy) freeHost(this.copy.memory);
    this.copy = undefined;
    this.outdate();
  }
}
