// What sets one family of models apart. All have the same decoder: attention and a gated MLP, each behind an RMS norm.
import { z } from 'zod';

/** The options of that decoder. They decide which tensors a checkpoint has, and what each layer computes. */
export interface Features {
  qkvBias: boolean;
  outputBias: boolean;
  mlpBias: boolean;
  /** Queries and keys are normalized per head. */
  qkNorm: boolean;
  /** For each layer, how many positions a token sees, its own included, or 0 for all. Absent if no layer slides. */
  windows?: number[];
  /** The layers whose queries and keys are not rotated. Absent if there is none. */
  unrotatedLayers?: number[];
}

export interface Architecture {
  modelType: string;
  /** transformers' values for the keys that config.json leaves out. A null there does not count as left out. */
  defaults: Record<string, unknown>;
  /** Reads this family's own keys of config.json. */
  features(layers: number): z.ZodType<Features>;
}

export const count = z.int().positive();
export const flag = z.boolean().default(false);

export const supported = <const Value extends string | number>(...values: Value[]) =>
  z.literal(values, { error: ({ input }) => `${JSON.stringify(input)} is not supported, only ${values.join(', ')}` });

/** The keys that say which layers have a sliding window, and how wide it is. */
export const slidingKeys = (layers: number) => ({
  sliding_window: z.int().nonnegative().optional(),
  layer_types: z.array(supported('full_attention', 'sliding_attention')).length(layers).optional(),
});

/** `layer_types` decides where it is given, and `slides` elsewhere. */
export function windowsOf(
  layers: number,
  given: { sliding_window?: number; layer_types?: string[] },
  slides: (layer: number) => boolean,
): number[] | undefined {
  const windows = Array.from({ length: layers }, (_, layer) => {
    const sliding = given.layer_types ? given.layer_types[layer] === 'sliding_attention' : slides(layer);
    return sliding ? (given.sliding_window ?? 0) : 0;
  });
  return windows.some(Boolean) ? windows : undefined;
}
