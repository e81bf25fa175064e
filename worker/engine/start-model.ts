// Puts a checkpoint on its device, with as large a cache as is then left.

import type { ModelSpec } from '../model/decoder.js';
import { loadWeights } from '../model/loader.js';
import { Model } from '../model/model.js';
import { type Device, OutOfMemory } from '../onnx/device.js';
import type { Runtime } from '../onnx/runtime.js';
import { type Plan, plan, type SizeOptions } from './plan.js';

export async function startModel(
  runtime: Runtime,
  device: Device,
  spec: ModelSpec,
  options: SizeOptions & { folder: string },
): Promise<{ model: Model; sizes: Plan }> {
  let sizes = plan(options, spec, device);
  const model = new Model(runtime, device, spec, sizes);
  model.setWeights(await loadWeights({ folder: options.folder, config: spec.config, layout: model.layout }));
  try {
    model.wake(() => {
      if (typeof device.gpu === 'number') {
        // Should another process have freed memory meanwhile, the steps still cannot outgrow what the model was made for.
        const measured = plan({ ...options, maxNumSeqs: sizes.sequences }, spec, device);
        sizes = { ...measured, context: Math.min(measured.context, sizes.context) };
      }
      return sizes.blocks;
    });
  } catch (error) {
    if (!(error instanceof OutOfMemory)) throw error;
    const advice = 'Free some, or lower --max-num-seqs or --kv-memory.';
    throw new Error(`${device.name} has too little free memory for this model. ${advice} ${error.message}`);
  }
  return { model, sizes };
}
