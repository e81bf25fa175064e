import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import type { TokenTable } from '../token-table.js';

/** A `TokenTable` that is cheap to hand to a thread, which then needs no tokenizer of its own. */
export interface PackedVocabulary extends Pick<TokenTable, 'special' | 'eos'> {
  bytes: Uint8Array;
  lengths: Uint32Array;
}

export async function readPackedVocabulary(folder: string, vocabSize: number): Promise<PackedVocabulary> {
  const reader = new Worker(new URL('./vocabulary-main.js', import.meta.url), { workerData: { folder, vocabSize } });
  const [vocabulary] = await once(reader, 'message');
  return vocabulary;
}

export function packVocabulary({ bytes, special, eos }: TokenTable): PackedVocabulary {
  return { bytes: Buffer.concat(bytes), lengths: Uint32Array.from(bytes, ({ length }) => length), special, eos };
}

export function unpackVocabulary({ bytes, lengths, special, eos }: PackedVocabulary): TokenTable {
  let end = 0;
  const tokens = Array.from(lengths, (length) => {
    end += length;
    return bytes.subarray(end - length, end);
  });
  return { size: lengths.length, bytes: tokens, special, eos };
}
