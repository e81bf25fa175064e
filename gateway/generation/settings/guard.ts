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

/** A label that is serving, and the names of its model or adapter. */
export interface Serving {
  names: string[];
  version: string;
}

/** `base` is the model under an adapter, which only a label for each name can guard. */
export function checkGuard({ weight_version: exact, min_weight_version: given }: Guard, own: Serving, base?: Serving) {
  const refuse = (param: keyof Guard, { names, version }: Serving, expected: string) => {
    const message = `Version "${version}" of "${names[0]}" is serving, and the request expects ${expected}. If the server has restarted, push the weights again.`;
    return new ApiError('conflict', message, param, 'weight_version_mismatch');
  };
  const expectLeast = (serving: Serving | undefined, least: string | number) => {
    if (!serving || (INTEGER.test(serving.version) && BigInt(serving.version) >= BigInt(least))) return;
    throw refuse('min_weight_version', serving, `${least} or a later one`);
  };
  if (exact !== undefined && String(exact) !== own.version) throw refuse('weight_version', own, `"${exact}"`);
  if (typeof given === 'object') {
    const named = (name: string) => [own, base].find((each) => each?.names.includes(name));
    for (const [name, least] of Object.entries(given)) expectLeast(named(name), least);
  } else if (given !== undefined) expectLeast(own, given);
}
