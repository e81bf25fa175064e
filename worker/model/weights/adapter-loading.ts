// From an adapter's folder to what the model runs: pairs of matrices for a slot, and merged tensors for the rest.
import { readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import type { ModelConfig } from '../../architectures/model-config.js';
import { openSource, type Source } from '../../ground/checkpoint/source.js';
import { freeHost, type HostMemory } from '../../ground/onnx/host-memory.js';
import { byteLength } from '../../ground/onnx/tensor.js';
import { Refusal } from '../../ground/refusal.js';
import { readAdapter, type SavedAdapter } from './adapter.js';
import { mergeAdapter } from './adapter-merging.js';
import { packAdapter } from './adapter-packing.js';
import type { LowRank } from './adapter-targets.js';
import { configOfUpdate, openWeights, weightNamed } from './base.js';
import { packWeights, type WeightLayout, type WeightSet } from './packing.js';

export interface PackedAdapter extends WeightSet {
  /** The parameters that it has in place of the base's. */
  merged?: WeightSet;
  /** aLoRA's. */
  invocation?: number[];
}

/** The folder of the serving weights, and the state of its files when they were read. */
export interface BaseFolder {
  folder: string;
  stamp: string;
}

export interface MergeOrder {
  base: BaseFolder;
  /** The most bytes that merged parameters may take. */
  room: number;
}

export function baseFolder(folder: string): BaseFolder {
  try {
    const names = readdirSync(folder).filter((name) => /^pytorch_model|\.safetensors$/.test(name));
    const states = names.map((name) => statSync(join(folder, name)));
    return { folder, stamp: `${states.map(({ ino, size, mtimeMs }) => [ino, size, mtimeMs])}` };
  } catch {
    return { folder, stamp: '' };
  }
}

type Order = MergeOrder & { config: ModelConfig; layout: WeightLayout; spare?: HostMemory };

export function loadAdapter(source: Source, order: Order): PackedAdapter {
  const { config, layout, spare } = order;
  const adapter = readAdapter(source, config, layout.adapterLimits?.rank ?? 0);
  const slotted = new Set([...layout.adapted.values()].flatMap(({ tensors }) => tensors));
  const [beside, within] = [new Map<string, LowRank>(), new Map<string, LowRank>()];
  for (const [module, change] of adapter.changes) {
    (slotted.has(module) && !change.magnitudes && !change.projected ? beside : within).set(module, change);
  }
  const { overwritten, copies, rows, config: settings } = adapter;
  const merges = settings.lora_bias || [within, overwritten, copies, rows].some(({ size }) => size > 0);
  const invocation = settings.alora_invocation_tokens?.length ? settings.alora_invocation_tokens : undefined;
  if (merges && invocation) {
    throw new Refusal("alora_invocation_tokens is supported only for plain pairs on the layers' projections.");
  }
  const merged = merges ? packMerged(adapter, within, order) : undefined;
  try {
    return { ...packAdapter(layout, beside, spare), merged, invocation };
  } catch (error) {
    if (merged) freeHost(merged.memory);
    throw error;
  }
}

function packMerged(adapter: SavedAdapter, changes: Map<string, LowRank>, order: Order): WeightSet {
  const { base, room, config, layout } = order;
  const expectUnchanged = (packed?: WeightSet) => {
    if (base.stamp && baseFolder(base.folder).stamp === base.stamp) return;
    if (packed) freeHost(packed.memory);
    const advice = 'Send them as a weight update first.';
    throw new Refusal(`This adapter is merged with the base weights, but ${base.folder} has changed. ${advice}`);
  };
  expectUnchanged();
  const source = openSource(base);
  const own = openWeights(source, configOfUpdate(source, config));
  const merged = mergeAdapter(own, adapter, changes);
  const weights = new Map([...own, ...merged]);
  const parameters = [...layout.parameters].filter(([, { tensors }]) => tensors.some((name) => merged.has(name)));
  const bytes = parameters
    .flatMap(([, { tensors }]) => tensors)
    .reduce((sum, name) => sum + byteLength({ type: 'float32', shape: weightNamed(weights, name).shape }), 0);
  if (bytes > room) {
    const mebibytes = (count: number) => Math.ceil(Math.max(count, 0) / 2 ** 20);
    throw new Refusal(`The adapter's merged weights need ${mebibytes(bytes)} MiB, and ${mebibytes(room)} are free.`);
  }
  const packed = packWeights({ ...layout, parameters: new Map(parameters) }, weights);
  expectUnchanged(packed);
  return packed;
}
