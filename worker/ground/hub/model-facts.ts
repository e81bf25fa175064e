import type { v1 } from '../../../proto/contract.js';
import type { ModelFiles } from '../../../tokenizer/model-files.js';
import { jsonFile } from '../../../tokenizer/model-files.js';
import { loadTokenizer } from '../../../tokenizer/native.js';
import { readModelJson, readTextFiles } from './model-files.js';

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

export async function readModelFacts(folder: string): Promise<ModelFacts> {
  const outer = readModelJson<ModelConfig>(folder, 'config.json');
  const config = { ...outer.text_config, ...outer };
  const vocabSize = config.vocab_size;
  if (!vocabSize) throw new Error(`config.json in ${folder} has no vocab_size.`);

  const files = readTextFiles(folder);
  const generation = jsonFile<ModelConfig>(files, 'generation_config.json');
  const eosTokenIds = [tokenizerEosId(files), generation.eos_token_id, config.eos_token_id]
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

function tokenizerEosId(files: ModelFiles): number | null {
  const { native, named } = loadTokenizer(files);
  return named.eos_token ? native.tokenToId(named.eos_token) : null;
}
