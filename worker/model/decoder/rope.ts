import type { Llama3Rope, Rope, YarnRope } from '../../architectures/rope-config.js';

const { fround } = Math;
const clamp = (value: number) => Math.min(Math.max(value, 0), 1);

/** The cosine and sine of each position's angles. Angles round to float32 where transformers' do. */
export function ropeTables(rope: Rope, positions: number): [cos: Float32Array, sin: Float32Array] {
  const { linear, llama3, yarn } = rope;
  const pairs = rope.size / 2;
  const amplitude = yarn?.amplitude ?? 1;
  const cos = new Float32Array(positions * pairs);
  const sin = new Float32Array(positions * pairs);
  for (let pair = 0; pair < pairs; pair++) {
    const period = fround(rope.theta ** fround(pair / pairs));
    let frequency = fround(1 / period);
    if (linear) frequency = fround(frequency / fround(linear.factor));
    if (llama3) frequency = llama3Frequency(frequency, llama3);
    if (yarn) frequency = yarnFrequency(period, slowedShare(pair, rope, yarn), yarn);
    for (let position = 0; position < positions; position++) {
      const angle = fround(position * frequency);
      cos[position * pairs + pair] = Math.cos(angle) * amplitude;
      sin[position * pairs + pair] = Math.sin(angle) * amplitude;
    }
  }
  return [cos, sin];
}

/** Llama 3 slows the long waves down, keeps the short ones, and blends those between. */
function llama3Frequency(frequency: number, llama3: Llama3Rope): number {
  const turns = (llama3.original_max_position_embeddings * frequency) / (2 * Math.PI);
  const kept = clamp((turns - llama3.low_freq_factor) / (llama3.high_freq_factor - llama3.low_freq_factor));
  return fround(frequency * (kept + (1 - kept) / llama3.factor));
}

/** YaRN does the same, but blends by the pair's number. */
function slowedShare(pair: number, { size, theta }: Rope, yarn: YarnRope): number {
  const pairWith = (turns: number) =>
    ((size / 2) * Math.log(yarn.originalPositions / (2 * Math.PI * turns))) / Math.log(theta);
  const fast = pairWith(yarn.fast);
  const slow = pairWith(yarn.slow);
  const first = Math.max(yarn.truncate ? Math.floor(fast) : fast, 0);
  const last = Math.min(yarn.truncate ? Math.ceil(slow) : slow, size - 1);
  return clamp(fround(fround(pair - fround(first)) / fround(last - first || 0.001)));
}

function yarnFrequency(period: number, slowed: number, { factor }: YarnRope): number {
  const kept = fround(1 - slowed);
  const slow = fround(1 / fround(fround(factor) * period));
  return fround(fround(slow * fround(1 - kept)) + fround(fround(1 / period) * kept));
}
