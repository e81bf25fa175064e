/** Durations are in seconds. cli/pool-flags.ts says what each setting does. */
export const poolDefaults = {
  dnsInterval: 2,
  heartbeatTimeout: 10,
  controlTimeout: 300,
  workerWait: 120,
  maxHeldRequests: 16_384,
  crashRetries: 3,
  requestTimeout: 0,
};

export interface PoolOptions extends Partial<typeof poolDefaults> {
  /** `HOST:PORT`, or `dns:NAME:PORT` for every address of a name. */
  worker: string[];
  /** The model's name, unless it is the gateway's first. Its workers must have been started with it. */
  pool?: string;
  workerKey?: string;
  workerTlsCa?: string;
  workerTlsCert?: string;
  workerTlsKey?: string;
  workerTlsName?: string;
}

export type PoolSettings = PoolOptions & typeof poolDefaults;
