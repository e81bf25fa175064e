import { once } from 'node:events';
import { join } from 'node:path';
import { ADAPTER_FOLDER, v1, workerService } from '../../proto/contract.js';
import { adapterSet } from '../../proto/kept-sets.js';
import { ApiError } from '../ground/errors.js';
import { Checkpoints } from './checkpoints.js';
import { expectNewLabel, highestOf, nextLabel, type StateChange } from './desired-state.js';
import type { Origin } from './intake.js';
import { inOneFormat } from './one-format.js';
import { stageEverywhere } from './staging.js';
import type { ProbeCheck } from './trainer-probe.js';
import { findAdapterFiles } from './weight-files.js';
import type { UpdaterDeps, WeightOptions } from './weight-updater.js';

/** How many unloaded names keep their count of labels. */
const REMEMBERED = 256;
/** The fleet's state lists every adapter, and travels whole. */
const MOST_ADAPTERS = 4096;

export type AdapterLoad = Origin & {
  name: string;
  /** One more than the name's highest integer label so far, if absent. */
  label?: string;
  probe?: ProbeCheck;
};

const named = (adapters: v1.Adapter[], name: string) => adapters.find((each) => each.name === name);
const without = (adapters: v1.Adapter[], name: string) => adapters.filter((each) => each.name !== name);

/** Loads and unloads LoRA adapters, by the same transaction as a weight update. */
export class Adapters {
  private readonly kept: Checkpoints | undefined;

  constructor(
    private readonly options: WeightOptions,
    private readonly deps: UpdaterDeps,
  ) {
    const { checkpointDir, loraModules } = options;
    if (loraModules?.length && !checkpointDir) {
      throw new Error('With Redis, --lora-modules needs --checkpoint-dir, a folder to keep the adapters in.');
    }
    this.kept = checkpointDir ? new Checkpoints(join(checkpointDir, ADAPTER_FOLDER)) : undefined;
  }

  /** Returns the adapter's label. */
  load(load: AdapterLoad): Promise<string> {
    return this.commit(load, this.options.weightsRoot ?? []);
  }

  /** Loads those of `--lora-modules` that the fleet has never had, so that a restart undoes nothing of a trainer's. */
  async preload(): Promise<void> {
    const { roster } = this.deps;
    for (const module of this.options.loraModules ?? []) {
      const known = () => named([...roster.state.adapters, ...roster.state.unloadedAdapters], module.name);
      while (!roster.ready) await once(roster, 'change');
      if (known()) continue;
      await this.commit(module, ['/'], true).catch((error) => {
        // Another gateway was starting too.
        if (!known()) throw new Error(`--lora-modules ${module.name}: ${error.message}`);
      });
    }
  }

  /** A name that is gone already is no error, so that the call can be repeated. */
  async unload(name: string): Promise<void> {
    const state = await this.deps.change(({ adapters, unloadedAdapters }) => {
      const gone = named(adapters, name);
      if (!gone && !named(unloadedAdapters, name))
        throw new ApiError('notFound', `There is no adapter "${name}".`, 'lora_name');
      if (!gone) return {};
      const remembered = new v1.Adapter({ name, highestLabel: gone.highestLabel });
      return {
        adapters: without(adapters, name),
        unloadedAdapters: [...unloadedAdapters, remembered].slice(-REMEMBERED),
      };
    });
    await this.prune(state);
  }

  private async commit(
    { name, label, probe, ...origin }: AdapterLoad,
    roots: string[],
    first = false,
  ): Promise<string> {
    const { roster, logger, refresh, change, intake, supply } = this.deps;
    const source = intake.sourceOf(origin, roots);
    const kept = this.kept as Checkpoints;
    const started = performance.now();
    await refresh();
    this.expectEnabled();
    const base = first ? undefined : named(roster.state.adapters, name);
    const checkpoint = await source.keep(kept, first ? findAdapterFiles : inOneFormat(findAdapterFiles));
    const { digest } = checkpoint;
    const decide = ({ adapters, unloadedAdapters }: v1.FleetState): StateChange => {
      const old = named(adapters, name);
      if (old?.digest === digest && (label ?? old.version) === old.version) return {};
      if (old?.digest !== base?.digest || old?.version !== base?.version) {
        throw new ApiError('conflict', `Another change to the adapter "${name}" was committed meanwhile.`);
      }
      expectNewLabel(label, old?.version);
      if (!old && adapters.length >= MOST_ADAPTERS) {
        throw new ApiError('invalid', `${MOST_ADAPTERS} adapters are loaded. Unload one.`, 'lora_name');
      }
      const { highestLabel = '' } = old ?? named(unloadedAdapters, name) ?? {};
      const version = label ?? nextLabel({ highestLabel });
      const loaded = new v1.Adapter({ name, digest, version, highestLabel: highestOf(highestLabel, version) });
      return { adapters: [...without(adapters, name), loaded], unloadedAdapters: without(unloadedAdapters, name) };
    };

    try {
      decide(roster.state);
      await stageEverywhere(roster, async (worker) => {
        const request = { digest, scoreIds: probe?.tokenIds };
        const stage = () => worker.connection.channel.call(workerService.stageAdapter, request);
        const reply = await supply.calling(worker, [adapterSet(digest)], stage);
        probe?.take(worker.address, reply);
      });
      probe?.expectScored();
    } catch (error) {
      if (checkpoint.created) await kept.remove(checkpoint);
      throw kept.blame(error, checkpoint, source.name);
    }
    await kept.claim(checkpoint);
    const state = await change(decide);
    const { version } = named(state.adapters, name) as v1.Adapter;
    logger.info({ adapter: name, version, digest, ms: Math.round(performance.now() - started) }, 'adapter loaded');
    await this.prune(state);
    return version;
  }

  private expectEnabled(): void {
    const workers = this.deps.roster.workers().filter(({ condition }) => condition === 'serving');
    const unable = workers.find(({ status }) => !status.adapterLimits);
    if (unable) throw new ApiError('unsupported', `Worker ${unable.address} was started without --enable-lora.`);
  }

  private async prune({ adapters }: v1.FleetState): Promise<void> {
    const held = this.deps.roster.workers().flatMap(({ status }) => status.heldAdapters);
    await this.kept
      ?.pruneUnused([...adapters.map(({ digest }) => digest), ...held])
      .catch((err) => this.deps.logger.warn({ err }, 'old adapters were not pruned'));
  }
}
