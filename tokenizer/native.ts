// The one place where Hugging Face's own tokenizer is loaded, so that gateways and workers cannot differ in its IDs.
import { Tokenizer } from 'tokenizers';
import type { ModelFiles } from './model-files.js';

export type NativeTokenizer = Tokenizer;

export function loadNative(files: ModelFiles): NativeTokenizer {
  let native: NativeTokenizer;
  try {
    native = Tokenizer.fromString(files['tokenizer.json'] ?? '');
  } catch (error) {
    throw new Error(`tokenizer.json is truncated or is not a tokenizer: ${(error as Error).message}`);
  }
  // A trainer's saved tokenizer often keeps the truncation and padding of its last batch.
  native.disableTruncation();
  native.disablePadding();
  return native;
}

export async function encodeNative(
  native: NativeTokenizer,
  text: string,
  addSpecialTokens: boolean,
): Promise<number[]> {
  return (await native.encode(text, null, { addSpecialTokens })).getIds();
}
