import { createHash, randomUUID } from 'node:crypto';
import { v1 } from '../../../proto/contract.js';
import { asRefusal, type Refusal } from '../../ground/refusal.js';
import type { AdapterShelf } from '../adapter-shelf.js';
import { AdmissionQueue } from '../admission-queue.js';
import type { Adapter, BackendCounters, Ending, Orders, StepReport } from '../backend.js';
import { adapterNamed, initialOrders } from '../backend.js';
import type { EngineAdapter } from './engine-adapters.js';
import type { Traffic } from './engine-driver.js';
import { type Labels, OtherWeights } from './label-check.js';
import { type RemoteEngine, RemoteSequence, type Update } from './remote-sequence.js';

const { ERROR_CODE_OVERLOADED, ERROR_CODE_UNAVAILABLE } = v1.ErrorCode;

/** How long an engine that has said it is busy gets no new request. */
const REST_MS = 250;

type News = Pick<StepReport, 'accepted' | 'started' | 'updates'>;

const noNews = (): News => ({ accepted: [], started: [], updates: [] });

/** What the scheduler needs to know of the engine's weights. */
export interface WeightsView {
  /** Whether the engine may get another request. */
  open(): boolean;
  /** Whether the tokens that arrive now are those of the serving weights, and the engine's names for their weights. */
  trusted(): boolean;
  labels(): Labels;
  label(): Promise<string>;
  /** Says that the engine may have restarted, or been changed. */
  doubt(): void;
}

/** A sequence's request to the engine. */
interface Run {
  request: AbortController;
  adapter?: Adapter;
  /** Lets the adapter leave the engine. */
  unpin?: () => void;
  /** The updates that may not be reported yet. */
  held: Update[];
  /** When its last update came, if one has. */
  heardAt?: number;
}

/** Slots that are HTTP requests to another engine. The queue stays here, where pause and abort see it. */
export class RemoteScheduler implements Traffic {
  readonly totals: BackendCounters = { steps: 0, promptTokens: 0, cachedTokens: 0, outputTokens: 0 };
  private readonly sequences = new Map<number, RemoteSequence>();
  private readonly running = new Map<RemoteSequence, Run>();
  private readonly queue = new AdmissionQueue<RemoteSequence>();
  /** The queued sequences that the engine has turned away since the rest began. */
  private readonly turnedAway = new Set<RemoteSequence>();
  private resting?: NodeJS.Timeout;
  private orders = initialOrders;
  private news = noNews();
  private turn?: NodeJS.Immediate;
  private arrivals = 0;
  /** Mixed into every cache salt, so that a new one hides all that the engine has cached. */
  private cacheEra = '';
  /** Whether the engine has been seen with its label since it was last idle, when a restart would break no request. */
  private recognized = Promise.resolve();

  constructor(
    private readonly engine: RemoteEngine,
    private readonly slots: number,
    private readonly adapters: AdapterShelf<EngineAdapter>,
    private readonly weights: WeightsView,
    private readonly onReport: (report: StepReport) => void,
  ) {}

  get inEngine(): number {
    return this.running.size;
  }

  submit(submission: v1.Submission): void {
    const sequences = submission.sequences.map(
      (each) => new RemoteSequence(this.engine, submission, each, this.arrivals++),
    );
    try {
      for (const sequence of sequences) sequence.check();
    } catch (refusal) {
      for (const sequence of sequences) this.finish(sequence, asRefusal(refusal).ending);
      return;
    }
    for (const sequence of sequences) {
      this.sequences.set(sequence.attempt, sequence);
      this.queue.add(sequence);
      this.news.accepted.push(sequence.attempt);
    }
    this.wake();
  }

  cancel(attempts = [...this.sequences.keys()]): void {
    for (const sequence of this.find(attempts)) this.drop(sequence);
  }

  end(attempts: number[], ending: Ending, queuedOnly: boolean): void {
    const sequences = this.find(attempts).filter((sequence) => !(queuedOnly && this.running.has(sequence)));
    for (const sequence of sequences) this.finish(sequence, ending);
    if (sequences.length > 0) this.report();
  }

  /** A sequence that cannot go on from its output finishes under the adapter that it began with. */
  adopt(orders: Orders): void {
    for (const [sequence, { adapter }] of this.running) {
      const replaced = adapter?.digest !== adapterNamed(orders.adapters, sequence.submission.adapter)?.digest;
      if (replaced && this.canLeave(sequence)) this.requeue(sequence);
    }
    this.report();
    this.orders = orders;
    this.adapters.use(orders.adapters);
  }

  withdraw(): void {
    for (const sequence of this.running.keys()) if (this.canLeave(sequence)) this.requeue(sequence);
  }

  makeRoom(silentSince: number): void {
    const movable = [...this.running].filter(([sequence]) => this.canLeave(sequence));
    const waits = ({ heardAt = -Infinity }: Run) => heardAt < silentSince;
    const newest = movable.findLast(([, run]) => !waits(run))?.[0];
    for (const [sequence, run] of movable) if (waits(run) || sequence === newest) this.requeue(sequence);
  }

  release(): void {
    for (const [sequence, run] of this.running) {
      for (const update of run.held.splice(0)) this.deliver(sequence, run, update);
    }
  }

  discard(): void {
    for (const [sequence, { held }] of this.running) if (held.length > 0) this.requeue(sequence);
  }

  hideCache(): void {
    this.cacheEra = randomUUID();
  }

  /** Does at once whatever has become possible, and reports it. */
  proceed(): void {
    if (this.delivering) this.release();
    while (!this.resting && this.running.size < this.slots && this.weights.open()) {
      const next = this.queue.next(this.orders);
      if (!next) break;
      this.start(next);
    }
    this.report();
  }

  close(): void {
    clearTimeout(this.resting);
    this.cancel();
  }

  /** A token that is on its way as a pause begins waits for its end. */
  private get delivering(): boolean {
    return this.weights.trusted() && this.orders.running === 'go on';
  }

  private find(attempts: number[]): RemoteSequence[] {
    return attempts.flatMap((attempt) => this.sequences.get(attempt) ?? []);
  }

  private canLeave(sequence: RemoteSequence): boolean {
    return !sequence.boundToOutput || this.reported(sequence) === 0;
  }

  /** How much of its output the gateway has. */
  private reported(sequence: RemoteSequence): number {
    return this.running.get(sequence)?.held[0]?.start ?? sequence.outputIds.length;
  }

  /** Everything that happens in one turn of the event loop goes into one report. */
  private wake(): void {
    this.turn ??= setImmediate(() => {
      this.proceed();
      this.turn = undefined;
    });
  }

  private report(): void {
    const load = { running: this.running.size, queued: this.queue.size };
    const report = { ...this.news, ...load, weightVersion: this.orders.weightVersion, adapters: this.orders.adapters };
    this.news = noNews();
    this.onReport(report);
  }

  private start(sequence: RemoteSequence): void {
    const adapter = adapterNamed(this.orders.adapters, sequence.submission.adapter);
    const run: Run = {
      request: new AbortController(),
      adapter,
      unpin: adapter && this.adapters.pin(adapter.digest),
      held: [],
    };
    if (this.running.size === 0) this.recognized = this.recognize();
    this.queue.delete(sequence);
    this.running.set(sequence, run);
    this.news.started.push(sequence.attempt);
    const salt = this.cacheEra + sequence.submission.cacheSalt;
    const cacheSalt = salt ? createHash('sha256').update(salt).digest('hex') : undefined;
    const emit = (update: Update) => {
      run.heardAt = performance.now();
      if (this.delivering && run.held.length === 0) this.deliver(sequence, run, update);
      else run.held.push(update);
    };
    const send = (name?: string) =>
      sequence.run({ cacheSalt, adapter: name }, run.request.signal, this.weights.labels, emit);
    this.recognized
      .then(() => run.request.signal.throwIfAborted())
      .then(() => (adapter ? this.adapters.fetch(adapter.digest).then((loaded) => loaded.use(send)) : send()))
      .catch((error) => this.running.get(sequence) === run && this.failed(sequence, error, emit));
  }

  private async recognize(): Promise<void> {
    const label = await this.weights.label();
    if (!this.weights.labels().has(label)) throw new OtherWeights(label, Infinity);
  }

  private failed(sequence: RemoteSequence, error: Refusal | OtherWeights, emit: (update: Update) => void): void {
    if (error instanceof OtherWeights) {
      if (error.from >= this.reported(sequence)) this.requeue(sequence);
      else this.finish(sequence, asRefusal(error).ending);
      this.weights.doubt();
    } else if (error.code === ERROR_CODE_OVERLOADED) this.rest(sequence, error);
    else if (error.code === ERROR_CODE_UNAVAILABLE) {
      this.finish(sequence, error.ending);
      this.weights.doubt();
    } else {
      // It may be the fault of weights that are about to be refused.
      emit({ attempt: sequence.attempt, start: sequence.outputIds.length, ...asRefusal(error).ending });
    }
  }

  private deliver(sequence: RemoteSequence, { adapter }: Run, update: Update): void {
    if (typeof update.cachedTokens === 'number') this.totals.promptTokens += sequence.submission.promptIds.length;
    this.totals.cachedTokens += update.cachedTokens ?? 0;
    this.totals.outputTokens += update.tokenIds?.length ?? 0;
    const current = adapter && adapterNamed(this.orders.adapters, adapter.name);
    if (adapter && adapter.digest !== current?.digest) update.adapterVersion = adapter.version;
    this.news.updates.push(update);
    if (update.finishReason) this.forget(sequence);
    this.wake();
  }

  /** A busy engine will have room when one of our requests ends. If it runs none, another worker may do better. */
  private rest(sequence: RemoteSequence, refusal: Refusal): void {
    this.requeue(sequence);
    this.turnedAway.add(sequence);
    this.resting ??= setTimeout(() => {
      if (this.running.size === 0) for (const each of this.turnedAway) this.finish(each, refusal.ending);
      this.turnedAway.clear();
      this.resting = undefined;
      this.wake();
    }, REST_MS);
  }

  /** Takes a sequence out of the engine, with only the output that has been reported. */
  private hangUp(sequence: RemoteSequence): void {
    const run = this.running.get(sequence);
    run?.request.abort();
    if (run) sequence.takeBack(run.held);
    this.leave(sequence);
  }

  private leave(sequence: RemoteSequence): void {
    this.running.get(sequence)?.unpin?.();
    this.running.delete(sequence);
    this.wake();
  }

  private requeue(sequence: RemoteSequence): void {
    this.hangUp(sequence);
    this.queue.add(sequence);
  }

  private finish(sequence: RemoteSequence, ending: Ending): void {
    this.drop(sequence);
    this.news.updates.push({ attempt: sequence.attempt, start: sequence.outputIds.length, ...ending });
  }

  private drop(sequence: RemoteSequence): void {
    this.hangUp(sequence);
    this.forget(sequence);
  }

  private forget(sequence: RemoteSequence): void {
    this.leave(sequence);
    this.sequences.delete(sequence.attempt);
    this.queue.delete(sequence);
    this.turnedAway.delete(sequence);
  }
}
