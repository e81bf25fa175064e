// How each family's processor in transformers spells an image in a prompt. It depends only on the image's size.
import { jsonFile, type ModelFiles } from '../../../../tokenizer/model-files.js';

interface Size {
  width: number;
  height: number;
}

export interface ImageLayout {
  /** The token that a chat template writes for an image. */
  placeholder: string;
  /** The token whose embeddings the image replaces. */
  filler: string;
  /** Other tokens that a model takes for media, wherever they stand. */
  reserved?: string[];
  /** How many newlines the processor adds on each side. They merge with those that are there. */
  margin?: number;
  /** The text that takes the placeholder's place, in which each filler stands for `run` of them. Or why there is none. */
  spell(size: Size): { text: string; run: number } | { problem: string };
}

/** The processor's settings and its image processor's. */
interface Settings {
  size?: { shortest_edge?: number | null; longest_edge?: number | null } | null;
  min_pixels?: number | null;
  max_pixels?: number | null;
  patch_size?: number;
  merge_size?: number;
  do_resize?: boolean;
  do_image_splitting?: boolean;
  max_image_size?: { longest_edge: number };
  image_seq_len?: number;
  image_seq_length?: number;
  image_processor?: Settings;
}

/** Python's `round`, which takes a half to the even side. */
const roundToEven = (value: number) => (value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value));

/** One token for each square of merged patches, once the image is scaled to between the least and the most pixels. */
function qwen({ patch_size = 14, merge_size = 2, min_pixels, max_pixels, size }: Settings): ImageLayout {
  const square = patch_size * merge_size;
  const least = min_pixels ?? size?.shortest_edge ?? 56 * 56;
  const most = max_pixels ?? size?.longest_edge ?? 28 * 28 * 1280;
  const pad = '<|image_pad|>';
  return {
    placeholder: pad,
    filler: pad,
    reserved: ['<|video_pad|>'],
    spell({ width, height }) {
      if (Math.max(width, height) / Math.min(width, height) > 200) {
        return { problem: 'has one side over 200 times as long as the other, which this model does not take' };
      }
      const squares = (along: (side: number) => number) => along(width) * along(height);
      let run = squares((side) => roundToEven(side / square));
      if (run * square ** 2 > most) {
        const shrink = Math.sqrt((width * height) / most);
        run = squares((side) => Math.max(1, Math.floor(side / shrink / square)));
      } else if (run * square ** 2 < least) {
        const grow = Math.sqrt(least / (width * height));
        run = squares((side) => Math.ceil((side * grow) / square));
      }
      return { text: pad, run };
    },
  };
}

/** Gives the longer side this length, and the shorter what `round` makes of its share. */
function withLongerSide({ width, height }: Size, length: number, round: (side: number) => number): Size {
  const ratio = width / height;
  return width >= height
    ? { width: length, height: round(Math.trunc(length / ratio)) }
    : { height: length, width: round(Math.trunc(length * ratio)) };
}

const longerSide = ({ width, height }: Size) => Math.max(width, height);

/** Rows of tiles, and then the whole image as one more. */
function idefics(settings: Settings): ImageLayout {
  const { do_resize: resizes = true, do_image_splitting: splits = true, image_seq_len: run = 169 } = settings;
  const tile = settings.max_image_size?.longest_edge ?? 364;
  const longest = settings.size?.longest_edge ?? 4 * 364;
  const largest = 4096;
  const image = '<image>';
  const border = '<fake_token_around_image>';
  const whole = `${border}<global-img>${image}${border}`;
  return {
    placeholder: image,
    filler: image,
    spell(size) {
      if (resizes) size = withLongerSide(size, longest, (side) => Math.max(1, side + (side % 2)));
      if (resizes && longest > largest) size = withLongerSide(size, largest, (side) => Math.max(1, side));
      const inTiles = (side: number) => Math.ceil(side / tile) * tile;
      const { width, height } = withLongerSide(size, inTiles(longerSide(size)), inTiles);
      if (!splits || longerSide({ width, height }) <= tile) return { text: whole, run };
      let text = '';
      for (let row = 1; row <= height / tile; row++) {
        for (let column = 1; column <= width / tile; column++) text += `${border}<row_${row}_col_${column}>${image}`;
        text += '\n';
      }
      return { text: `${text}\n${whole}`, run };
    },
  };
}

/** Every image has the same tokens. */
function gemma3({ image_seq_length: run = 256 }: Settings): ImageLayout {
  const placeholder = '<start_of_image>';
  const filler = '<image_soft_token>';
  return { placeholder, filler, margin: 2, spell: () => ({ text: `${placeholder}${filler}<end_of_image>`, run }) };
}

/** By config.json's `model_type`. */
const FAMILIES = new Map([
  ['gemma3', gemma3],
  ['idefics3', idefics],
  ['smolvlm', idefics],
  ['qwen2_vl', qwen],
  ['qwen2_5_vl', qwen],
  ['qwen3_vl', qwen],
  ['qwen3_vl_moe', qwen],
  ['qwen3_5', qwen],
  ['qwen3_5_moe', qwen],
]);

export const IMAGE_MODEL_TYPES = [...FAMILIES.keys()];

/** Undefined for another family, or a folder without an image processor. */
export function imageLayout(modelType: string, files: ModelFiles): ImageLayout | undefined {
  const processor = jsonFile<Settings>(files, 'processor_config.json');
  if (!processor.image_processor && files['preprocessor_config.json'] === undefined) return undefined;
  // Only the processor says how many tokens a tile has, whatever its image processor's file repeats.
  const { image_seq_len, image_seq_length } = processor;
  const own = processor.image_processor ?? jsonFile<Settings>(files, 'preprocessor_config.json');
  return FAMILIES.get(modelType)?.({ ...own, image_seq_len, image_seq_length });
}

export const mediaTokens = ({ placeholder, filler, reserved = [] }: ImageLayout) => [placeholder, filler, ...reserved];
