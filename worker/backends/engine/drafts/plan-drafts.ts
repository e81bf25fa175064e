// Decides what may propose drafts for this model on this device.
import type { Device } from '../../../devices/device.js';
import type { Model } from '../../../model/model.js';
import type { EngineOptions } from '../messages.js';
import type { Plan } from '../plan.js';
import type { DrafterParts } from './drafter.js';

/** A smaller model's step is not spent on reading its weights, so a copy would be no faster. */
const leastCopyBytes = 2 ** 25;

/** The model has been started. Undefined means that there are no drafts. */
export function planDrafts(
  model: Model,
  device: Device,
  sizes: Plan,
  options: EngineOptions,
): (DrafterParts & { copyBytes: number }) | undefined {
  // A recurrent state cannot be taken back to the token at which a draft went wrong.
  if (options.disableDrafts || sizes.states > 0) return undefined;
  const { operators, routes } = model.program;
  // A mixture reads other experts for each token of a draft, so long drafts never pay.
  const bytes = options.quantize || routes.length > 0 ? 0 : (model.planCoarse() ?? 0);
  // The cache has yet to fill, and an update stages weights of up to four times the copy's size.
  const room = (device.freeBytes?.() ?? 0) / (options.workersOnHost ?? 1) - sizes.kvMemory - 4 * bytes;
  const copyBytes = bytes >= leastCopyBytes && bytes <= room ? bytes : 0;
  return { blockSize: operators.blockSize, coarse: copyBytes > 0 ? model : undefined, copyBytes };
}
