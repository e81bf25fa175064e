import type { v1 } from '../../../proto/contract.js';
import type { ModelFiles } from '../../../tokenizer/model-files.js';
import { jsonFile } from '../../../tokenizer/model-files.js';
import { loadTokenizer } from '../../../tokenizer/native.js';
import { listTensors } from '../checkpoint/safetensors.js';
import { readTextConfig, readTextFiles } from './model-files.js';

interface ModelConfig {
  model_type?: string;
  architectures?: string[];
  vocab_size?: number;
  eos_token_id?: number | number[] | null;
  num_hidden_layers?: number;
  num_experts_per_tok?: number;
  /** Families name the number of a layer's experts in one of these ways. */
  num_experts?: number;
  num_local_experts?: number;
  n_routed_experts?: number;
}

/** What a model's folder says about it. */
export type ModelFacts = Pick<
  v1.DescribeResponse,
  'vocabSize' | 'eosTokenIds' | 'modelType' | 'architectures' | 'files'
> &
  Pick<v1.DescribeResponse.$Properties, 'routing'>;

export async function readModelFacts(folder: string): Promise<ModelFacts> {
  const config = readTextConfig<ModelConfig>(folder);
  const vocabSize = config.vocab_size ?? embeddingRows(folder);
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
    routing: routingOf(config),
  };
}

export const readRouting = (folder: string) => routingOf(readTextConfig<ModelConfig>(folder));

function routingOf(config: ModelConfig): ModelFacts['routing'] {
  const { num_hidden_layers: layers, num_experts_per_tok: perToken } = config;
  const experts = config.num_experts ?? config.num_local_experts ?? config.n_routed_experts;
  return layers && perToken && experts ? { layers, perToken, experts } : undefined;
}

/** The published configs of Gemma 3 leave the vocabulary's size to its default. */
function embeddingRows(folder: string): number | undefined {
  return [...listTensors(folder)].find(([name]) => name.endsWith('model.embed_tokens.weight'))?.[1].shape[0];
}

function tokenizerEosId(files: ModelFiles): number | null {
  const { native, named } = loadTokenizer(files);
  return named.eos_token ? native.tokenToId(named.eos_token) : null;
}
