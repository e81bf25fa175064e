// An engine takes a prompt with one placeholder for each image, and expands those itself. The client is given the
// gateway's expansion, so the engine has to say what it has read.
import { internal } from '../../ground/refusal.js';
import type { Leg } from './engine-dialect.js';

export const hasImages = ({ submission }: Leg) => submission.images.length > 0;

/** Undefined if there are none. */
export const imageUrls = (leg: Leg) => (hasImages(leg) ? leg.submission.images.map(({ url }) => url) : undefined);

/** The IDs to send. */
export function compactInput(leg: Leg): number[] {
  const { compactPromptIds, promptIds } = leg.submission;
  return hasImages(leg) ? compactPromptIds.concat(leg.inputIds.slice(promptIds.length)) : leg.inputIds;
}

/** Throws unless the leg has no images, or the engine has read exactly its input. */
export function expectReading(leg: Leg, read: number[] | null | undefined): void {
  if (!hasImages(leg)) return;
  if (!read) throw internal('The engine does not say which token IDs it has read, so it cannot be given images.');
  const { inputIds } = leg;
  const differs = inputIds.findIndex((id, position) => id !== read[position]);
  if (differs < 0 && read.length === inputIds.length) return;
  throw internal(
    `The engine has read other token IDs than the prompt's, from position ${differs < 0 ? inputIds.length : differs} on ` +
      `(${read.length} in all, for ${inputIds.length}). Either it has tokenized the text around an image again, or a flag ` +
      "such as --mm-processor-kwargs sizes images otherwise than the model's folder does.",
  );
}
