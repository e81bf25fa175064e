import { Worker } from 'node:worker_threads';
import { Refusal } from '../../../ground/refusal.js';
import type { Matchers } from './matchers.js';
import type { PackedVocabulary } from './packed-vocabulary.js';

type Method = 'compile' | 'feed' | 'advance' | 'release';

export interface ThreadData {
  vocabulary: PackedVocabulary;
  /** The number of the call in progress, or 0. It is shared, since a busy thread can send no message. */
  current: Int32Array;
  servesSlow: boolean;
}

export interface Call {
  id: number;
  grammar: number;
  method: Method;
  args: unknown[];
}

export interface Answer {
  id: number;
  heapBytes: number;
  result?: unknown;
  refusal?: string;
  misfit?: Misfit['why'];
}

export interface ThreadLimits {
  /** A call that takes longer is refused. */
  timeoutMs: number;
  /** A compile or a mask that takes longer is a `Misfit`. Slow masks are welcome where `maskMs` is infinite. */
  compileMs: number;
  maskMs: number;
}

/** The thread ended over another call, so this one can be made again elsewhere. */
export class Interrupted extends Error {}

/** The grammar would hold up the others on this thread. With no reason given, its compile ran too long. */
export class Misfit extends Error {
  constructor(readonly why: { cost?: number; slowMasks?: boolean } = {}) {
    super();
  }
}

const WATCH_MS = 100;

const refusal = (reason: string) => new Refusal(`The grammar cannot be used: ${reason}.`, 'grammar');

/** `Matchers` on a thread of their own. A call that takes too long or breaks XGrammar ends the thread. */
export class GrammarThread {
  alive = true;
  /** XGrammar's memory, which never shrinks. */
  heapBytes = 0;
  private readonly worker: Worker;
  private readonly calls = new Map<
    number,
    { method: Method; resolve(result: unknown): void; reject(error: Error): void }
  >();
  private readonly current = new Int32Array(new SharedArrayBuffer(4));
  private readonly watchdog = setTimeout(() => this.watch(), WATCH_MS);
  private watched = { id: 0, since: 0 };
  private lastId = 0;

  constructor(
    vocabulary: PackedVocabulary,
    private readonly limits: ThreadLimits,
  ) {
    this.worker = new Worker(new URL('./thread-main.js', import.meta.url), {
      workerData: { vocabulary, current: this.current, servesSlow: limits.maskMs === Infinity } satisfies ThreadData,
      resourceLimits: { maxYoungGenerationSizeMb: 8 },
    });
    this.worker.on('message', (answer: Answer) => this.settle(answer));
    this.worker.on('error', (error) => {
      // A thread that cannot start must fail a call too, or it would be started again without end.
      const id = Atomics.load(this.current, 0) || this.calls.keys().next().value;
      this.fail(id, refusal(`XGrammar failed on it (${error})`));
    });
  }

  /** Calls for one grammar are answered in order. */
  call<Name extends Method>(
    grammar: number,
    method: Name,
    ...args: Parameters<Matchers[Name]>
  ): Promise<Awaited<ReturnType<Matchers[Name]>>> {
    if (!this.alive) return Promise.reject(new Interrupted());
    if (this.calls.size === 0) this.watchdog.refresh();
    this.lastId = (this.lastId % 2 ** 30) + 1;
    const id = this.lastId;
    this.worker.postMessage({ id, grammar, method, args } satisfies Call);
    return new Promise((resolve, reject) => this.calls.set(id, { method, resolve, reject }));
  }

  /** Frees a grammar, or one of its matchers. */
  release(grammar: number, id = grammar): void {
    this.call(grammar, 'release', id).catch(() => {});
  }

  /** Interrupts all calls. */
  async end(): Promise<void> {
    this.alive = false;
    clearTimeout(this.watchdog);
    for (const call of this.calls.values()) call.reject(new Interrupted());
    this.calls.clear();
    await this.worker.terminate();
  }

  /** Only a call that the thread is seen working on ages: not one that waits, or whose answer waits to be read. */
  private watch(): void {
    const id = Atomics.load(this.current, 0);
    if (id !== this.watched.id) this.watched = { id, since: performance.now() };
    const method = this.calls.get(id)?.method;
    const ms = method ? performance.now() - this.watched.since : 0;
    const { timeoutMs, compileMs, maskMs } = this.limits;
    const laneMs = method === 'compile' ? compileMs : maskMs;
    if (laneMs < timeoutMs && ms > laneMs) this.fail(id, new Misfit({ slowMasks: method !== 'compile' }));
    else if (ms > timeoutMs) this.fail(id, refusal(`it takes more than ${timeoutMs / 1000} s to process`));
    else if (this.calls.size > 0) this.watchdog.refresh();
  }

  private fail(id: number | undefined, error: Error): void {
    if (id) this.calls.get(id)?.reject(error);
    this.end();
  }

  private settle(answer: Answer): void {
    const call = this.calls.get(answer.id);
    this.calls.delete(answer.id);
    this.heapBytes = answer.heapBytes;
    if (answer.misfit) call?.reject(new Misfit(answer.misfit));
    else if (answer.refusal !== undefined) call?.reject(refusal(answer.refusal));
    else call?.resolve(answer.result);
  }
}
