import { randomUUID } from 'node:crypto';
import { v1, workerService } from '../../proto/contract.js';
import { baseSet } from '../../proto/kept-sets.js';
import { ApiError } from '../ground/errors.js';
import type { Connection } from '../resources/pool/connection.js';
import type { Worker } from '../resources/pool/roster.js';
import type { StateChange } from './desired-state.js';
import { stageEverywhere } from './staging.js';
import type { UpdaterDeps } from './weight-updater.js';

/** How long a worker that could not load a snapshot is left alone. */
const RETRY_MS = 30_000;

const named = ({ snapshots }: v1.FleetState, name: string) => snapshots.find((each) => each.name === name);

const stage = ({ connection }: Worker, checkpointDigest: string) =>
  connection.channel.call(workerService.stageSnapshot, { checkpointDigest });

/** Keeps the serving weights under a name, by the same transaction as a weight update. */
export class Snapshots {
  /** When each worker may next be given the snapshots that it lacks. */
  private readonly mendAfter = new WeakMap<Connection, number>();

  constructor(private readonly deps: UpdaterDeps) {
    deps.roster.on('change', () => {
      for (const worker of deps.roster.workers()) if (worker.status.lackedSnapshots.length > 0) void this.mend(worker);
    });
  }

  /** Returns its label. The call can be repeated for as long as the same weights serve. */
  async create(name: string): Promise<string> {
    const { roster, logger, refresh, change } = this.deps;
    await refresh();
    const { checkpointDigest } = roster.state;
    const decide = (state: v1.FleetState): StateChange => {
      const old = named(state, name);
      if (old?.checkpointDigest === checkpointDigest) return {};
      if (old) {
        const problem = `The snapshot "${name}" has other weights, version ${old.version}. Delete it first.`;
        throw new ApiError('conflict', problem, 'name', 'snapshot_exists');
      }
      if (state.checkpointDigest !== checkpointDigest) {
        throw new ApiError(
          'conflict',
          `An update, to version ${state.weightVersion}, was committed meanwhile. Try again.`,
        );
      }
      const snapshot = new v1.Snapshot({ name, id: randomUUID(), checkpointDigest, version: state.weightVersion });
      return { snapshots: [...state.snapshots, snapshot], hadSnapshots: true };
    };
    decide(roster.state);
    await stageEverywhere(roster, (worker) => stage(worker, checkpointDigest));
    const { version } = named(await change(decide), name) as v1.Snapshot;
    logger.info({ snapshot: name, version }, 'snapshot made');
    return version;
  }

  /** Its running sequences end with the tokens so far. Its checkpoint is pruned with the next update. */
  async delete(name: string): Promise<void> {
    await this.deps.change((state) => {
      if (named(state, name)) return { snapshots: state.snapshots.filter((each) => each.name !== name) };
      throw new ApiError('notFound', `There is no snapshot "${name}".`, 'name');
    });
  }

  /** Never rejects. A worker that has started anew may lack the files, or the memory. */
  private async mend(worker: Worker): Promise<void> {
    const { roster, supply, logger } = this.deps;
    const { address, connection, status } = worker;
    if (performance.now() < (this.mendAfter.get(connection) ?? 0)) return;
    this.mendAfter.set(connection, Infinity);
    for (const { id, name, checkpointDigest } of roster.state.snapshots) {
      if (!status.lackedSnapshots.includes(id)) continue;
      const warn = ({ message: problem }: Error) =>
        logger.warn({ worker: address, snapshot: name, problem }, 'worker lacks a snapshot');
      if (checkpointDigest && !status.loadsInPlace) await supply.provide(worker, baseSet(checkpointDigest)).catch(warn);
      // Its requests wait until this has been tried, with or without the files.
      await stage(worker, checkpointDigest).catch(warn);
    }
    this.mendAfter.set(connection, performance.now() + RETRY_MS);
  }
}
