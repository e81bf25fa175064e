// The keys of config.json that describe rotary embeddings.
import { z } from 'zod';
import { count, supported } from './config-keys.js';

const positive = z.number().positive();
const kind = supported('default', 'linear', 'llama3', 'yarn').optional();

/** `rope_scaling` in transformers 4, and `rope_parameters` in 5. */
export const ropeParameters = z.looseObject({
  rope_type: kind,
  type: kind,
  rope_theta: positive.optional(),
  partial_rotary_factor: positive.max(1).optional(),
});

export const linearRope = z.object({ factor: positive });

export const llama3Rope = z.object({
  factor: positive,
  low_freq_factor: positive,
  high_freq_factor: positive,
  original_max_position_embeddings: count,
});

/** Gives the same result for every way of writing the same scaling. */
export const yarnRope = (maxPositions: number) =>
  z
    .object({
      factor: positive.optional(),
      original_max_position_embeddings: count.default(maxPositions),
      attention_factor: positive.optional(),
      mscale: z.number().optional(),
      mscale_all_dim: z.number().optional(),
      beta_fast: z.number().nonnegative().optional(),
      beta_slow: z.number().nonnegative().optional(),
      truncate: z.boolean().default(true),
    })
    .transform((given) => {
      const { original_max_position_embeddings: originalPositions, mscale, mscale_all_dim: divisor, truncate } = given;
      const factor = given.factor ?? maxPositions / originalPositions;
      const gain = (weight: number) => 1 + 0.1 * weight * Math.log(Math.max(factor, 1));
      return {
        factor,
        originalPositions,
        /** Multiplies queries and keys. */
        amplitude: given.attention_factor ?? (mscale && divisor ? gain(mscale) / gain(divisor) : gain(1)),
        /** A wave with more turns than this in the original context is kept, and one with fewer than `slow` slowed. */
        fast: given.beta_fast || 32,
        slow: given.beta_slow || 1,
        truncate,
      };
    });

export type LinearRope = z.infer<typeof linearRope>;
export type Llama3Rope = z.infer<typeof llama3Rope>;
export type YarnRope = z.infer<ReturnType<typeof yarnRope>>;

export interface Rope {
  theta: number;
  /** How many values at the start of a head turn. */
  size: number;
  linear?: LinearRope;
  llama3?: Llama3Rope;
  yarn?: YarnRope;
}
