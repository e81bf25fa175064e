import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { Counter, Gauge, type Registry } from 'prom-client';
import { type v1, workerService } from '../../proto/contract.js';
import { ApiError } from '../errors.js';
import type { Channel } from '../pool/channel.js';
import type { Pool } from '../pool/pool.js';
import type { Worker } from '../pool/roster.js';
import type { Store } from '../store/store.js';
import { Checkpoints } from './checkpoints.js';
import { DesiredState, nextLabel, type StateChange } from './desired-state.js';
import { gather, isFailure, isTimeout, outcomeOf } from './outcomes.js';
import { Propagation } from './propagation.js';
import { findWeightFiles } from './weight-files.js';

/** How long a report waits for a worker before it goes by the last heartbeat. */
const SURVEY_MS = 1000;

export interface FleetOptions {
  weightsRoot?: string[];
  checkpointDir?: string;
  keepCheckpoints?: number;
}

export interface Survey {
  workers: Worker[];
  state: v1.FleetState;
}

export interface WeightUpdate {
  folder: string;
  /** The next integer if absent. */
  label?: string;
  /** Ends all requests just before the switch. */
  abort?: boolean;
}

/** The control calls. Each acts on the whole pool through any one gateway, and is safe to repeat. */
export class Fleet {
  private readonly pool: Pool;
  private readonly logger: Logger;
  private readonly desired: DesiredState;
  private readonly propagation: Propagation;
  private readonly roots: string[];
  private readonly checkpoints: Checkpoints | undefined;
  private readonly updates: Counter<'outcome'>;

  constructor(options: FleetOptions, deps: { pool: Pool; store: Store; logger: Logger; registry: Registry }) {
    const { pool, store, logger, registry } = deps;
    const { weightsRoot = [], checkpointDir, keepCheckpoints } = options;
    if (weightsRoot.length > 0 && !checkpointDir) {
      throw new Error('--weights-root needs --checkpoint-dir, a folder that all gateways and workers share.');
    }
    this.pool = pool;
    this.logger = logger;
    this.roots = weightsRoot;
    this.checkpoints = checkpointDir ? new Checkpoints(checkpointDir, keepCheckpoints) : undefined;
    this.desired = new DesiredState(store, pool.roster, logger);
    this.propagation = new Propagation(pool.roster, logger);
    this.updates = new Counter({
      name: 'tokenwire_gateway_weight_updates_total',
      help: 'Weight updates through this gateway',
      labelNames: ['outcome'],
      registers: [registry],
    });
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
    const late = sleep(SURVEY_MS, undefined, { ref: false });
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
    await this.change(() => ({ pause }));
  }

  /** Renames the serving weights. */
  async relabel(weightVersion: string, abort: boolean): Promise<void> {
    if (abort && (await this.survey()).state.weightVersion !== weightVersion) await this.abort('all');
    await this.change(() => ({ weightVersion }));
  }

  /** Returns the new label. Until it has committed, a failure leaves the old weights serving everywhere. */
  async updateWeights(update: WeightUpdate): Promise<string> {
    try {
      const label = await this.switchWeights(update);
      this.updates.inc({ outcome: 'switched' });
      return label;
    } catch (error) {
      this.updates.inc({ outcome: 'failed' });
      this.logger.warn({ folder: update.folder, problem: (error as Error).message }, 'weight update failed');
      throw error;
    }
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

  async flushCache(): Promise<void> {
    await this.callAll((channel) => channel.call(workerService.flushCache, {}));
  }

  close(): void {
    this.desired.close();
  }

  /** Returns whether no worker was lost. */
  private async callAll(call: (channel: Channel) => Promise<unknown>): Promise<boolean> {
    const workers = this.pool.roster.workers();
    const outcomes = await Promise.all(workers.map((worker) => outcomeOf(worker, call(worker.connection.channel))));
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

  private async switchWeights({ folder, label, abort }: WeightUpdate): Promise<string> {
    const { checkpoints } = this;
    if (!checkpoints || this.roots.length === 0) {
      throw new ApiError('forbidden', 'Weight updates are off. Start the gateway with --weights-root.');
    }
    const started = performance.now();
    const files = await findWeightFiles(folder, this.roots);
    await Promise.all([this.survey(), this.desired.pull()]);
    const base = this.pool.roster.state;
    const checkpoint = await checkpoints.keep(files);
    const { digest } = checkpoint;
    // True of a repeated call, and of one that ran beside its own repetition.
    const isDone = (state: v1.FleetState) =>
      state.checkpointDigest === digest && (label ?? state.weightVersion) === state.weightVersion;
    const decide = (state: v1.FleetState): StateChange => {
      if (isDone(state)) return {};
      if (state.checkpointDigest !== base.checkpointDigest || state.weightVersion !== base.weightVersion) {
        throw new ApiError('conflict', `Another update, to version ${state.weightVersion}, was committed meanwhile.`);
      }
      return { checkpointDigest: digest, weightVersion: label ?? nextLabel(state) };
    };

    try {
      await this.stage(digest);
      // An update that has already lost must not abort the winner's requests.
      decide(this.pool.roster.state);
    } catch (error) {
      if (checkpoint.created) await checkpoints.remove(checkpoint);
      throw error;
    }
    await checkpoints.claim(digest);
    if (abort && !isDone(this.pool.roster.state)) await this.abort('all');
    const { weightVersion } = await this.change(decide);
    this.logger.info({ weightVersion, digest, ms: Math.round(performance.now() - started) }, 'weights updated');
    await checkpoints.prune(digest).catch((err) => this.logger.warn({ err }, 'old checkpoints were not pruned'));
    return weightVersion;
  }

  /** Any serving worker can refuse the checkpoint. One that is behind or gives no answer may be stuck, and has no veto. */
  private async stage(checkpointDigest: string): Promise<void> {
    const workers = this.pool.roster.workers().filter(({ condition }) => condition !== 'draining');
    const isServing = ({ condition }: Worker) => condition === 'serving';
    const load = (worker: Worker) =>
      outcomeOf(worker, worker.connection.channel.call(workerService.stageWeights, { checkpointDigest }));
    const outcomes = await gather(workers, load, isServing);
    const staged = [...outcomes.values()].includes('done');
    for (const [worker, outcome] of outcomes) {
      if (isFailure(outcome) && (!staged || (isServing(worker) && !isTimeout(outcome)))) throw outcome;
    }
    if (!staged) throw new ApiError('unavailable', 'No worker was available to check the weights. Try again.');
  }
}
