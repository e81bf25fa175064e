// The version guard: a request that names the weights it expects is never answered by others.
import { z } from 'zod';
import { ApiError } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';

const label = z.string().min(1).max(limits.nameCharacters);
const INTEGER = /^\d+$/;
const counting = z.union([label.regex(INTEGER, 'expected an integer of at least 0'), z.int().min(0)]);

export const guardFields = {
  weight_version: z
    .union([label, z.int()], 'expected a label')
    .optional()
    .describe('A 409 unless this version samples the first token'),
  min_weight_version: z
    .union([counting, z.record(label, counting)], 'expected an integer of at least 0, or one for each model')
    .optional()
    .describe(
      "A 409 unless this integer label, or a higher one, samples the first token. An object has one for each model's or adapter's name.",
    ),
};

export type Guard = z.infer<z.ZodObject<typeof guardFields>>;

/** Only those of its fields that are set, or undefined if none is. */
export function guardOf({ weight_version, min_weight_version }: Guard): Guard | undefined {
  const set = Object.entries({ weight_version, min_weight_version }).filter(([, value]) => value !== undefined);
  return set.length > 0 ? Object.fromEntries(set) : undefined;
}

/** `name` is that of the adapter or model whose label is `serving`. */
export function checkGuard(
  { weight_version: exact, min_weight_version: given }: Guard,
  name: string,
  serving: string,
): void {
  const least = typeof given === 'object' ? new Map(Object.entries(given)).get(name) : given;
  const refuse = (param: keyof Guard, expected: string) => {
    const message = `Version "${serving}" is serving, and the request expects ${expected}. If the server has restarted, push the weights again.`;
    return new ApiError('conflict', message, param, 'weight_version_mismatch');
  };
  if (exact !== undefined && String(exact) !== serving) throw refuse('weight_version', `"${exact}"`);
  if (least !== undefined && !(INTEGER.test(serving) && BigInt(serving) >= BigInt(least)))
    throw refuse('min_weight_version', `${least} or a later one`);
}
