// Schemas for the keys of config.json that several families have.
import { z } from 'zod';

export const count = z.int().positive();
export const flag = z.boolean().default(false);

export const supported = <const Value extends string | number>(...values: Value[]) =>
  z.literal(values, { error: ({ input }) => `${JSON.stringify(input)} is not supported, only ${values.join(', ')}` });

export const enoughExperts = z.refine<{ experts: number; expertsPerToken: number }>(
  ({ experts, expertsPerToken }) => expertsPerToken <= experts,
  { path: ['num_experts_per_tok'], error: 'there are not so many experts' },
);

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

/** In Qwen, with `use_sliding_window`, the layers from `max_window_layers` on slide. */
export const qwenWindows = (layers: number) =>
  z
    .object({ ...slidingKeys(layers), use_sliding_window: flag, max_window_layers: z.int().default(28) })
    .transform((given) => ({
      windows: given.use_sliding_window
        ? windowsOf(layers, given, (layer) => layer >= given.max_window_layers)
        : undefined,
    }));
