import { setTimeout as delay } from 'node:timers/promises';
import type { Logger } from 'pino';
import { Gauge, type Registry } from 'prom-client';
import { isBroadcast, v1, workerService } from '../../proto/contract.js';
import { ApiError } from '../ground/errors.js';
import type { Channel } from '../resources/pool/channel.js';
import type { Pool } from '../resources/pool/pool.js';
import type { Worker } from '../resources/pool/roster.js';
import type { Store } from '../resources/store/store.js';
import { Adapters } from './adapters.js';
import { Broadcasts } from './broadcasts.js';
import { Patching } from './deltas/patching.js';
import { PublishedDeltas } from './deltas/published-deltas.js';
import { RunRecord } from './deltas/run-record.js';
import { DesiredState, type StateChange } from './desired-state.js';
import { Intake } from './intake.js';
import { outcomeOf } from './outcomes.js';
import { Propagation } from './propagation.js';
import { Snapshots } from './snapshots.js';
import { Supply } from './supply.js';
import { TextCheck } from './text-check.js';
import { Uploads } from './uploads.js';
import { type UpdaterDeps, type WeightOptions, type WeightUpdate, WeightUpdater } from './weight-updater.js';

/** How long a report waits for a worker before it goes by the last heartbeat. */
const SURVEY_MS = 1000;

/** How long every gateway gets to notice a worker's loss and to move its sequences. */
const FAILOVER_MS = 500;

const SLEEP_FLAGS = 'Start vLLM with --enable-sleep-mode, or SGLang with --enable-memory-saver.';

export interface Survey {
  workers: Worker[];
  state: v1.FleetState;
}

/** The control calls. Each acts on the whole pool through any one gateway, and is safe to repeat. */
export class Fleet {
  readonly adapters: Adapters;
  readonly snapshots: Snapshots;
  readonly broadcasts: Broadcasts;
  readonly deltas: PublishedDeltas;
  readonly patching: Patching;
  readonly supply: Supply;
  readonly uploads: Uploads;
  private readonly pool: Pool;
  private readonly desired: DesiredState;
  private readonly propagation: Propagation;
  private readonly updater: WeightUpdater;

  constructor(options: WeightOptions, deps: { pool: Pool; store: Store; logger: Logger; registry: Registry }) {
    const { pool, store, logger, registry } = deps;
    this.pool = pool;
    const intake = new Intake(new TextCheck(options, pool.roster));
    this.supply = new Supply(options.checkpointDir, pool.roster, logger);
    const updating: UpdaterDeps = {
      roster: pool.roster,
      logger,
      registry,
      intake,
      supply: this.supply,
      refresh: () => Promise.all([this.survey(), this.desired.pull()]),
      abortAll: () => this.abort('all'),
      change: (decide) => this.change(decide),
    };
    this.updater = new WeightUpdater(options, updating);
    this.adapters = new Adapters(options, updating);
    this.uploads = new Uploads(options, { store, intake, logger });
    this.snapshots = new Snapshots(updating);
    this.patching = new Patching(options.checkpointDir ?? '', pool.roster, this.supply);
    this.deltas = new PublishedDeltas(options, {
      record: new RunRecord(store, pool.roster),
      patching: this.patching,
      intake,
      update: (update) => this.updateWeights(update),
    });
    this.broadcasts = new Broadcasts({
      ...updating,
      patienceMs: pool.controlTimeoutMs,
      count: (outcome) => this.updater.updates.inc({ outcome }),
    });
    this.desired = new DesiredState(store, pool.roster, logger);
    this.propagation = new Propagation(pool.roster, this.supply, logger);
    new Gauge({
      name: 'tokenwire_gateway_paused',
      help: '1 while the fleet is paused',
      registers: [registry],
      collect() {
        this.set(pool.roster.state.pause ? 1 : 0);
      },
    });
  }

  /** The workers' statuses and the newest state as of now, so that what another gateway has just done shows. */
  async survey(): Promise<Survey> {
    const { roster } = this.pool;
    const late = delay(SURVEY_MS, undefined, { ref: false });
    const ask = async (worker: Worker) => {
      const call = worker.connection.channel.call(workerService.getStatus, {}).catch(() => undefined);
      const status = (await Promise.race([call, late]))?.status ?? worker.status;
      if (status.state) roster.adopt(status.state);
      return { ...worker, status };
    };
    return { workers: await Promise.all(roster.workers().map(ask)), state: roster.state };
  }

  /** PAUSE_MODE_UNSPECIFIED resumes. */
  async setPause(pause: v1.PauseMode): Promise<void> {
    const { roster } = this.pool;
    if (!pause) await this.broadcasts.endImplicit();
    let workers = roster.workers();
    await this.change(() => ({ pause }));
    if (pause !== v1.PauseMode.PAUSE_MODE_WAIT) return;
    // A worker that was lost meanwhile has left its sequences to others, which may have answered already.
    const gaveUp = ({ connection, status }: Worker) =>
      !connection.status || (connection.status.draining && status.running > 0);
    while (workers.some(gaveUp) && roster.state.pause === pause) {
      await delay(FAILOVER_MS);
      workers = roster.workers();
      await this.propagation.settleAgain();
    }
  }

  /** Resolves once the workers have given their devices' memory back. */
  async sleep(abort: boolean): Promise<void> {
    const unable = (await this.survey()).workers.find(({ status }) => !status.canSleep);
    if (unable) throw new ApiError('unsupported', `Worker ${unable.address} cannot sleep. ${SLEEP_FLAGS}`);
    await this.broadcasts.interrupt('a sleep');
    if (abort) await this.abort('all');
    await this.change(() => ({ asleep: true }));
    // A trainer is about to count on that memory.
    const awake = (await this.survey()).workers.find(({ status }) => !status.state?.asleep);
    if (awake) throw new ApiError('unavailable', `Worker ${awake.address} has not gone to sleep. Try again.`);
  }

  /** All workers wake, or else the pool sleeps on and holds no memory. With `resume`, a wake also ends a pause. */
  async wake(resume: boolean): Promise<void> {
    await Promise.all([this.survey(), this.desired.pull()]);
    if (!this.pool.roster.state.asleep) return;
    try {
      await this.callAll(async (channel, { canSleep }) => canSleep && channel.call(workerService.prepareWake, {}));
    } catch (error) {
      await this.change(({ asleep }) => (asleep ? { asleep } : {}));
      throw new ApiError('unavailable', `The pool is still asleep. ${(error as Error).message}`);
    }
    await this.change(() => ({ asleep: false, ...(resume && { pause: v1.PauseMode.PAUSE_MODE_UNSPECIFIED }) }));
  }

  /** Renames the serving weights, or names those that are being broadcast. */
  async relabel(weightVersion: string, abort: boolean): Promise<void> {
    if (await this.broadcasts.name(weightVersion)) return;
    await this.expectFleetWeights();
    if (abort && (await this.survey()).state.weightVersion !== weightVersion) await this.abort('all');
    await this.change(() => ({ weightVersion }));
  }

  /** Returns the new label. */
  async updateWeights(update: WeightUpdate): Promise<string> {
    await this.broadcasts.interrupt('an update from disk');
    return this.updater.run(update);
  }

  /** Returns how many sequences ended. */
  async abort(requestIds: string[] | 'all'): Promise<number> {
    const all = requestIds === 'all';
    const named = new Set(all ? [] : requestIds);
    let aborted = 0;
    // A lost worker's sequences are on their way to the others, which a second round catches.
    for (let round = 0; round < 2; round++) {
      aborted += this.pool.abortHeld((requestId) => all || named.has(requestId));
      const complete = await this.callAll(async (channel) => {
        const reply = await channel.call(workerService.abort, { all, requestIds: [...named] });
        aborted += reply.aborted;
      });
      if (complete) break;
    }
    return aborted;
  }

  /** With `recompute`, running sequences drop their keys and values too. */
  async flushCache(recompute = false): Promise<void> {
    await this.callAll((channel) => channel.call(workerService.flushCache, { recompute }));
  }

  close(): Promise<void> {
    this.desired.close();
    return this.uploads.close();
  }

  /** Whoever has updated an engine directly would take the new label for that of the new weights, which are undone. */
  private async expectFleetWeights(): Promise<void> {
    await this.callAll(async (channel, { loadsInPlace, lacksWeights, state }) => {
      if (lacksWeights && isBroadcast(state?.checkpointDigest ?? '')) return;
      const reply = loadsInPlace ? await channel.call(workerService.getStatus, { checkWeights: true }) : undefined;
      if (!reply?.status?.lacksWeights) return;
      const problem = "An engine does not have the pool's weights, and is about to load them again.";
      throw new ApiError(
        'conflict',
        `${problem} To change the weights, call this gateway's /update_weights_from_disk.`,
      );
    });
  }

  /** Returns whether no worker was lost. */
  private async callAll(call: (channel: Channel, status: v1.WorkerStatus) => Promise<unknown>): Promise<boolean> {
    const workers = this.pool.roster.workers();
    const outcomes = await Promise.all(
      workers.map((worker) => outcomeOf(worker, call(worker.connection.channel, worker.status))),
    );
    for (const outcome of outcomes) if (outcome instanceof ApiError) throw outcome;
    return !outcomes.includes('lost');
  }

  private async change(decide: (state: v1.FleetState) => StateChange): Promise<v1.FleetState> {
    // The store may have lost a state that only the workers still have.
    const { state: previous } = await this.survey();
    const committed = await this.desired.commit(decide);
    await this.propagation.settle(previous);
    const { epoch, nonce } = this.pool.roster.state;
    if (epoch !== committed.epoch || nonce === committed.nonce) return committed;
    throw new ApiError('conflict', 'Another control call was committed at the same time and has won. Try again.');
  }
}
