import type { ModelConfig } from '../checkpoint/config.js';

/** The cosine and sine of each position's angles. Angles round to float32 where transformers' do. */
export function ropeTables(config: ModelConfig, positions: number): { cos: Float32Array; sin: Float32Array } {
  const pairs = config.headSize / 2;
  const cos = new Float32Array(positions * pairs);
  const sin = new Float32Array(positions * pairs);
  for (let pair = 0; pair < pairs; pair++) {
    const base = Math.fround(1 / Math.fround(config.ropeTheta ** Math.fround(pair / pairs)));
    const frequency = Math.fround(scaled(base, config.llama3Rope));
    for (let position = 0; position < positions; position++) {
      const angle = Math.fround(position * frequency);
      cos[position * pairs + pair] = Math.cos(angle);
      sin[position * pairs + pair] = Math.sin(angle);
    }
  }
  return { cos, sin };
}

/** Llama 3 slows the long waves down, keeps the short ones, and blends those between. */
function scaled(frequency: number, llama3: ModelConfig['llama3Rope']): number {
  if (!llama3) return frequency;
  const turns = (llama3.original_max_position_embeddings * frequency) / (2 * Math.PI);
  const blend = (turns - llama3.low_freq_factor) / (llama3.high_freq_factor - llama3.low_freq_factor);
  const kept = Math.min(Math.max(blend, 0), 1);
  return frequency * (kept + (1 - kept) / llama3.factor);
}
