import { loadTokenizer } from '../../../tokenizer/native.js';
import { Vocabulary } from '../../../tokenizer/vocabulary.js';
import { readModelFacts } from '../../ground/hub/model-facts.js';

/** What each of a model's logits stands for. */
export interface TokenTable {
  size: number;
  /** What each token adds to the text. An ID that the tokenizer lacks adds nothing. */
  bytes: Uint8Array[];
  /** Control tokens, which are no part of the text: those that the tokenizer calls special, and EOS tokens. */
  special: Set<number>;
  /** Those of them that end an output. */
  eos?: number[];
}

export async function readTokenTable(folder: string, size: number): Promise<TokenTable> {
  const { files, eosTokenIds } = await readModelFacts(folder);
  const vocabulary = new Vocabulary(loadTokenizer(files), size);
  return {
    size,
    bytes: Array.from({ length: size }, (_, id) => vocabulary.token(id).bytes),
    special: new Set([...vocabulary.special, ...eosTokenIds]),
    eos: eosTokenIds,
  };
}
