import { isDeepStrictEqual } from 'node:util';
import type { Logger } from 'pino';
import { encodeNative, loadTokenizer } from '../../tokenizer/native.js';
import type { Backend } from '../backend.js';
import { readTextFiles } from '../hub/model-files.js';
import { engineAdapters } from './engine-adapters.js';
import { EngineClient } from './engine-client.js';
import { EngineHealth } from './engine-health.js';
import { checkRequirements } from './engine-requirements.js';
import { RemoteBackend } from './remote-backend.js';
import { sglangDialect } from './sglang.js';
import { vllmDialect } from './vllm.js';

const DIALECTS = { sglang: sglangDialect, vllm: vllmDialect };

export interface RemoteOptions {
  engine: keyof typeof DIALECTS;
  engineUrl: string;
  engineApiKey?: string;
  /** The folder and the EOS tokens of the model that the engine serves. */
  folder: string;
  eosTokenIds: number[];
  maxModelLen?: number;
  maxNumSeqs?: number;
  adapterLimits?: Backend['adapterLimits'];
  healthTimeoutMs: number;
  logger: Logger;
}

/** Resolves once the engine is up and has shown that it reads token IDs as this model's tokenizer does. */
export async function startRemoteBackend(options: RemoteOptions): Promise<Backend> {
  const { engine: name, eosTokenIds, logger } = options;
  // The address that OpenAI clients are given ends in /v1.
  const client = new EngineClient(options.engineUrl.replace(/(\/v1)?\/*$/, ''), options.engineApiKey?.trim());
  const health = new EngineHealth(client, options.healthTimeoutMs);
  try {
    await health.untilUp(logger);
    await checkRequirements(client, options, logger);
    await checkTokenizer(client, options);
    const dialect = await DIALECTS[name](client);
    const { data } = await client.json<{ data: { max_model_len?: number }[] }>('/v1/models');
    const context = (data[0]?.max_model_len ?? Infinity) - dialect.reservedTokens;
    // A sequence that moves comes back with its output as prompt, so all of it must fit there.
    const maxModelLen = Math.min(context, options.maxModelLen ?? Infinity, dialect.longestPrompt ?? Infinity);
    if (maxModelLen === Infinity) throw new Error('The engine does not state its context. Set --max-model-len.');
    const { adapterLimits, maxNumSeqs = 256 } = options;
    const adapters = engineAdapters(client, dialect, adapterLimits?.count ?? 0);
    const engine = { name, dialect, eosTokenIds };
    return new RemoteBackend(engine, health, maxNumSeqs, maxModelLen, adapters, adapterLimits);
  } catch (error) {
    await health.close();
    throw error;
  }
}

async function checkTokenizer(client: EngineClient, { folder, logger }: RemoteOptions): Promise<void> {
  const prompt = 'Every worker must agree about the meaning of tokens';
  const answer = await client
    .json<{ tokens: number[] }>('/tokenize', { prompt, add_special_tokens: false })
    .catch((error) => {
      logger.warn({ reason: error.message }, "cannot check that --model names the engine's model");
    });
  const ours = await encodeNative(loadTokenizer(readTextFiles(folder)).native, prompt, false);
  if (answer && !isDeepStrictEqual(answer.tokens, ours)) {
    throw new Error("The engine's tokenizer is not this model's. --model must name the model that the engine serves.");
  }
}
