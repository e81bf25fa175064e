// Puts a checkpoint on its device, with as large a cache as is then left.

import type { Device } from '../../devices/device.js';
import { openSource } from '../../ground/checkpoint/source.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import { OutOfMemory } from '../../ground/out-of-memory.js';
import { Model } from '../../model/model.js';
import type { ModelSpec } from '../../model/model-spec.js';
import { openWeights } from '../../model/weights/base.js';
import { packWeights } from '../../model/weights/packing.js';
import { type Plan, plan, type SizeOptions } from './plan.js';

export function startModel(
  runtime: Runtime,
  device: Device,
  spec: ModelSpec,
  options: SizeOptions & { folder: string },
): { model: Model; sizes: Plan } {
  let sizes = plan(options, spec, device);
  const model = new Model(runtime, device, spec, sizes);
  model.setWeights(packWeights(model.layout, openWeights(openSource(options), spec.config)));
  try {
    model.wake(() => {
      if (device.budgetsLast) {
        // Should another process have freed memory meanwhile, the steps still cannot outgrow what the model was made for.
        const measured = plan({ ...options, maxNumSeqs: sizes.sequences }, spec, device);
        sizes = { ...measured, context: Math.min(measured.context, sizes.context) };
      }
      return sizes;
    });
  } catch (error) {
    if (!(error instanceof OutOfMemory)) throw error;
    const advice = 'Free some, or lower --max-num-seqs or --kv-memory.';
    throw new Error(`${device.name} has too little free memory for this model. ${advice} ${error.message}`);
  }
  return { model, sizes };
}
