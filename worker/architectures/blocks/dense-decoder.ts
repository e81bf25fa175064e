// Llama's layers, which other families have too: attention and then a gated MLP, each behind an RMS norm.
import { smallWindow } from '../architecture.js';
import type { ModelConfig } from '../model-config.js';
import type { Program } from '../program.js';
import { attention } from './attention.js';
import { gatedMlp } from './gated-mlp.js';
import { embed, head } from './vocabulary.js';

export interface DenseSettings {
  qkvBias: boolean;
  outputBias: boolean;
  mlpBias: boolean;
  /** Queries and keys are normalized for each head. */
  qkNorm: boolean;
  /** For each layer, how many positions a token sees, its own included, or 0 for all. Absent if no layer slides. */
  windows?: number[];
  /** The layers whose queries and keys are not rotated. Absent if there is none. */
  unrotatedLayers?: number[];
}

export const denseMiniature = ({ windows }: DenseSettings) => ({ windows: windows && [smallWindow, 0] });

export function denseDecoder(program: Program, config: ModelConfig<DenseSettings>): string {
  let hidden = embed(program);
  for (let index = 0; index < config.layers; index++) {
    const layer = `model.layers.${index}`;
    hidden = attention(program, hidden, {
      module: `${layer}.self_attn`,
      norm: program.norm(`${layer}.input_layernorm`),
      qkvBias: config.qkvBias,
      outputBias: config.outputBias,
      headNorms: config.qkNorm ? {} : undefined,
      window: config.windows?.[index],
      rotation: config.unrotatedLayers?.includes(index) ? undefined : program.rotation(),
      last: index === config.layers - 1,
    });
    hidden = gatedMlp(program, hidden, {
      module: `${layer}.mlp`,
      norm: program.norm(`${layer}.post_attention_layernorm`),
      width: config.intermediateSize,
      bias: config.mlpBias,
    });
  }
  return head(program, hidden, { norm: program.norm('model.norm') });
}
