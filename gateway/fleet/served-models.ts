import { AggregatorRegistry } from 'prom-client';
import { type Leniency, type Model, modelNotFound } from '../generation/model.js';
import type { Weights } from '../generation/token-record.js';
import { ApiError, invalid } from '../ground/errors.js';
import { workersByPool } from '../resources/pool/pool-names.js';
import { type ServedDeps, ServedModel, type ServedOptions } from './served-model.js';

export interface ServedModelsOptions extends ServedOptions {
  /** Further models, whose workers are yet to be named. */
  pools?: string[];
}

/**
 * A gateway's models, and which of them a name means. The operator names all but the first, so neither the order of
 * flags nor that in which workers answer decides anything.
 */
export class ServedModels {
  readonly all: ServedModel[];
  readonly first: ServedModel;

  constructor(options: ServedModelsOptions, deps: ServedDeps) {
    const workers = workersByPool(options.worker, options.pools);
    if (options.worker.length > 0 && workers.get('')?.length === 0) {
      throw new Error("Give the first model's workers without a name, as --worker HOST:PORT.");
    }
    const taken = [...options.servedModelName, ...(options.loraModules ?? []).map(({ name }) => name)];
    const twice = taken.find((name) => name && workers.has(name));
    if (twice) throw new Error(`"${twice}" names two models.`);
    this.all = [...workers].map(([name, worker]) => new ServedModel(name, { ...options, worker }, deps));
    this.first = this.all[0] as ServedModel;
    if (this.all.length === 1) return;
    for (const { name, registry } of this.all) registry.setDefaultLabels({ model: name || 'default' });
  }

  /** Resolves once workers have described every model. Rejects if the gateway cannot serve one of them. */
  loaded(): Promise<unknown> {
    const check = async ({ name, source }: ServedModel) => {
      const [own] = (await source.model).names;
      if (!name && this.named(own)) throw new Error(`"${own}" names two models. Give the first a --served-model-name.`);
    };
    return Promise.all(this.all.map(check));
  }

  /** Takes new `--worker` values for the models that there are. */
  setWorkers(values: string[]): void {
    const workers = workersByPool(values);
    for (const { name, pool } of this.all) pool.setWorkers(workers.get(name) ?? []);
  }

  /** Whether there has only ever been one model, so that an unknown name cannot have meant another. */
  get sole(): boolean {
    return this.all.length === 1 && !this.first.pool.roster.state.hadSnapshots;
  }

  /** The model with this pool. */
  named(pool: string): ServedModel | undefined {
    return this.all.find(({ name }) => name === pool);
  }

  /** Every name that a request may give. Those of the first model are known once a worker has described it. */
  async names(): Promise<string[]> {
    const { names } = await this.first.model();
    return [...names, ...this.all.flatMap(({ name, variants }) => (name ? [name, ...variants] : variants))];
  }

  /** The model that has this name, or an adapter or a snapshot of this name. */
  async find(name: string | undefined): Promise<ServedModel | undefined> {
    if (!name || name === 'default') return this.first;
    const known = this.named(name) ?? this.ownerOf(name);
    if (known) return known;
    // The wait may also bring word of adapters and snapshots.
    return (await this.first.model()).names.includes(name) ? this.first : this.ownerOf(name);
  }

  async expect(name: string | undefined): Promise<ServedModel> {
    const served = await this.find(name);
    if (served) return served;
    throw modelNotFound('model', name as string, await this.names());
  }

  /** What a request that gives this name is served by. */
  async model(name: string | undefined, lenient?: Leniency): Promise<Model> {
    const served = (await this.find(name)) ?? (this.forgives(lenient) ? this.first : await this.expect(name));
    const snapshot = served.snapshot(name);
    const model = await served.model();
    return snapshot ? model.frozenAs(snapshot) : model;
  }

  /** Refuses a name for a new adapter or snapshot, unless it is free or among its maker's `own`. */
  async expectFree(name: string, param: string, own: { name: string }[]): Promise<void> {
    if (own.some((each) => each.name === name) || !(await this.find(name))) return;
    throw invalid(param, `"${name}" is ${this.ownerOf(name) ? 'taken by an adapter or a snapshot' : 'the base model'}`);
  }

  /** Ends these requests, whichever model runs them. Returns how many sequences ended. */
  async abort(requestIds: string[]): Promise<number> {
    const counts = await Promise.all(this.all.map(({ fleet }) => fleet.abort(requestIds)));
    return counts.reduce((sum, count) => sum + count, 0);
  }

  /** Says how many updates ago some weights served, as of now. A snapshot has no updates. */
  ages(): (weights: Weights) => Promise<number> {
    const byModel = new Map(this.all.map(({ name, labels }) => [name, labels.ages()]));
    return async (weights) => byModel.get(weights.model ?? '')?.(weights) ?? 0;
  }

  /** In Prometheus's format, with each metric once. */
  async metrics(): Promise<string> {
    if (this.all.length === 1) return this.first.registry.metrics();
    const each = await Promise.all(this.all.map(({ registry }) => registry.getMetricsAsJSON()));
    return AggregatorRegistry.aggregate(each).metrics();
  }

  private forgives(lenient: Leniency | undefined): boolean {
    if (lenient !== 'if sole') return lenient === 'always';
    // The name may be that of a snapshot which only the store remembers.
    if (this.first.pool.roster.informed) return this.sole;
    throw new ApiError('unavailable', "The fleet's state has not yet been read from the store");
  }

  /** Two models' states are committed apart, so calls at the same moment can give both one name. */
  private ownerOf(name: string): ServedModel | undefined {
    const owners = this.all.flatMap((served) => served.variants.filter((each) => each === name).map(() => served));
    if (owners.length < 2) return owners[0];
    throw new ApiError('conflict', `Several adapters or snapshots are named "${name}". Remove one.`, 'model');
  }
}
