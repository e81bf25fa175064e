import { isDeepStrictEqual } from 'node:util';
import type { Logger } from 'pino';
import { encodeNative, loadTokenizer } from '../../../tokenizer/native.js';
import { readRouting } from '../../ground/hub/model-facts.js';
import { readTextFiles } from '../../ground/hub/model-files.js';
import type { Backend } from '../backend.js';
import { broadcastCalls } from './broadcast-routes.js';
import { engineAdapters } from './engine-adapters.js';
import { EngineClient } from './engine-client.js';
import { EngineHealth } from './engine-health.js';
import { namingStrays } from './engine-images.js';
import { checkRequirements } from './engine-requirements.js';
import { MOST_PROBE_TOKENS, PROBE_TEXT } from './probe.js';
import { RemoteBackend } from './remote-backend.js';
import { readServerInfo, type ServerInfo } from './server-info.js';
import { sglangDialect } from './sglang.js';
import { rouseSglang, sglangControl } from './sglang-control.js';
import { vllmDialect } from './vllm.js';
import { rouseVllm, vllmControl } from './vllm-control.js';

const ROUSERS = { sglang: rouseSglang, vllm: rouseVllm };

export interface RemoteOptions {
  engine: ServerInfo['engine'];
  engineUrl: string;
  engineApiKey?: string;
  engineAdminKey?: string;
  /** The folder and the EOS tokens of the model that the engine serves. */
  folder: string;
  eosTokenIds: number[];
  maxModelLen?: number;
  maxNumSeqs?: number;
  adapterLimits?: Backend['adapterLimits'];
  skipDrawnSeeds?: boolean;
  healthTimeoutMs: number;
  /** How often the engine's weights are checked. */
  watchMs?: number;
  logger: Logger;
}

/** Resolves once the engine is up and has shown that it reads token IDs as this model's tokenizer does. */
export async function startRemoteBackend(options: RemoteOptions): Promise<Backend> {
  const { engine: name, folder, logger } = options;
  const rouse = ROUSERS[name];
  // The address that OpenAI clients are given ends in /v1.
  const url = options.engineUrl.replace(/(\/v1)?\/*$/, '');
  const client = new EngineClient(url, options.engineApiKey?.trim(), options.engineAdminKey?.trim());
  const health = new EngineHealth(client, options.healthTimeoutMs);
  try {
    await health.untilUp(logger, () => rouse(client));
    // A missing flag is the better explanation of a failure here.
    const unroused = await rouse(client).catch((error: Error) => error);
    const serverInfo = await readServerInfo(client, name);
    await checkRequirements(client, serverInfo, options, logger);
    if (unroused) throw unroused;
    const textIds = await encodeNative(loadTokenizer(readTextFiles(folder)).encoder, PROBE_TEXT, false);
    await checkTokenizer(client, textIds, logger);
    const { dialect, control } = await speakTo(client, serverInfo, folder);
    const { data } = await client.json<{ data: { max_model_len?: number }[] }>('/v1/models');
    const context = (data[0]?.max_model_len ?? Infinity) - dialect.reservedTokens;
    // A sequence that moves comes back with its output as prompt, so all of it must fit there.
    const maxModelLen = Math.min(context, options.maxModelLen ?? Infinity, dialect.longestPrompt ?? Infinity);
    if (maxModelLen === Infinity) throw new Error('The engine does not state its context. Set --max-model-len.');
    const { adapterLimits, maxNumSeqs = 256, watchMs = 5_000 } = options;
    const backend = new RemoteBackend({
      engine: { ...options, name, dialect: namingStrays(dialect), routing: readRouting(folder) },
      control,
      callInBroadcast: broadcastCalls(client),
      health,
      adapters: engineAdapters(client, dialect, adapterLimits?.count ?? 0),
      adapterLimits,
      slots: maxNumSeqs,
      maxModelLen,
      folder,
      probeIds: textIds.slice(0, MOST_PROBE_TOKENS),
      watchMs,
      logger,
    });
    await backend.inPlace.start();
    return backend;
  } catch (error) {
    await health.close();
    throw error;
  }
}

async function speakTo(client: EngineClient, { engine, info }: ServerInfo, folder: string) {
  if (engine === 'sglang')
    return { dialect: sglangDialect(client, info), control: sglangControl(client, info, folder) };
  if (!info) throw new Error('The engine has no /server_info.');
  return { dialect: await vllmDialect(client, info), control: await vllmControl(client, info, folder) };
}

async function checkTokenizer(client: EngineClient, ours: number[], logger: Logger): Promise<void> {
  const answer = await client
    .json<{ tokens: number[] }>('/tokenize', { prompt: PROBE_TEXT, add_special_tokens: false })
    .catch((error) => {
      logger.warn({ reason: error.message }, "cannot check that --model names the engine's model");
    });
  if (answer && !isDeepStrictEqual(answer.tokens, ours)) {
    throw new Error("The engine's tokenizer is not this model's. --model must name the model that the engine serves.");
  }
}
