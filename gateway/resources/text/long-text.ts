// The library needs about 200 bytes for each byte of a text, which the process never gets back. So a long text is encoded in overlapping
// windows, which are joined only at a place where the result is that of the whole text:
//
// - Both windows give the same tokens and word starts before and after it, so neither one's edge reaches that far.
// - No pattern that splits words is in the middle of a run there. Some look to a run's end, however far away it is.
// - If it lies inside a word, the model is BPE, where tokens are right if each two neighbours are right by themselves.
import type { Encoding } from 'tokenizers';
import type { NativeTokenizer, Splitting } from '../../../tokenizer/native.js';
import { invalid } from '../../ground/errors.js';
import { nextSlice } from '../../ground/time-slices.js';

/** In characters. A window that has no place for a joint is doubled, up to `largest`. */
export const windowSizes = { usual: 2 ** 15, largest: 2 ** 18, overlap: 2 ** 11 };

/** Tokens on either side of a joint on which both windows must agree. */
const AGREEING = 4;
const WORD_RUN = /^(?:[\p{L}\p{M}]{2}|\p{N}{2}|\s{2}|.\p{M})$/su;
const SPACE_OR_DIGIT_RUN = /^(?:\p{N}{2}|\s{2}|.\p{M})$/su;

interface Token {
  /** Among its window's tokens. */
  index: number;
  id: number;
  /** In the whole text. */
  start: number;
  startsWord: boolean;
}

/** The encoding of a part of a text, with places in UTF-16 units where the library counts code points. */
class Window {
  readonly ids: Uint32Array;
  private readonly places: Uint32Array;

  constructor(
    private readonly encoding: Encoding,
    text: string,
    readonly start: number,
    readonly end: number,
  ) {
    this.ids = Uint32Array.from(encoding.getIds());
    this.places = new Uint32Array(end - start + 1).fill(end);
    for (let at = start, count = 0; at < end; at += (text.codePointAt(at) as number) > 0xffff ? 2 : 1) {
      this.places[count++] = at;
    }
  }

  /** The first token that starts at `place` or later. */
  indexAt(place: number): number {
    let low = 0;
    for (let high = this.ids.length; low < high; ) {
      const middle = (low + high) >>> 1;
      if (this.startOf(middle) < place) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  token(index: number): Token | undefined {
    const id = this.ids[index];
    if (id === undefined) return undefined;
    const startsWord = index === 0 || this.encoding.tokenToWord(index) !== this.encoding.tokenToWord(index - 1);
    return { index, id, start: this.startOf(index), startsWord };
  }

  private startOf(index: number): number {
    return this.places[this.encoding.tokenToChars(index)?.[0] ?? 0] as number;
  }
}

export class LongTextEncoder {
  private readonly joinsInsideWords: boolean;
  /** Windows of more than the usual size take turns, for the memory that they need. */
  private largeWindows: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly native: NativeTokenizer,
    splitting: Splitting,
    private readonly sizes = windowSizes,
  ) {
    // Where words end at a change of case, that can depend on a letter far back in a word.
    const mindsCase = JSON.stringify(splitting.pre_tokenizer ?? null).includes('p{Lu}');
    this.joinsInsideWords = splitting.model?.type === 'BPE' && !mindsCase;
  }

  async encode(text: string, addSpecialTokens: boolean, param: string): Promise<number[]> {
    const [before, after] = addSpecialTokens ? await this.specialTokens() : [[], []];
    const runs: ArrayLike<number>[] = [before];
    let window = await this.window(text, 0, this.sizes.usual);
    /** The first of its tokens that is not in `runs`. */
    let from = 0;
    while (window.end < text.length) {
      const joint = await this.findJoint(text, window, from);
      if (joint) {
        runs.push(window.ids.subarray(from, joint.before));
        window = joint.next;
        from = joint.after;
        continue;
      }
      const size = 2 * (window.end - window.start);
      if (size > this.sizes.largest + 2) {
        const run = `a run of over ${this.sizes.largest / 2} characters without a break, near character ${window.end}`;
        throw invalid(param, `has ${run}, which is too long to tokenize`);
      }
      // Its tokens up to `from` stay as they are, since they lie before a joint.
      window = await this.window(text, window.start, size);
    }
    runs.push(window.ids.subarray(from), after);
    return joined(runs);
  }

  /** The next window, and the index in each of the two of a token at which they can be joined. */
  private async findJoint(text: string, window: Window, from: number) {
    const { overlap, usual } = this.sizes;
    const first = window.token(Math.max(from, window.indexAt(window.end - overlap) - 4 * AGREEING));
    if (!first || first.start <= window.start) return undefined;
    const next = await this.window(text, first.start, window.end - first.start + usual - overlap);
    for (let before = first.index + AGREEING; ; before++) {
      const token = window.token(before);
      if (!token || token.start > window.end - overlap / 2) return undefined;
      if (!this.allowsJoint(text, token)) continue;
      const after = next.indexAt(token.start);
      if (agree(window, before, next, after)) return { next, before, after };
    }
  }

  private allowsJoint(text: string, { start, startsWord }: Token): boolean {
    const sides = `${[...text.slice(Math.max(0, start - 2), start)].at(-1)}${[...text.slice(start, start + 2)][0]}`;
    return this.joinsInsideWords ? !SPACE_OR_DIGIT_RUN.test(sides) : startsWord && !WORD_RUN.test(sides);
  }

  private async window(text: string, start: number, size: number): Promise<Window> {
    let end = Math.min(text.length, start + size);
    if ((text.codePointAt(end - 1) as number) > 0xffff) end++;
    const encode = () => this.native.encode(text.slice(start, end), null, { addSpecialTokens: false });
    const large = size >= 2 * this.sizes.usual;
    const encoding = large ? this.largeWindows.then(encode, encode) : encode();
    if (large) this.largeWindows = encoding.then(() => {}).catch(() => {});
    await encoding;
    await nextSlice();
    return new Window(await encoding, text, start, end);
  }

  /** What the post-processor puts before and after any text. */
  private async specialTokens(): Promise<[number[], number[]]> {
    const encoding = await this.native.encode('a', null, { addSpecialTokens: true });
    const ids = encoding.getIds();
    const mask = encoding.getSpecialTokensMask();
    return [ids.slice(0, mask.indexOf(0)), ids.slice(mask.lastIndexOf(0) + 1)];
  }
}

function agree(left: Window, leftIndex: number, right: Window, rightIndex: number): boolean {
  for (let step = -AGREEING; step < AGREEING; step++) {
    const one = left.token(leftIndex + step);
    const other = right.token(rightIndex + step);
    if (!one || one.id !== other?.id || one.start !== other.start || one.startsWord !== other.startsWord) return false;
  }
  return true;
}

function joined(runs: ArrayLike<number>[]): number[] {
  const ids = Array<number>(runs.reduce((sum, { length }) => sum + length, 0));
  let count = 0;
  for (const run of runs) for (let at = 0; at < run.length; at++) ids[count++] = run[at] as number;
  return ids;
}
