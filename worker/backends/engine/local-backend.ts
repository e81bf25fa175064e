// The main thread's side of the engine thread.

import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import type { Logger } from 'pino';
import { v1 } from '../../../proto/contract.js';
import { setLibraryEnvironment } from '../../ground/onnx/c-api.js';
import { Refusal } from '../../ground/refusal.js';
import { usableCores } from '../../ground/usable-cores.js';
import type { Backend, BackendCounters, BackendListener, Ending, Orders, Staged } from '../backend.js';
import {
  type Call,
  type Commands,
  type EngineFacts,
  type EngineOptions,
  type Notice,
  pulseMs,
  type ThreadData,
} from './messages.js';
import { unpackReport } from './packed-report.js';

type Answer<Name extends keyof Commands> = Awaited<ReturnType<Commands[Name]>>;

export interface LocalBackendOptions extends EngineOptions {
  logger: Logger;
}

/** Resolves once the model is loaded. Rejects with what is wrong with the checkpoint, the device or the sizes. */
export async function startLocalBackend({ logger, ...given }: LocalBackendOptions): Promise<Backend> {
  // More threads than this only contend for memory, with models that are small enough for a CPU.
  const share = Math.min(Math.floor(usableCores() / (given.workersOnHost ?? 1)), 16);
  const options = { ...given, threads: given.threads ?? Math.max(share, 1) };
  const workerData: ThreadData = { options, pulse: new BigInt64Array(new SharedArrayBuffer(8)) };
  setLibraryEnvironment();
  const thread = new Worker(new URL('./engine-thread.js', import.meta.url), { workerData, execArgv: [] });
  const [{ facts, warning }] = (await once(thread, 'message')) as [Extract<Notice, { kind: 'ready' }>];
  logger.info({ ...facts, threads: options.threads }, 'engine ready');
  if (warning) logger.warn(warning);
  const { slots, maxModelLen, modelPositions } = facts;
  if (!given.maxModelLen && maxModelLen < modelPositions) {
    logger.warn(
      `The context is ${maxModelLen} tokens, as the KV cache fits no more. For the model's ${modelPositions}, raise --kv-memory.`,
    );
  }
  if (slots < (given.maxNumSeqs ?? 0)) logger.warn(`The KV cache fits only ${slots} sequences. Raise --kv-memory.`);
  return new LocalBackend(thread, workerData.pulse, facts, given.adapterLimits, logger);
}

class LocalBackend implements Backend {
  readonly device: string;
  readonly precision: string;
  readonly slots: number;
  readonly maxModelLen: number;
  readonly canFreeze = true;
  private readonly thread: Worker;
  private readonly pulse: BigInt64Array;
  private readonly exited: Promise<void>;
  private readonly waiting = new Map<number, (error?: Error, result?: unknown) => void>();
  private listener?: BackendListener;
  private latestCounters: BackendCounters;
  private calls = 0;
  /** Why the engine takes no more calls. */
  private ended?: Error;

  constructor(
    thread: Worker,
    pulse: BigInt64Array,
    facts: EngineFacts,
    readonly adapterLimits: Backend['adapterLimits'],
    private readonly logger: Logger,
  ) {
    const cache = { capacityTokens: facts.kvTokens, usedTokens: 0, preemptions: 0 };
    this.latestCounters = { steps: 0, promptTokens: 0, cachedTokens: 0, outputTokens: 0, cache };
    this.device = facts.device;
    this.precision = facts.precision;
    this.slots = facts.slots;
    this.maxModelLen = facts.maxModelLen;
    this.thread = thread;
    this.pulse = pulse;
    thread.on('message', (notice: Notice) => this.receive(notice));
    thread.on('error', (error) => this.fail(error));
    this.exited = new Promise((resolve) => {
      thread.on('exit', () => {
        this.fail(new Error('The engine thread has ended.'));
        for (const settle of this.waiting.values()) settle(this.ended);
        resolve();
      });
    });
  }

  listen(listener: BackendListener): void {
    this.listener = listener;
  }

  submit(submission: v1.Submission): void {
    // The copy leaves the encoder's shared pool behind.
    this.tell('submit', new Uint8Array(v1.Submission.encode(submission).finish()));
  }

  cancel(attempts: number[]): void {
    this.tell('cancel', attempts);
  }

  end(attempts: number[], ending: Ending, queuedOnly?: boolean): Promise<void> {
    return this.ask('end', attempts, ending, queuedOnly);
  }

  flushCache(recompute?: boolean): Promise<void> {
    return this.ask('flushCache', recompute);
  }

  stage(digest: string, folder: string): Promise<void> {
    return this.ask('stage', digest, folder);
  }

  stageAdapter(digest: string, folder: string, idle?: boolean): Promise<void> {
    return this.ask('stageAdapter', digest, folder, idle);
  }

  holdSnapshot(digest: string, folder: string | undefined): Promise<void> {
    return this.ask('holdSnapshot', digest, folder);
  }

  score(staged: Staged, tokenIds: number[]): Promise<number[] | undefined> {
    return this.ask('score', staged, tokenIds);
  }

  prepareWake(): Promise<void> {
    return this.ask('prepareWake');
  }

  apply(orders: Orders): Promise<void> {
    return this.ask('apply', orders);
  }

  /** Counts anything that blocks the thread, such as a plug-in. A step shorter than two pulses reads as 0. */
  stepAge(): number {
    const silence = Number(process.hrtime.bigint() - Atomics.load(this.pulse, 0)) / 1e6;
    return this.ended ? 0 : Math.max(silence - 2 * pulseMs, 0);
  }

  counters(): BackendCounters {
    return this.latestCounters;
  }

  close(): Promise<void> {
    this.ended ??= new Error('The engine is closed.');
    this.tell('close');
    return this.exited;
  }

  private tell<Name extends keyof Commands>(name: Name, ...parameters: Parameters<Commands[Name]>): void {
    this.thread.postMessage({ name, parameters } satisfies Call);
  }

  private ask<Name extends keyof Commands>(
    name: Name,
    ...parameters: Parameters<Commands[Name]>
  ): Promise<Answer<Name>> {
    if (this.ended) return Promise.reject(this.ended);
    const id = this.calls++;
    this.thread.postMessage({ id, name, parameters } satisfies Call);
    return new Promise((resolve, reject) => {
      this.waiting.set(id, (error, result) => (error ? reject(error) : resolve(result as Answer<Name>)));
    });
  }

  private receive(notice: Notice): void {
    if (notice.kind === 'report') {
      this.latestCounters = notice.counters;
      this.listener?.report(unpackReport(notice.report));
    } else if (notice.kind === 'warning') this.logger.warn(notice.message);
    else if (notice.kind === 'reply') {
      const { id, error, result } = notice;
      this.waiting.get(id)?.(error && (error.refusal ? new Refusal(error.message) : new Error(error.message)), result);
      this.waiting.delete(id);
    }
  }

  private fail(error: Error): void {
    if (this.ended) return;
    this.ended = error;
    this.listener?.fail(error);
  }
}
