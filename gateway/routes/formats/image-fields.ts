// How the dialects spell images.
import { z } from 'zod';
import type { Model } from '../../generation/model.js';
import { invalid } from '../../ground/errors.js';
import type { ImageSource } from '../../ground/image.js';
import type { Loan } from '../../ground/loan.js';
import { unsupported } from '../../ground/validation.js';
import type { PlacedPrompt } from '../../resources/text/images/model-images.js';

const detail = z.enum(['auto', 'high', 'original'], "is not supported: the model's processor sizes an image").nullish();

/** A URL, alone or in an object. */
const imageField = z.union([z.string(), z.object({ url: z.string(), detail })], "expected an image's URL");

const sourceOf = (image: z.infer<typeof imageField>): ImageSource => ({
  url: typeof image === 'string' ? image : image.url,
});

/** Chat's `image_url` and Responses' `input_image`. */
export const imagePart = z.object({
  type: z.enum(['image_url', 'input_image']),
  file_id: unsupported(),
  image_url: imageField,
  detail,
});

/** Anthropic's. */
export const imageBlock = z.object({
  type: z.literal('image'),
  source: z.discriminatedUnion(
    'type',
    [z.object({ type: z.literal('base64'), data: z.string() }), z.object({ type: z.literal('url'), url: z.string() })],
    'only base64 and url sources are supported',
  ),
});

export type ImagePart = z.infer<typeof imagePart | typeof imageBlock>;

export function sourceOfPart(part: ImagePart): ImageSource {
  if (part.type !== 'image') return sourceOf(part.image_url);
  return { url: part.source.type === 'url' ? part.source.url : part.source.data };
}

/** vLLM's, beside `token_ids`. */
export const contentPartsField = z
  .array(z.object({ type: z.literal('image_url', 'only image_url parts are supported'), url: z.string() }))
  .optional()
  .describe("The prompt's images, in order");

/** SGLang's. */
export const imageDataField = z
  .union(
    [imageField, z.array(z.union([imageField, z.array(imageField), z.null()]))],
    'expected images, as URLs or base64',
  )
  .optional()
  .describe("The prompt's images, in order. For a batch, an image or a list of them for each prompt");

/** Gives each prompt its share of `image_data`. */
export async function placeImageData(
  model: Model,
  batch: number[][],
  data: z.infer<typeof imageDataField> = [],
  param: string,
  loan: Loan,
): Promise<PlacedPrompt[]> {
  const forAll = batch.length === 1 || !Array.isArray(data) || data.length === 0;
  if (!forAll && data.length !== batch.length) {
    throw invalid('image_data', `has ${data.length} items for ${batch.length} prompts`);
  }
  const shares = batch.map((_, index) => [forAll ? data : data[index]].flat(2).flatMap((each) => each ?? []));
  const images = await model.images.read(shares.flat().map(sourceOf), 'image_data', loan);
  const prompts: PlacedPrompt[] = [];
  for (const [index, { length }] of shares.entries()) {
    prompts.push(await model.images.placeGiven(batch[index] as number[], images.splice(0, length), param));
  }
  return prompts;
}
