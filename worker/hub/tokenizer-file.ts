import { readModelJson } from './model-files.js';

export interface Decoder {
  type: string;
  decoders?: Decoder[];
}

interface TokenizerJson {
  added_tokens?: { id: number; content: string; special: boolean }[];
  decoder?: Decoder | null;
  /** A map for BPE, and a list of pieces with their scores for Unigram. */
  model?: { vocab?: Record<string, number> | [string, number][] };
}

export interface TokenizerFile {
  /** Each token as the file spells it, by ID. An unused ID is a hole. */
  pieces: string[];
  special: number[];
  decoder?: Decoder | null;
}

/** The vocabulary in a model's tokenizer.json. */
export async function readTokenizerFile(folder: string): Promise<TokenizerFile> {
  const json = await readModelJson<TokenizerJson>(folder, 'tokenizer.json');
  const vocab = json.model?.vocab;
  if (!vocab) throw new Error(`tokenizer.json in ${folder} has no vocabulary.`);
  const pieces = Array.isArray(vocab) ? vocab.map(([piece]) => piece) : [];
  if (!Array.isArray(vocab)) for (const piece in vocab) pieces[vocab[piece] as number] = piece;
  const added = json.added_tokens ?? [];
  for (const { id, content } of added) pieces[id] = content;
  return { pieces, special: added.filter(({ special }) => special).map(({ id }) => id), decoder: json.decoder };
}
