import { invalid } from '../../../ground/errors.js';
import type { Image, PlacedImage } from '../../../ground/image.js';
import type { Tokenizer } from '../tokenizer.js';
import { type ImageLayout, mediaTokens } from './image-layouts.js';

/** A prompt's images, and what an engine needs to place them itself. */
export interface PromptImages {
  placed: PlacedImage[];
  /** The prompt with one placeholder for each image. */
  compactIds: number[];
  /** The tokens that only an image or a video may bring. */
  mediaIds: number[];
}

/** A policy may sample a filler, but hardly this many in a row. No processor gives an image fewer. */
const LEAST_RUN = 4;

/** Puts images' tokens into prompts. It works on IDs, so what stands around an image is never tokenized again. */
export class ImageTokens {
  private readonly placeholder: number | undefined;
  private readonly filler: number | undefined;
  private readonly media: Set<number | undefined>;

  constructor(
    private readonly layout: ImageLayout,
    private readonly tokenizer: Tokenizer,
  ) {
    this.placeholder = tokenizer.idOf(layout.placeholder);
    this.filler = tokenizer.idOf(layout.filler);
    this.media = new Set(mediaTokens(layout).map((token) => tokenizer.idOf(token)));
  }

  /** The position of the first token that only an image may bring, if there is one. */
  firstIn(ids: ArrayLike<number>): number | undefined {
    for (let at = 0; at < ids.length; at++) if (this.media.has(ids[at])) return at;
    return undefined;
  }

  /** Refuses an image's tokens that come without the image, which the model would read as a blank. */
  expectNone(ids: number[], param: string): void {
    let run = 0;
    for (const id of ids) {
      run = id === this.filler ? run + 1 : 0;
      if (run === LEAST_RUN) throw invalid(param, `has the tokens of an image (${this.layout.filler}), but no image`);
    }
  }

  /** In `given`, each image has either its placeholder or all of its tokens, and no other token is an image's. */
  async place(given: number[], images: Image[], param: string): Promise<{ ids: number[]; images: PromptImages }> {
    const { placeholder, margin = 0 } = this.layout;
    const spellings = await Promise.all(images.map((image, index) => this.spell(image, index, param)));
    const ids: number[] = [];
    const placed: PlacedImage[] = [];
    for (let at = 0; at < given.length; ) {
      const id = given[at] as number;
      const tokens = spellings[placed.length];
      const whole = tokens?.every((token, offset) => token === given[at + offset]);
      if (!tokens || (!whole && id !== this.placeholder)) {
        if (this.media.has(id)) throw this.stray(id, at, images.length, param);
        ids.push(id);
        at++;
        continue;
      }
      const widens = !whole && margin > 0;
      if (widens) this.pushNewlines(ids, this.popNewlines(ids) + margin);
      placed.push({ ...(images[placed.length] as Image), start: ids.length, end: ids.length + tokens.length });
      for (const token of tokens) ids.push(token);
      at += whole ? tokens.length : 1;
      if (!widens) continue;
      let after = margin;
      while (this.newlinesIn(given[at]) > 0) after += this.newlinesIn(given[at++]);
      this.pushNewlines(ids, after);
    }
    if (placed.length < images.length) {
      const cause = param === 'messages' ? ': the chat template does not show images in such a message' : '';
      throw invalid(param, `has ${images.length} images, but the prompt has ${placed.length} ${placeholder}${cause}`);
    }
    const mediaIds = [...this.media].filter((id) => id !== undefined);
    return { ids, images: { placed, compactIds: this.compact(ids, placed, param), mediaIds } };
  }

  private async spell(image: Image, index: number, param: string): Promise<number[]> {
    const spelled = this.layout.spell(image);
    if ('problem' in spelled) throw invalid(param, `image ${index + 1} ${spelled.problem}`);
    const ids = await this.tokenizer.encode(spelled.text, false);
    return ids.flatMap((id) => (id === this.filler ? Array<number>(spelled.run).fill(id) : id));
  }

  private stray(id: number, position: number, images: number, param: string) {
    return invalid(
      param,
      `has ${this.tokenizer.piece(id)} at position ${position}, which belongs to none of its ${images} images. ` +
        `Each needs either one ${this.layout.placeholder}, or just the tokens that the model's processor gives it`,
    );
  }

  /** Undoes the expansion. */
  private compact(ids: number[], placed: PlacedImage[], param: string): number[] {
    const { margin = 0 } = this.layout;
    const compact: number[] = [];
    const narrow = (newlines: number) => {
      if (newlines < margin) throw invalid(param, `lacks the ${margin} newlines that go on each side of an image`);
      this.pushNewlines(compact, newlines - margin);
    };
    let at = 0;
    for (const { start, end } of placed) {
      while (at < start) compact.push(ids[at++] as number);
      if (margin > 0) narrow(this.popNewlines(compact));
      compact.push(this.placeholder as number);
      at = end;
      if (margin === 0) continue;
      let after = 0;
      while (this.newlinesIn(ids[at]) > 0) after += this.newlinesIn(ids[at++]);
      narrow(after);
    }
    return compact.concat(ids.slice(at));
  }

  /** 0 for a token that has anything else. */
  private newlinesIn(id: number | undefined): number {
    const piece = id === undefined ? '' : this.tokenizer.piece(id);
    return /^\n+$/.test(piece) ? piece.length : 0;
  }

  /** Removes the newlines at the end, and counts them. */
  private popNewlines(ids: number[]): number {
    let count = 0;
    while (this.newlinesIn(ids.at(-1)) > 0) count += this.newlinesIn(ids.pop());
    return count;
  }

  /** Gemma has a token for each run of up to 31 newlines, and takes the longest first. */
  private pushNewlines(ids: number[], count: number): void {
    for (let length = Math.min(count, 31); length > 0; length--) {
      const id = this.tokenizer.idOf('\n'.repeat(length));
      for (; id !== undefined && count >= length; count -= length) ids.push(id);
    }
  }
}
