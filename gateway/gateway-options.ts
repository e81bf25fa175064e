import { getHeapStatistics } from 'node:v8';
import type { ParserChoice } from './conversations/assistant/output-plan.js';
import type { WeightOptions } from './fleet/weight-updater.js';
import type { ModelOptions } from './generation/model.js';
import { type PoolOptions, poolDefaults } from './resources/pool/options.js';
import type { StoreOptions } from './resources/store/open-store.js';
import type { RoutesFormat } from './routes/formats/replay-data.js';
import { type Spelling, spellings } from './routes/formats/token-fields.js';
import type { AccessOptions } from './routes/http/access.js';
import type { ServerOptions } from './routes/http/server.js';

interface OwnOptions extends ServerOptions, ModelOptions, ParserChoice {
  host: string;
  /** Further models, whose workers are yet to be named. */
  pools?: string[];
  port: number;
  tokenIdFields: readonly Spelling[];
  routedExpertsFormat: RoutesFormat;
  readTimeout: number;
  incrementalStreamingOutput: boolean;
  workerWait: number;
}

/** Durations are in seconds. cli/gateway.ts says what each setting does. */
export const gatewayDefaults: OwnOptions = {
  host: '127.0.0.1',
  port: 8000,
  servedModelName: [],
  maxLogprobs: 128,
  maxSamplingMask: 4096,
  routedExpertsFormat: 'npy',
  toolCallParser: 'auto',
  reasoningParser: 'auto',
  tokenIdFields: spellings,
  readTimeout: 300,
  keepAliveTimeout: 650,
  uploadTimeout: 60,
  // Node sizes its heap from the machine's memory, or from the container's limit.
  bodyBudgetMib: Math.ceil(getHeapStatistics().heap_size_limit / 8 / 2 ** 20),
  incrementalStreamingOutput: false,
  workerWait: poolDefaults.workerWait,
};

export type GatewayOptions = Partial<OwnOptions> & PoolOptions & WeightOptions & StoreOptions & AccessOptions;
