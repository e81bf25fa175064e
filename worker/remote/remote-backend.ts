import { createHash, randomUUID } from 'node:crypto';
import { v1 } from '../../proto/contract.js';
import type { AdapterShelf } from '../adapter-shelf.js';
import type { Backend, BackendCounters, BackendListener, Ending, Orders, StepReport } from '../backend.js';
import { adapterNamed, initialOrders } from '../backend.js';
import { AdmissionQueue } from '../engine/admission-queue.js';
import type { Refusal } from '../refusal.js';
import { asRefusal } from '../refusal.js';
import type { EngineAdapter } from './engine-adapters.js';
import type { EngineHealth } from './engine-health.js';
import { type RemoteEngine, RemoteSequence } from './remote-sequence.js';

const { ERROR_CODE_OVERLOADED, ERROR_CODE_UNAVAILABLE } = v1.ErrorCode;

/** How long an engine that has said it is busy gets no new request. */
const REST_MS = 250;

type News = Pick<StepReport, 'accepted' | 'started' | 'updates'>;

const noNews = (): News => ({ accepted: [], started: [], updates: [] });

/** A backend whose slots are HTTP requests to another engine. The queue stays here, where pause and abort see it. */
export class RemoteBackend implements Backend {
  readonly device: string;
  readonly outputAsPrompt = true;
  private readonly sequences = new Map<number, RemoteSequence>();
  private readonly running = new Map<RemoteSequence, AbortController>();
  private readonly queue = new AdmissionQueue<RemoteSequence>();
  private readonly totals: BackendCounters = { steps: 0, promptTokens: 0, cachedTokens: 0, outputTokens: 0 };
  /** The queued sequences that the engine has turned away since the rest began. */
  private readonly turnedAway = new Set<RemoteSequence>();
  private resting?: NodeJS.Timeout;
  private listener?: BackendListener;
  private orders = initialOrders;
  private news = noNews();
  private turn?: NodeJS.Immediate;
  private arrivals = 0;
  /** Mixed into every cache salt, so that a new one hides all that the engine has cached. */
  private cacheEra = '';

  constructor(
    private readonly engine: RemoteEngine,
    private readonly health: EngineHealth,
    readonly slots: number,
    readonly maxModelLen: number,
    private readonly adapters: AdapterShelf<EngineAdapter>,
    readonly adapterLimits: Backend['adapterLimits'],
  ) {
    this.device = engine.name;
  }

  listen(listener: BackendListener): void {
    this.listener = listener;
    this.health.watch(this.engine.dialect.aliveRoute, (error) => listener.fail(error));
  }

  submit(submission: v1.Submission): void {
    const sequences = submission.sequences.map(
      (each) => new RemoteSequence(this.engine, submission, each, this.arrivals++),
    );
    try {
      for (const sequence of sequences) sequence.check();
    } catch (refusal) {
      for (const sequence of sequences) this.fail(sequence, refusal);
      return;
    }
    for (const sequence of sequences) {
      this.sequences.set(sequence.attempt, sequence);
      this.queue.add(sequence);
      this.news.accepted.push(sequence.attempt);
    }
    this.wake();
  }

  cancel(attempts: number[]): void {
    for (const sequence of this.find(attempts)) this.drop(sequence);
  }

  async end(attempts: number[], ending: Ending, queuedOnly = false): Promise<void> {
    const sequences = this.find(attempts).filter((sequence) => !(queuedOnly && this.running.has(sequence)));
    for (const sequence of sequences) this.finish(sequence, ending);
    if (sequences.length > 0) this.report();
  }

  async flushCache(): Promise<void> {
    this.cacheEra = randomUUID();
  }

  stageAdapter(digest: string, folder: string): Promise<void> {
    return this.adapters.stage(digest, folder);
  }

  async apply(orders: Orders): Promise<void> {
    for (const sequence of this.running.keys()) {
      const [old, next] = [this.orders, orders].map(({ adapters }) =>
        adapterNamed(adapters, sequence.submission.adapter),
      );
      if (orders.running === 'requeue' || old?.digest !== next?.digest) this.requeue(sequence);
    }
    this.report();
    this.adapters.use(orders.adapters);
    // A new label means that the operator has changed the engine's weights.
    if (orders.weightVersion !== this.orders.weightVersion) this.flushCache();
    this.orders = orders;
    this.wake();
  }

  /** The engine's steps cannot be seen from here. Its health check tells a hang. */
  stepAge(): number {
    return 0;
  }

  counters(): BackendCounters {
    return this.totals;
  }

  close(): Promise<void> {
    clearTimeout(this.resting);
    this.cancel([...this.sequences.keys()]);
    return this.health.close();
  }

  private find(attempts: number[]): RemoteSequence[] {
    return attempts.flatMap((attempt) => this.sequences.get(attempt) ?? []);
  }

  /** Everything that happens in one turn of the event loop goes into one report. */
  private wake(): void {
    this.turn ??= setImmediate(() => {
      while (!this.resting && this.running.size < this.slots) {
        const next = this.queue.next(this.orders);
        if (!next) break;
        this.start(next);
      }
      this.turn = undefined;
      this.report();
    });
  }

  private report(): void {
    const load = { running: this.running.size, queued: this.queue.size };
    const report = { ...this.news, ...load, weightVersion: this.orders.weightVersion, adapters: this.orders.adapters };
    this.news = noNews();
    this.listener?.report(report);
  }

  private start(sequence: RemoteSequence): void {
    const request = new AbortController();
    this.queue.delete(sequence);
    this.running.set(sequence, request);
    this.news.started.push(sequence.attempt);
    const salt = this.cacheEra + sequence.submission.cacheSalt;
    const emit = (update: v1.SequenceUpdate.$Properties) => {
      if (typeof update.cachedTokens === 'number') this.totals.promptTokens += sequence.submission.promptIds.length;
      this.totals.cachedTokens += update.cachedTokens ?? 0;
      this.totals.outputTokens += update.tokenIds?.length ?? 0;
      this.news.updates.push(update);
      if (update.finishReason) this.forget(sequence);
      this.wake();
    };
    const adapter = adapterNamed(this.orders.adapters, sequence.submission.adapter);
    const cacheSalt = salt ? createHash('sha256').update(salt).digest('hex') : undefined;
    const run = (name?: string) => sequence.run({ cacheSalt, adapter: name }, request.signal, emit);
    (adapter ? this.adapters.get(adapter).use(run) : run()).catch((error) => {
      if (this.running.get(sequence) !== request) return;
      if (error.code === ERROR_CODE_OVERLOADED) return this.rest(sequence, error);
      if (error.code === ERROR_CODE_UNAVAILABLE) this.health.checkNow();
      this.fail(sequence, error);
    });
  }

  /** A busy engine will have room when one of our requests ends. If it runs none, another worker may do better. */
  private rest(sequence: RemoteSequence, refusal: Refusal): void {
    this.requeue(sequence);
    this.turnedAway.add(sequence);
    this.resting ??= setTimeout(() => {
      if (this.running.size === 0) for (const each of this.turnedAway) this.fail(each, refusal);
      this.turnedAway.clear();
      this.resting = undefined;
      this.wake();
    }, REST_MS);
    this.wake();
  }

  private requeue(sequence: RemoteSequence): void {
    this.running.get(sequence)?.abort();
    this.running.delete(sequence);
    this.queue.add(sequence);
  }

  private fail(sequence: RemoteSequence, error: unknown): void {
    this.finish(sequence, asRefusal(error).ending);
  }

  private finish(sequence: RemoteSequence, ending: Ending): void {
    this.news.updates.push({ attempt: sequence.attempt, start: sequence.outputIds.length, ...ending });
    this.drop(sequence);
  }

  private drop(sequence: RemoteSequence): void {
    this.running.get(sequence)?.abort();
    this.forget(sequence);
    this.wake();
  }

  private forget(sequence: RemoteSequence): void {
    this.sequences.delete(sequence.attempt);
    this.running.delete(sequence);
    this.queue.delete(sequence);
    this.turnedAway.delete(sequence);
  }
}
