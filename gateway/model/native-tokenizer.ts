import { Tokenizer } from 'tokenizers';

export function loadNative(tokenizerJson: string): Tokenizer {
  const native = Tokenizer.fromString(tokenizerJson);
  // A trainer's saved tokenizer often keeps the truncation and padding of its last batch.
  native.disableTruncation();
  native.disablePadding();
  return native;
}

export async function encodeNative(native: Tokenizer, text: string, addSpecialTokens: boolean): Promise<number[]> {
  return (await native.encode(text, null, { addSpecialTokens })).getIds();
}
