import type { Logger } from 'pino';
import type { Registry } from 'prom-client';
import { v1 } from '../../../proto/contract.js';
import { ApiError } from '../../ground/errors.js';
import type { Connection } from './connection.js';
import { BanList } from './crashes.js';
import { type Resolver, systemResolver } from './discovery.js';
import { canContinue, hasOutput, type Job, type JobRunner } from './job.js';
import { registerPoolMetrics } from './metrics.js';
import { type PoolOptions, type PoolSettings, poolDefaults } from './options.js';
import { type JobListener, PooledJob, type Setback } from './pooled-job.js';
import { AWAITS_BROADCAST, Roster, type Worker } from './roster.js';
import { Router, routingKeys } from './routing.js';

export type { PoolOptions } from './options.js';

const TICK_MS = 100;
/** Each retry sends a whole prompt to a worker that may still be full. */
const RETRIES_PER_TICK = 32;
/** How long a suspect waits for a second worker before it may have the last one. */
const LAST_WORKER_MS = 30_000;

/** How long an abort is kept for requests that had come before it, but were still being read or tokenized. */
const ABORT_MS = 120_000;
/** How many prompt tokens are handed to workers before others get a turn. Each sequence counts a hundred more. */
const DISPATCH_TOKENS = 1 << 18;

const isNamed = ({ submission: { requestId, abortId } }: PooledJob, matches: (id: string) => boolean) =>
  matches(requestId) || Boolean(abortId && matches(abortId));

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
  private readonly jobs = new Set<PooledJob>();
  /** The jobs that are on no worker, longest waiting first. */
  private readonly held = new Set<PooledJob>();
  /** The last suspect that each worker was given. */
  private readonly suspects = new WeakMap<Connection, PooledJob>();
  private readonly ticker: NodeJS.Timeout;
  private aborts: { at: number; matches(requestId: string): boolean }[] = [];
  private dispatching: NodeJS.Immediate | undefined;
  /** When a held job last had the prospect of a worker. */
  private servedAt = 0;
  /** A crashed worker may leave the roster altogether, so this tells whether others are likely to come back. */
  private mostServing = 0;
  private pausedMs = 0;
  private pausedAt: number | undefined;

  private readonly listener: JobListener = {
    displaced: (job, from, reason) => this.displaced(job, from, reason),
    broke: (job, err) => {
      this.logger.error({ requestId: job.submission.requestId, err }, 'a reply could not be built');
      job.fail(err instanceof ApiError ? err : new ApiError('internal', 'The reply could not be built.'));
    },
    ended: (job) => {
      this.jobs.delete(job);
      this.held.delete(job);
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

  get controlTimeoutMs(): number {
    return this.settings.controlTimeout * 1000;
  }

  /** The newest label known. */
  get weightVersion(): string {
    return this.roster.state.weightVersion;
  }

  /** How many sequences wait in this gateway. */
  get heldSequences(): number {
    return [...this.held].reduce((sum, job) => sum + job.sequences, 0);
  }

  setWorkers(addresses: string[]): void {
    this.roster.follow(addresses);
  }

  run(given: Job): () => void {
    const timeoutMs = Math.min(given.timeoutMs ?? Infinity, this.settings.requestTimeout * 1000 || Infinity);
    const job = new PooledJob(given, this.now() + timeoutMs, this.listener);
    this.jobs.add(job);
    const { arrivedAt = Infinity } = given;
    const overtook = this.aborts.slice(this.aborts.findLastIndex(({ at }) => at < arrivedAt) + 1);
    if (overtook.some(({ matches }) => isNamed(job, matches))) queueMicrotask(() => job.abort(this.weightVersion));
    else this.hold(job);
    return () => job.end();
  }

  /**
   * The gateway's part in an abort that the workers are also told of: it ends the matching jobs that are on no
   * worker, and keeps the others from failing over. Returns how many sequences it ended.
   */
  abortHeld(matches: (requestId: string) => boolean): number {
    let aborted = 0;
    const at = performance.now();
    this.aborts = [...this.aborts.filter((abort) => abort.at > at - ABORT_MS).slice(-1023), { at, matches }];
    for (const job of [...this.jobs]) {
      if (!isNamed(job, matches)) continue;
      job.aborting = true;
      if (job.connection) continue;
      aborted += job.sequences;
      job.abort(this.weightVersion);
    }
    return aborted;
  }

  close(): void {
    clearInterval(this.ticker);
    for (const job of this.jobs) job.fail(new ApiError('unavailable', 'The gateway is shutting down.'));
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
    for (const job of this.held) {
      if (hasOutput(job))
        job.fail(new ApiError('unavailable', 'The workers were replaced by ones with other weights.'));
    }
  }

  private hold(job: PooledJob): void {
    job.heldSince = this.now();
    this.held.add(job);
    this.schedule();
  }

  private displaced(job: PooledJob, from: Connection, reason: Setback): void {
    if (job.aborting) {
      job.abort(this.weightVersion);
      return;
    }
    if (job.queued) {
      this.metrics.failovers.inc({ reason }, job.sequences);
      const { requestId } = job.submission;
      this.logger.info({ requestId, reason, sequences: job.sequences }, 'request left its worker');
    }
    const wasSuspect = job.crashes.suspect;
    if (reason === 'crash' || reason === 'hang') job.crashes.charge(job.started);
    else {
      job.refusals.set(from, reason);
      // A worker that gives up a running sequence, and is neither busy nor draining, has lost its engine.
      const lostEngine = reason === 'unavailable' && job.started && !from.status?.draining;
      if (reason === 'gap' || lostEngine) job.crashes.charge(true);
    }
    if (job.crashes.strikes > this.settings.crashRetries) {
      this.logger.error({ requestId: job.submission.requestId }, 'request ran out of crash retries');
      if (wasSuspect) this.banned.add(job);
      job.fail(crashError());
    } else this.hold(job);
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
    let tokens = 0;
    for (const job of this.held) {
      if (tokens > DISPATCH_TOKENS) {
        this.schedule();
        break;
      }
      if (serving.length > 0) this.place(job, serving);
      if (job.connection) tokens += 100 * job.sequences + job.submission.promptIds.length;
      if (!this.held.has(job) || ++waiting <= this.settings.maxHeldRequests || job.accepted) continue;
      job.fail(new ApiError('overloaded', 'No worker is available, and too many requests are waiting for one.'));
    }
    for (const { connection } of workers) connection.flush();
  }

  /** A sequence stays on a worker that drains or lacks the weights if it has nowhere to go, or if a pause waits for it. */
  private evacuate(workers: Worker[], serving: Worker[]): void {
    const waited = this.roster.state.pause === v1.PauseMode.PAUSE_MODE_WAIT;
    for (const { status, connection } of workers) {
      if (!(status.lacksWeights || (status.draining && !waited)) || connection.idle) continue;
      for (const job of this.jobs) {
        if (job.connection !== connection) continue;
        if (serving.some((worker) => canContinue(worker, job))) job.displace('drain');
      }
    }
  }

  private place(job: PooledJob, serving: Worker[]): void {
    const { submission, affinity } = job;
    const able = serving.filter((worker) => canContinue(worker, job));
    // If none is able, any of them will tell the client why.
    const willing = (able.length > 0 ? able : serving).filter(({ connection }) => !job.refusals.has(connection));
    const candidates = job.crashes.suspect ? this.forSuspect(job, willing) : willing;
    if (candidates.length === 0) {
      if (job.accepted || ![...job.refusals.values()].includes('overloaded')) return;
      job.fail(this.fullError(job, serving));
    } else if (this.banned.has(job)) {
      job.fail(crashError());
    } else {
      job.keys ??= routingKeys(
        submission.promptIds,
        this.roster.described?.eosTokenIds ?? [],
        affinity,
        submission.images ?? [],
      );
      const atHand = candidates.filter(({ status }) => !status.loading);
      const { connection } = this.router.choose(atHand.length > 0 ? atHand : candidates, job.keys);
      if (job.crashes.suspect) this.suspects.set(connection, job);
      this.held.delete(job);
      job.place(connection, this.roster.state);
    }
  }

  /** A request that the whole pool could not hold when idle is not worth a retry. */
  private fullError({ demand }: PooledJob, serving: Worker[]): ApiError {
    const total = (limit: 'mostSequences' | 'mostQueuedTokens') =>
      serving.reduce((sum, { status }) => sum + status[limit], 0);
    const whole = demand && serving.length >= this.roster.members.size;
    const flag =
      whole &&
      (demand.sequences > total('mostSequences') ? 'requests' : demand.tokens > total('mostQueuedTokens') && 'tokens');
    if (!flag) return new ApiError('overloaded', "Every worker's queue is full. Try again later.");
    return new ApiError(
      'invalid',
      `This request alone is more than the workers' queues hold (--max-queued-${flag}). Split it.`,
    );
  }

  /** A suspect shares a worker with no other suspect, and leaves the last worker alone while others may come back. */
  private forSuspect(job: PooledJob, workers: Worker[]): Worker[] {
    const last = workers.length === 1 && this.mostServing > 1;
    if (last && this.now() - job.heldSince < LAST_WORKER_MS) return [];
    return workers.filter(({ connection }) => {
      const other = this.suspects.get(connection);
      return !(other?.connection === connection && other.crashes.suspect);
    });
  }

  private tick(): void {
    const now = this.now();
    for (const job of this.jobs) {
      if (now > job.deadline) job.fail(new ApiError('timeout', 'The request did not finish before its deadline.'));
    }
    if (this.held.size === 0) return;
    const { workerWait } = this.settings;
    const anyServing = this.roster.workers().some(({ condition, status }) => condition === 'serving' || status.loading);
    if (anyServing) this.servedAt = now;
    let retries = RETRIES_PER_TICK;
    for (const job of this.held) {
      if (job.refusals.size > 0 && retries-- > 0) job.refusals.clear();
      if (anyServing || now - Math.max(job.heldSince, this.servedAt) <= workerWait * 1000) continue;
      const reason = this.roster.awaitsBroadcast ? ` ${AWAITS_BROADCAST}` : '';
      const message = `No worker was available for ${workerWait} seconds.${reason}`;
      job.fail(new ApiError('unavailable', message, null, 'no_worker'));
    }
    this.schedule();
  }
}
