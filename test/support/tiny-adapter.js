/** Writes LoRA adapters as PEFT saves them, and the checkpoints that they make when merged. */
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { readModelConfig } from '#worker/architectures/config.js';
import { expectedTensors } from '#worker/model/weights/expected-tensors.js';
import { safetensors, temporaryFolder, tinyCheckpoint, unitNoise } from './tiny-checkpoint.js';

/**
 * Returns its `folder`, and `merged(options)`, which writes tinyCheckpoint(options) with the adapter added to the weights.
 * `config` overrides adapter_config.json, and `edit` changes the list of tensors that is saved.
 */
export function tinyAdapter(model, options = {}) {
  const { seed = 1, rank = 4, modules = /_proj$/, gain = 0.2, config, edit = (all) => all } = options;
  const { folder = temporaryFolder() } = options;
  const noise = unitNoise(seed + 1000);
  const matrix = (shape, spread) => ({
    shape,
    values: new Float32Array(shape[0] * shape[1]).map(() => spread * noise()),
  });
  const changes = new Map();
  // Experts get an adapter only where each can have modules of its own.
  const tensorsOf = ([name, { shape, spellings }]) => (shape.length === 3 && spellings?.[0]) || { name, shape };
  for (const { name, shape } of [...expectedTensors(readModelConfig(model))].flatMap(tensorsOf)) {
    const [outputs, inputs] = shape;
    if (!modules.test(name.replace(/\.weight$/, '')) || shape.length !== 2) continue;
    changes.set(name, { A: matrix([rank, inputs], inputs ** -0.5), B: matrix([outputs, rank], gain * rank ** -0.5) });
  }
  const tensors = [...changes].flatMap(([name, pair]) =>
    Object.entries(pair).map(([side, tensor]) => ({
      name: `base_model.model.${name.replace('.weight', `.lora_${side}.weight`)}`,
      ...tensor,
    })),
  );
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, 'adapter_model.safetensors'), safetensors(edit(tensors), 'F32'));
  writeFileSync(
    join(folder, 'adapter_config.json'),
    JSON.stringify({ peft_type: 'LORA', r: rank, lora_alpha: 2 * rank, ...config }),
  );

  const merge = (tensor) => {
    const { A, B } = changes.get(tensor.name) ?? {};
    if (!A) return tensor;
    const inputs = tensor.shape[1];
    const values = tensor.values.map((weight, at) => {
      const [row, column] = [Math.floor(at / inputs), at % inputs];
      let sum = 0;
      for (let inner = 0; inner < rank; inner++)
        sum += B.values[row * rank + inner] * A.values[inner * inputs + column];
      return weight + 2 * sum;
    });
    return { ...tensor, values };
  };
  return { folder, merged: (checkpoint) => tinyCheckpoint({ ...checkpoint, edit: merge }) };
}
