import type { Logger } from 'pino';
import { Registry } from 'prom-client';
import { checkpointDirOf } from '../../proto/contract.js';
import { GenerationMetrics } from '../generation/metrics.js';
import type { ModelOptions } from '../generation/model.js';
import { ModelSource } from '../generation/model-source.js';
import type { Lane } from '../generation/pipeline.js';
import { Pool, type PoolOptions } from '../resources/pool/pool.js';
import type { Store } from '../resources/store/store.js';
import type { TextThreads } from '../resources/text/threads.js';
import { Fleet } from './fleet.js';
import { LabelHistory } from './label-history.js';
import type { WeightOptions } from './weight-updater.js';

export type ServedOptions = PoolOptions & WeightOptions & ModelOptions & { workerWait: number };

export interface ServedDeps {
  store: Store;
  threads: TextThreads;
  logger: Logger;
}

/** The flags that describe a model are about the first. */
function optionsOf(name: string, options: ServedOptions): ServedOptions {
  if (!name) return options;
  return {
    ...options,
    pool: name,
    servedModelName: [name],
    chatTemplate: undefined,
    toolCallParser: 'auto',
    reasoningParser: 'auto',
    loraModules: [],
    checkpointDir: checkpointDirOf(options.checkpointDir, name),
  };
}

/** One model, with all that it shares with no other: its workers, its fleet state, its text and its metrics. */
export class ServedModel implements Lane {
  readonly registry = new Registry();
  readonly metrics = new GenerationMetrics(this.registry);
  readonly pool: Pool;
  readonly fleet: Fleet;
  readonly labels: LabelHistory;
  readonly source: ModelSource;
  /** Waits, for a bounded time, until a worker has described it. */
  readonly model = () => this.source.get();

  /** The first model's `name` is empty. */
  constructor(
    readonly name: string,
    given: ServedOptions,
    deps: ServedDeps,
  ) {
    const options = optionsOf(name, given);
    const { registry } = this;
    const logger = name ? deps.logger.child({ model: name }) : deps.logger;
    this.pool = new Pool(options, { logger, registry });
    this.labels = new LabelHistory(deps.store, this.pool.roster);
    this.fleet = new Fleet(options, { ...deps, pool: this.pool, logger, registry });
    const described = this.pool.model.then((description) => this.fleet.adapters.preload().then(() => description));
    const adapters = () => this.pool.roster.state.adapters.map((adapter) => adapter.name);
    this.source = new ModelSource(described, options, deps.threads, adapters);
  }

  /** The names of its adapters and snapshots. */
  get variants(): string[] {
    const { adapters, snapshots } = this.pool.roster.state;
    return [...adapters, ...snapshots].map(({ name }) => name);
  }

  snapshot(name: string | undefined) {
    return this.pool.roster.state.snapshots.find((each) => each.name === name);
  }

  close(): Promise<void> {
    this.pool.close();
    return this.fleet.close();
  }
}
