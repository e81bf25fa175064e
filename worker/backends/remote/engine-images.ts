// An engine takes a prompt with one placeholder for each image, and expands those itself. The client is given the
// gateway's expansion, so the engine has to say what it has read.
import { v1 } from '../../../proto/contract.js';
import { internal, Refusal } from '../../ground/refusal.js';
import type { EngineDialect, Leg } from './engine-dialect.js';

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

/** SGLang counts the placeholders in its input, so it refuses an output that has one when that is sent again. */
function blameStray({ submission, inputIds }: Leg, error: unknown): never {
  const { ERROR_CODE_INVALID, ERROR_CODE_INTERNAL } = v1.ErrorCode;
  if (!(error instanceof Refusal && [ERROR_CODE_INVALID, ERROR_CODE_INTERNAL].includes(error.code))) throw error;
  const output = inputIds.slice(submission.promptIds.length);
  const at = output.findIndex((id) => submission.mediaTokenIds.includes(id));
  if (at < 0) throw error;
  throw internal(
    `The output has the image token ${output[at]} at position ${at}, and the engine failed when it was given that beside ` +
      `the images, to score it or to go on. Sample again, or ban the token with logit_bias. ${error.message}`,
  );
}

/** The same dialect, whose errors say if the policy has sampled an image's token. */
export const namingStrays = (dialect: EngineDialect): EngineDialect => ({
  ...dialect,
  generate: (leg) => (hasImages(leg) ? generateBesideImages(dialect, leg) : dialect.generate(leg)),
  score: (leg, from) => dialect.score(leg, from).catch((error) => blameStray(leg, error)),
});

async function* generateBesideImages(dialect: EngineDialect, leg: Leg) {
  try {
    yield* dialect.generate(leg);
  } catch (error) {
    blameStray(leg, error);
  }
}
