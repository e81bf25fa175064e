import { LRUCache } from 'lru-cache';
import { Piscina } from 'piscina';
import type { Tokenizer as NativeTokenizer } from 'tokenizers';
import { z } from 'zod';
import { invalid } from '../errors.js';
import { limits } from '../limits.js';
import { encodeNative, loadNative } from './native-tokenizer.js';
import { Vocabulary } from './vocabulary.js';

/**
 * The library encodes in the background, but hands over the IDs and frees them on the calling thread, at about 0.6 µs a
 * token. So a text of more characters than this is encoded from a thread with a tokenizer of its own.
 */
const largestInline = 65_536;

export const isTokenIds = (value: unknown): value is number[] =>
  Array.isArray(value) && value.every((id) => typeof id === 'number');

/** A field that holds token IDs. Their values are left to `Tokenizer.check`. */
export const tokenIdsField = z
  .custom<number[]>(isTokenIds, 'expected a list of token IDs')
  .meta({ type: 'array', items: { type: 'integer' } });

/** tokenizer.json, run by Hugging Face's own library off the event loop. */
export class Tokenizer {
  readonly vocabulary: Vocabulary;
  private readonly native: NativeTokenizer;
  private readonly thread: Piscina<[string, boolean], Uint32Array>;
  /** A group of samples repeats its prompt, usually while the first is still being tokenized. */
  private readonly recent = new LRUCache<string, Promise<number[]>>({
    maxSize: 2 * limits.promptCharacters,
    sizeCalculation: (_ids, key) => key.length + 1024,
  });

  constructor(tokenizerJson: string, vocabSize: number) {
    this.native = loadNative(tokenizerJson);
    this.thread = new Piscina({
      filename: new URL('./encoder-thread.js', import.meta.url).href,
      workerData: tokenizerJson,
      minThreads: 0,
      maxThreads: 1,
      // This leaves half of Node's four background threads to short texts.
      concurrentTasksPerWorker: 2,
      idleTimeout: 600_000,
      // A thread that blocks between tasks would not run the finalizers that free its encodings.
      atomics: 'disabled',
    });
    this.vocabulary = new Vocabulary(tokenizerJson, vocabSize, (id) => this.native.idToToken(id));
  }

  /** The result is shared between callers, which must not change it. */
  encode(text: string, addSpecialTokens: boolean, param = 'prompt'): Promise<number[]> {
    if (text.length > limits.promptCharacters) {
      throw invalid(
        param,
        `${text.length} characters exceed any context length; the limit is ${limits.promptCharacters}`,
      );
    }
    const key = `${Number(addSpecialTokens)}${text}`;
    let ids = this.recent.get(key);
    if (!ids) {
      ids =
        text.length > largestInline
          ? this.thread.run([text, addSpecialTokens]).then((block) => Array.from(block))
          : encodeNative(this.native, text, addSpecialTokens);
      this.recent.set(key, ids);
    }
    return ids;
  }

  /** Decodes a whole text from its start. */
  decode(ids: number[], skipSpecialTokens: boolean): Promise<string> {
    return this.native.decode(ids, skipSpecialTokens);
  }

  /** The token as tokenizer.json spells it. */
  piece(id: number): string {
    return this.native.idToToken(id) ?? '';
  }

  /** Every token ID that a request holds, in any field, passes through here. */
  check(ids: number[], param: string): number[] {
    const { size } = this.vocabulary;
    const wrong = ids.find((id) => !Number.isInteger(id) || id < 0 || id >= size);
    if (wrong !== undefined) throw invalid(param, `${wrong} is not a token ID; this model's run from 0 to ${size - 1}`);
    return ids;
  }
}
