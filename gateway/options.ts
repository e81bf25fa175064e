import { type Spelling, spellings } from './dialects/token-fields.js';
import type { WeightOptions } from './fleet/weight-updater.js';
import type { AccessOptions } from './http/access.js';
import type { ServerOptions } from './http/server.js';
import type { ModelOptions } from './model/model.js';
import { type PoolOptions, poolDefaults } from './pool/options.js';
import type { StoreOptions } from './store/open-store.js';

interface OwnOptions extends ServerOptions, ModelOptions {
  host: string;
  port: number;
  tokenIdFields: readonly Spelling[];
  readTimeout: number;
  incrementalStreamingOutput: boolean;
  workerWait: number;
}

/** Durations are in seconds. cli/gateway.ts says what each setting does. */
export const gatewayDefaults: OwnOptions = {
  host: '127.0.0.1',
  port: 8000,
  servedModelName: [],
  generationConfig: 'auto',
  toolCallParser: 'auto',
  reasoningParser: 'think',
  tokenIdFields: spellings,
  readTimeout: 300,
  keepAliveTimeout: 650,
  incrementalStreamingOutput: false,
  workerWait: poolDefaults.workerWait,
};

export type GatewayOptions = Partial<OwnOptions> & PoolOptions & WeightOptions & StoreOptions & AccessOptions;
