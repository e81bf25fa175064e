import type { v1 } from '../../proto/contract.js';
import { readModelFile, readModelJson, TEXT_FILES } from './model-files.js';
import { readTokenizerFile, type TokenizerFile } from './tokenizer-file.js';

interface ModelConfig {
  model_type?: string;
  architectures?: string[];
  vocab_size?: number;
  eos_token_id?: number | number[] | null;
  /** Where a multimodal model, which another engine may run, keeps its language model's settings. */
  text_config?: ModelConfig;
}

/** What a model's folder says about it. */
export type ModelFacts = Pick<
  v1.DescribeResponse,
  'vocabSize' | 'eosTokenIds' | 'modelType' | 'architectures' | 'files'
>;

/** Pass the tokenizer if it has been read already. */
export async function readModelFacts(folder: string, tokenizer?: TokenizerFile): Promise<ModelFacts> {
  const outer = await readModelJson<ModelConfig>(folder, 'config.json');
  const config = { ...outer.text_config, ...outer };
  const vocabSize = config.vocab_size;
  if (!vocabSize) throw new Error(`config.json in ${folder} has no vocab_size.`);

  const files: Record<string, string> = {};
  for (const name of TEXT_FILES) {
    const text = await readModelFile(folder, name);
    if (text !== undefined) files[name] = text;
  }
  const generation = await readModelJson<ModelConfig>(folder, 'generation_config.json');
  const { pieces } = tokenizer ?? (await readTokenizerFile(folder));
  const eosTokenIds = [await tokenizerEosId(folder, pieces), generation.eos_token_id, config.eos_token_id]
    .flat()
    .filter((id): id is number => typeof id === 'number' && id >= 0 && id < vocabSize);
  return {
    vocabSize,
    eosTokenIds: [...new Set(eosTokenIds)],
    modelType: config.model_type ?? '',
    architectures: config.architectures ?? [],
    files,
  };
}

async function tokenizerEosId(folder: string, pieces: string[]): Promise<number | undefined> {
  type Tokens = { eos_token?: string | { content: string } | null };
  const token =
    (await readModelJson<Tokens>(folder, 'tokenizer_config.json')).eos_token ??
    (await readModelJson<Tokens>(folder, 'special_tokens_map.json')).eos_token;
  return token ? pieces.lastIndexOf(typeof token === 'string' ? token : token.content) : undefined;
}
