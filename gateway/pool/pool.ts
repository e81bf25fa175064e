import type { Logger } from 'pino';
import type { Registry } from 'prom-client';
import { v1 } from '../../proto/contract.js';
import { ApiError } from '../errors.js';
import type { Connection } from './connection.js';
import { BanList } from './crashes.js';
import { type Resolver, systemResolver } from './discovery.js';
import { canContinue, hasOutput, type Job, type JobRunner } from './job.js';
import { registerPoolMetrics } from './metrics.js';
import { type PoolOptions, type PoolSettings, poolDefaults } from './options.js';
import { Roster, type Worker } from './roster.js';
import { Router, routingKeys } from './routing.js';
import { Run, type RunListener, type Setback } from './run.js';

export type { PoolOptions } from './options.js';

const TICK_MS = 100;
/** Each retry sends a whole prompt to a worker that may still be full. */
const RETRIES_PER_TICK = 32;
/** How long a suspect waits for a second worker before it may have the last one. */
const LAST_WORKER_MS = 30_000;

const crashError = () =>
  new ApiError('internal', 'Workers crashed each time that they ran this request.', null, 'worker_crashed');

/** Runs jobs on workers, and moves them when a worker is lost. It holds a job only while no worker can take it. */
export class Pool implements JobRunner {
  readonly roster: Roster;
  /** Settles when the first worker has answered. */
  readonly model: Promise<v1.DescribeResponse>;
  private readonly settings: PoolSettings;
  private readonly logger: Logger;
  private readonly metrics;
  private readonly router = new Router();
  private readonly banned = new BanList();
  private readonly runs = new Set<Run>();
  /** The runs that are on no worker, longest waiting first. */
  private readonly held = new Set<Run>();
  /** The last suspect that each worker was given. */
  private readonly suspects = new WeakMap<Connection, Run>();
  private readonly ticker: NodeJS.Timeout;
  private dispatching: NodeJS.Immediate | undefined;
  /** When a held run last had the prospect of a worker. */
  private servedAt = 0;
  /** A crashed worker may leave the roster altogether, so this tells whether others are likely to come back. */
  private mostServing = 0;
  private pausedMs = 0;
  private pausedAt: number | undefined;

  private readonly listener: RunListener = {
    displaced: (run, from, reason) => this.displaced(run, from, reason),
    broke: (run, err) => {
      this.logger.error({ requestId: run.job.submission.requestId, err }, 'a reply could not be built');
      run.fail(err instanceof ApiError ? err : new ApiError('internal', 'The reply could not be built.'));
    },
    ended: (run) => {
      this.runs.delete(run);
      this.held.delete(run);
    },
  };

  constructor(options: PoolOptions, deps: { logger: Logger; registry: Registry; resolver?: Resolver }) {
    this.settings = { ...poolDefaults, ...options };
    this.logger = deps.logger;
    this.roster = new Roster(this.settings, deps.logger, deps.resolver ?? systemResolver);
    this.roster.on('change', () => this.schedule()).on('state', (previous) => this.stateChanged(previous));
    this.roster.on('replaced', () => this.weightsReplaced());
    this.model = this.roster.model;
    this.metrics = registerPoolMetrics(deps.registry, this.roster, () => this.held.size);
    this.ticker = setInterval(() => this.tick(), TICK_MS);
  }

  /** Whether a request would be served. A pause only delays it. */
  get ready(): boolean {
    return this.roster.ready;
  }

  /** The newest label known. */
  get weightVersion(): string {
    return this.roster.state.weightVersion;
  }

  /** How many sequences wait in this gateway. */
  get heldSequences(): number {
    return [...this.held].reduce((sum, run) => sum + run.sequences, 0);
  }

  setWorkers(addresses: string[]): void {
    this.roster.follow(addresses);
  }

  run(job: Job): () => void {
    const timeoutMs = Math.min(job.timeoutMs ?? Infinity, this.settings.requestTimeout * 1000 || Infinity);
    const run = new Run(job, this.now() + timeoutMs, this.listener);
    this.runs.add(run);
    this.hold(run);
    return () => run.end();
  }

  /**
   * The gateway's part in an abort that the workers are also told of: it ends the matching jobs that are on no
   * worker, and keeps the others from failing over. Returns how many sequences it ended.
   */
  abortHeld(matches: (requestId: string) => boolean): number {
    let aborted = 0;
    for (const run of [...this.runs]) {
      if (!matches(run.job.submission.requestId)) continue;
      run.aborting = true;
      if (run.connection) continue;
      aborted += run.sequences;
      run.abort(this.weightVersion);
    }
    return aborted;
  }

  close(): void {
    clearInterval(this.ticker);
    for (const run of this.runs) run.fail(new ApiError('unavailable', 'The gateway is shutting down.'));
    this.roster.close();
  }

  /** Milliseconds on a clock that stands still while the fleet is paused or asleep. */
  private now(): number {
    return (this.pausedAt ?? performance.now()) - this.pausedMs;
  }

  private stateChanged(previous: v1.FleetState): void {
    const { pause, asleep } = this.roster.state;
    if (this.pausedAt !== undefined) this.pausedMs += performance.now() - this.pausedAt;
    this.pausedAt = pause || asleep ? performance.now() : undefined;
    if (pause === v1.PauseMode.PAUSE_MODE_ABORT && pause !== previous.pause) this.abortHeld(() => true);
  }

  /** Going on would put the tokens of two sets of weights under one label. */
  private weightsReplaced(): void {
    for (const run of this.held) {
      if (hasOutput(run.job))
        run.fail(new ApiError('unavailable', 'The workers were replaced by ones with other weights.'));
    }
  }

  private hold(run: Run): void {
    run.heldSince = this.now();
    this.held.add(run);
    this.schedule();
  }

  private displaced(run: Run, from: Connection, reason: Setback): void {
    if (run.aborting) {
      run.abort(this.weightVersion);
      return;
    }
    if (run.queued) {
      this.metrics.failovers.inc({ reason }, run.sequences);
      const { requestId } = run.job.submission;
      this.logger.info({ requestId, reason, sequences: run.sequences }, 'request left its worker');
    }
    const wasSuspect = run.crashes.suspect;
    if (reason === 'crash' || reason === 'hang') run.crashes.charge(run.started);
    else {
      run.refusals.set(from, reason);
      // A worker that gives up a running sequence, and is neither busy nor draining, has lost its engine.
      const lostEngine = reason === 'unavailable' && run.started && !from.status?.draining;
      if (reason === 'gap' || lostEngine) run.crashes.charge(true);
    }
    if (run.crashes.strikes > this.settings.crashRetries) {
      this.logger.error({ requestId: run.job.submission.requestId }, 'request ran out of crash retries');
      if (wasSuspect) this.banned.add(run.job);
      run.fail(crashError());
    } else this.hold(run);
  }

  private schedule(): void {
    this.dispatching ??= setImmediate(() => {
      this.dispatching = undefined;
      this.dispatch();
    });
  }

  private dispatch(): void {
    const workers = this.roster.workers();
    const serving = workers.filter(({ condition }) => condition === 'serving');
    this.evacuate(workers, serving);
    this.mostServing = Math.max(this.mostServing, serving.length);
    let waiting = 0;
    for (const run of this.held) {
      if (serving.length > 0) this.place(run, serving);
      if (!this.held.has(run) || ++waiting <= this.settings.maxHeldRequests || run.accepted) continue;
      run.fail(new ApiError('overloaded', 'No worker is available, and too many requests are waiting for one.'));
    }
    for (const { connection } of workers) connection.flush();
  }

  /** A sequence finishes on a worker that drains if it has nowhere to go, or if a pause is waiting for its end. */
  private evacuate(workers: Worker[], serving: Worker[]): void {
    if (this.roster.state.pause === v1.PauseMode.PAUSE_MODE_WAIT) return;
    for (const { status, connection } of workers) {
      if (!status.draining || connection.idle) continue;
      for (const run of this.runs) {
        if (run.connection !== connection) continue;
        if (serving.some((worker) => canContinue(worker, run.job))) run.displace('drain');
      }
    }
  }

  private place(run: Run, serving: Worker[]): void {
    const { submission, affinity } = run.job;
    const able = serving.filter((worker) => canContinue(worker, run.job));
    // If none is able, any of them will tell the client why.
    const willing = (able.length > 0 ? able : serving).filter(({ connection }) => !run.refusals.has(connection));
    const candidates = run.crashes.suspect ? this.forSuspect(run, willing) : willing;
    if (candidates.length === 0) {
      if (run.accepted || ![...run.refusals.values()].includes('overloaded')) return;
      run.fail(new ApiError('overloaded', "Every worker's queue is full. Try again later."));
    } else if (this.banned.has(run.job)) {
      run.fail(crashError());
    } else {
      run.keys ??= routingKeys(submission.promptIds, this.roster.described?.eosTokenIds ?? [], affinity);
      const { connection } = this.router.choose(candidates, run.keys);
      if (run.crashes.suspect) this.suspects.set(connection, run);
      this.held.delete(run);
      run.place(connection, this.roster.state);
    }
  }

  /** A suspect shares a worker with no other suspect, and leaves the last worker alone while others may come back. */
  private forSuspect(run: Run, workers: Worker[]): Worker[] {
    const last = workers.length === 1 && this.mostServing > 1;
    if (last && this.now() - run.heldSince < LAST_WORKER_MS) return [];
    return workers.filter(({ connection }) => {
      const other = this.suspects.get(connection);
      return !(other?.connection === connection && other.crashes.suspect);
    });
  }

  private tick(): void {
    const now = this.now();
    for (const run of this.runs) {
      if (now > run.deadline) run.fail(new ApiError('timeout', 'The request did not finish before its deadline.'));
    }
    if (this.held.size === 0) return;
    const { workerWait } = this.settings;
    const anyServing = this.roster.workers().some(({ condition }) => condition === 'serving');
    if (anyServing) this.servedAt = now;
    let retries = RETRIES_PER_TICK;
    for (const run of this.held) {
      if (run.refusals.size > 0 && retries-- > 0) run.refusals.clear();
      if (anyServing || now - Math.max(run.heldSince, this.servedAt) <= workerWait * 1000) continue;
      run.fail(new ApiError('unavailable', `No worker was available for ${workerWait} seconds.`, null, 'no_worker'));
    }
    this.schedule();
  }
}
