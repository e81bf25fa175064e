import { Worker } from 'node:worker_threads';
import { Refusal } from '../../refusal.js';
import type { Matchers } from './matchers.js';

export interface ThreadOptions {
  folder: string;
  vocabSize: number;
  /** How long a grammar may take to compile, or to give one mask. */
  grammarTimeoutMs?: number;
}

export interface Answer {
  result?: unknown;
  refusal?: string;
}

/** The thread ended over another call, so this one can be made again elsewhere. */
export class Interrupted extends Error {}

/** `Matchers` on a thread of their own. A call that takes too long or breaks XGrammar ends the thread. */
export class GrammarThread {
  /** The grammars that are compiled here. */
  readonly holds = new Set<number>();
  alive = true;
  private readonly worker: Worker;
  private readonly calls: { resolve(result: unknown): void; reject(error: Error): void }[] = [];
  private readonly watchdog: NodeJS.Timeout;

  constructor({ folder, vocabSize, grammarTimeoutMs = 30_000 }: ThreadOptions) {
    this.worker = new Worker(new URL('./thread-main.js', import.meta.url), { workerData: { folder, vocabSize } });
    this.worker.on('message', (answer: Answer) => this.settle(answer));
    this.worker.on('error', (error) => this.end(`XGrammar failed on it (${error})`));
    this.watchdog = setTimeout(() => {
      if (this.calls.length > 0) this.end(`it takes more than ${grammarTimeoutMs / 1000} s to process`);
    }, grammarTimeoutMs);
  }

  call<Method extends keyof Matchers>(
    method: Method,
    ...args: Parameters<Matchers[Method]>
  ): Promise<Awaited<ReturnType<Matchers[Method]>>> {
    if (!this.alive) return Promise.reject(new Interrupted());
    if (this.calls.length === 0) this.watchdog.refresh();
    this.worker.postMessage([method, args]);
    return new Promise((resolve, reject) => this.calls.push({ resolve, reject }));
  }

  release(id: number): void {
    this.holds.delete(id);
    this.call('release', id).catch(() => {});
  }

  /** Refuses the call in progress for the given reason, and interrupts those behind it. */
  async end(reason: string): Promise<void> {
    this.alive = false;
    this.holds.clear();
    clearTimeout(this.watchdog);
    this.settle({ refusal: reason });
    for (const call of this.calls.splice(0)) call.reject(new Interrupted());
    await this.worker.terminate();
  }

  private settle({ result, refusal }: Answer): void {
    const call = this.calls.shift();
    if (this.alive) this.watchdog.refresh();
    if (refusal === undefined) call?.resolve(result);
    else call?.reject(new Refusal(`The grammar cannot be used: ${refusal}.`, 'grammar'));
  }
}
