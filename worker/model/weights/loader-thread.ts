// The body of a `WeightLoader`'s thread: reads a set of weights from its source, checks it and packs it.
import type { ModelConfig } from '../../architectures/model-config.js';
import { openSource, type SourceAddress } from '../../ground/checkpoint/source.js';
import type { HostMemory } from '../../ground/onnx/host-memory.js';
import { Refusal } from '../../ground/refusal.js';
import { loadAdapter, type MergeOrder } from './adapter-loading.js';
import { configOfUpdate, openWeights } from './base.js';
import { checkWritten } from './damage.js';
import { expectedTensors } from './expected-tensors.js';
import { packWeights, type WeightLayout, type WeightSet } from './packing.js';

export interface LoadOrder {
  kind: 'base' | 'adapter';
  address: SourceAddress;
  config: ModelConfig;
  layout: WeightLayout;
  /** Memory that the result may take. */
  spare?: HostMemory;
  /** Given for an adapter. */
  merging?: MergeOrder;
}

/** A `Refusal` would lose its class on the way between threads. */
export type LoadResult = WeightSet | { refusal: string };

export default function load({ kind, address, config, layout, spare, merging }: LoadOrder): LoadResult {
  try {
    const source = openSource(address);
    if (kind === 'adapter') return loadAdapter(source, { ...(merging as MergeOrder), config, layout, spare });
    const weights = openWeights(source, configOfUpdate(source, config));
    checkWritten(weights, expectedTensors(config));
    return packWeights(layout, weights, spare);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    return { refusal: error.message };
  }
}
