// Reads a LoRA adapter as PEFT saves it.
import type { ModelConfig } from '../../architectures/model-config.js';
import type { Source } from '../../ground/checkpoint/source.js';
import type { SourceTensor } from '../../ground/checkpoint/source-tensor.js';
import { checkedWeight, valuesOf } from '../../ground/checkpoint/weight.js';
import { ADAPTER_CONFIG } from '../../ground/hub/model-files.js';
import { Refusal } from '../../ground/refusal.js';
import { readAdapterConfig } from './adapter-config.js';
import { largest } from './damage.js';
import { expectedTensors, underOwnNames } from './expected-tensors.js';

/** A linear module's output gains `b` [outputs, rank] times `a` [rank, inputs] times its input. `b` is scaled. */
export interface LowRank {
  rank: number;
  a: Float32Array;
  b: Float32Array;
}

const WEIGHTS = 'adapter_model.safetensors';

/** The value under the first pattern that matches the end of the module's name. */
function patterned(patterns: Record<string, number> | null | undefined, module: string): number | undefined {
  return Object.entries(patterns ?? {}).find(([pattern]) => {
    try {
      return new RegExp(`^(.*\\.)?(${pattern})$`).test(module);
    } catch {
      throw new Refusal(`${ADAPTER_CONFIG}: the pattern ${pattern} is not supported.`);
    }
  })?.[1];
}

/** The adapter's change to each module that it has, by transformers' name for that module. */
export function readAdapter(source: Source, model: ModelConfig, mostRank: number): Map<string, LowRank> {
  const missing = [ADAPTER_CONFIG, WEIGHTS].find((name) => !source.has(name));
  if (missing) throw new Refusal(`The adapter has no ${missing}.`);
  const config = readAdapterConfig(source);
  const declared = expectedTensors(model);
  const pairs = new Map<string, Partial<Record<string, SourceTensor>>>();
  for (const [name, tensor] of underOwnNames(source.tensors(WEIGHTS), model)) {
    // A live model's state has the adapter's own name before "weight".
    const [, module = '', side = ''] = /^(.+)\.lora_([AB])(?:\.\w+)?\.weight$/.exec(name) ?? [];
    if (!declared.get(`${module}.weight`)?.adaptable || pairs.get(module)?.[side]) {
      throw new Refusal(`${WEIGHTS} has ${name}, which is not the one lora_A or lora_B of a layer's projection.`);
    }
    pairs.set(module, { ...pairs.get(module), [side]: tensor });
  }
  if (pairs.size === 0) throw new Refusal(`${WEIGHTS} has no tensor.`);

  const changes = [...pairs].map(([module, pair]): [string, LowRank] => {
    const rank = patterned(config.rank_pattern, module) ?? config.r;
    if (rank > mostRank) throw new Refusal(`${module} has rank ${rank}, but --max-lora-rank is ${mostRank}.`);
    const [outputs = 0, inputs = 0] = declared.get(`${module}.weight`)?.shape ?? [];
    const alpha = patterned(config.alpha_pattern, module) ?? config.lora_alpha;
    const a = values(`${module}.lora_A.weight`, [rank, inputs], pair.A, 1);
    const b = values(
      `${module}.lora_B.weight`,
      [outputs, rank],
      pair.B,
      alpha / (config.use_rslora ? rank ** 0.5 : rank),
    );
    // Training starts one of the two from zero, and could never move both from there.
    if (![a, b].some((each) => each.some(Boolean))) {
      throw new Refusal(
        `${module}'s lora_A and lora_B are both zeros, so the adapter seems to be only partly written.`,
      );
    }
    return [module, { rank, a, b }];
  });
  return new Map(changes);
}

function values(name: string, shape: number[], tensor: SourceTensor | undefined, scale: number): Float32Array {
  if (!tensor) throw new Refusal(`${WEIGHTS} lacks the tensor ${name}.`);
  const result = valuesOf(checkedWeight(name, shape, tensor));
  for (let at = 0; at < result.length; at++) {
    const value = (result[at] as number) * scale;
    if (Math.abs(value) > largest) throw new Refusal(`${name} holds values so large that the model would overflow.`);
    result[at] = value;
  }
  return result;
}
