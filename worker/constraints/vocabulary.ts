import { readModelFacts } from '../hub/model-facts.js';
import { type Decoder, readTokenizerFile } from '../hub/tokenizer-file.js';

/** What each of a model's logits stands for. */
export interface Vocabulary {
  size: number;
  /** What each token adds to the text. An ID that the tokenizer lacks adds nothing. */
  bytes: Uint8Array[];
  /** Control tokens, which are no part of the text: those that the tokenizer calls special, and EOS tokens. */
  special: Set<number>;
}

/** A byte-level vocabulary spells a visible byte as itself, and the other bytes as the code points from 256 up. */
const BYTE_OF = new Map<string, number>();
for (let byte = 0, hidden = 256; byte < 256; byte++) {
  const visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte !== 0xad);
  BYTE_OF.set(String.fromCharCode(visible ? byte : hidden++), byte);
}

function byteLevelBytes(piece: string): Uint8Array {
  const bytes = [...piece].map((character) => BYTE_OF.get(character));
  return bytes.includes(undefined) ? Buffer.from(piece) : Buffer.from(bytes as number[]);
}

function sentencePieceBytes(piece: string): Uint8Array {
  const byte = /^<0x([0-9A-F]{2})>$/.exec(piece)?.[1];
  return byte ? Buffer.from(byte, 'hex') : Buffer.from(piece.replaceAll('▁', ' '));
}

function isByteLevel(decoder?: Decoder | null): boolean {
  return decoder?.type === 'ByteLevel' || (decoder?.decoders ?? []).some(isByteLevel);
}

export async function readVocabulary(folder: string, size: number): Promise<Vocabulary> {
  const tokenizer = await readTokenizerFile(folder);
  const { eosTokenIds } = await readModelFacts(folder, tokenizer);
  const bytesOf = isByteLevel(tokenizer.decoder) ? byteLevelBytes : sentencePieceBytes;
  return {
    size,
    bytes: Array.from({ length: size }, (_, id) => bytesOf(tokenizer.pieces[id] ?? '')),
    special: new Set([...tokenizer.special, ...eosTokenIds]),
  };
}
