import { LRUCache } from 'lru-cache';
import type { ModelFiles } from '../../../tokenizer/model-files.js';
import type { NativeTokenizer } from '../../../tokenizer/native.js';
import { encodeNative, loadTokenizer } from '../../../tokenizer/native.js';
import { Vocabulary } from '../../../tokenizer/vocabulary.js';
import { ApiError, invalid } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';
import { LongTextEncoder } from './long-text.js';

/** A text of more characters than this is encoded in windows. */
const largestWhole = 65_536;
/** More tokens than a cut could add to those on one side of it. */
const cutTokens = 256;

export function expectLength(length: number, param: string): void {
  if (length <= limits.promptCharacters) return;
  throw invalid(param, `${length} characters exceed any context length; the limit is ${limits.promptCharacters}`);
}

/** tokenizer.json, run by Hugging Face's own library off the event loop. */
export class Tokenizer {
  readonly vocabulary: Vocabulary;
  /** Such as `bos_token`. */
  readonly namedTokens: Record<string, string>;
  private readonly native: NativeTokenizer;
  private readonly encoder: NativeTokenizer;
  private readonly long: LongTextEncoder;
  /** A group of samples repeats its prompt, usually while the first is still being tokenized. */
  private readonly recent = new LRUCache<string, Promise<number[]>>({
    maxSize: 2 ** 22,
    maxEntrySize: 2 ** 21,
    sizeCalculation: (_ids, key) => key.length + 1024,
  });

  constructor(files: ModelFiles, vocabSize: number) {
    const loaded = loadTokenizer(files);
    this.native = loaded.native;
    this.encoder = loaded.encoder;
    this.namedTokens = loaded.named;
    this.long = new LongTextEncoder(loaded.encoder, loaded.splitting);
    this.vocabulary = new Vocabulary(loaded, vocabSize);
  }

  /** The result is shared between callers, which must not change it. */
  encode(text: string, addSpecialTokens: boolean, param = 'prompt'): Promise<number[]> {
    expectLength(text.length, param);
    const key = `${Number(addSpecialTokens)}${text}`;
    let ids = this.recent.get(key);
    if (!ids) {
      ids =
        text.length > largestWhole
          ? this.long.encode(text, addSpecialTokens, param)
          : encodeNative(this.encoder, text, addSpecialTokens);
      this.recent.set(key, ids);
      ids.catch(() => this.recent.delete(key));
    }
    return ids;
  }

  /**
   * Refuses a text of which the start alone has too many tokens, so that the cost follows from the context and not from
   * the text. It is counted piece by piece, since a cut changes only the few tokens on either side of it.
   */
  async expectRoom(text: string, room: number, param: string): Promise<void> {
    expectLength(text.length, param);
    const likelyEnough = 6 * (room + 2 * cutTokens);
    if (text.length <= 2 * likelyEnough) return;
    let size = Math.min(largestWhole, likelyEnough);
    let read = 0;
    let count = 0;
    while (count <= room) {
      if (read + size >= text.length) return;
      const tokens = (await this.encode(text.slice(read, read + size).toWellFormed(), false)).length;
      count += Math.max(0, tokens - 2 * cutTokens);
      read += size;
      // Where tokens are long, the allowance for the cuts would take up most of a piece's count.
      if (tokens < 16 * cutTokens) size *= 2;
    }
    const message = `This model's maximum context length is ${room} tokens, but the first ${read} of the prompt's ${text.length} characters have over ${count}.`;
    throw new ApiError('invalid', message, 'prompt', 'context_length_exceeded');
  }

  /** Decodes a whole text from its start. */
  decode(ids: number[], skipSpecialTokens: boolean): Promise<string> {
    return this.native.decode(ids, skipSpecialTokens);
  }

  /** The token as tokenizer.json spells it. */
  piece(id: number): string {
    return this.native.idToToken(id) ?? '';
  }

  idOf(piece: string): number | undefined {
    return this.native.tokenToId(piece) ?? undefined;
  }

  /** Every token ID that a request holds, in any field, passes through here. */
  check(ids: number[], param: string): number[] {
    const { size } = this.vocabulary;
    const wrong = ids.find((id) => !Number.isInteger(id) || id < 0 || id >= size);
    if (wrong !== undefined) throw invalid(param, `${wrong} is not a token ID; this model's run from 0 to ${size - 1}`);
    return ids;
  }
}
