import { EventEmitter } from 'node:events';
import type { v1 } from '../../proto/contract.js';
import type { Model } from '../model/model.js';
import type { Choice, Job, JobRunner } from '../pool/job.js';
import { type Prompt, PromptRecord } from './prompt-record.js';
import { toSubmission } from './submission.js';
import { TokenRecord } from './token-record.js';

/** What the pool needs to know of the HTTP request. */
export interface Routing {
  affinity: string | undefined;
  timeoutMs: number | undefined;
  traceparent: string | undefined;
  tracestate: string | undefined;
}

/**
 * A request's choices, from submission to their end. It always drains the pool into the records, however slowly they
 * are read. It emits `change` after a worker's message has been applied, and `end` once, after the last `change`.
 */
export class Generation extends EventEmitter<{ change: []; end: [] }> {
  readonly inputs: PromptRecord[];
  readonly records: TokenRecord[] = [];
  state: 'submitted' | 'accepted' | 'finished' | 'failed' | 'cancelled' = 'submitted';
  error: unknown;
  private readonly jobs: Job[];
  private cancels: (() => void)[] = [];
  private unaccepted: number;
  private finishedChoices = 0;
  private changed = false;

  constructor(
    readonly model: Model,
    prompts: Prompt[],
    private readonly routing: Routing,
  ) {
    super();
    this.inputs = prompts.map((prompt) => new PromptRecord(prompt));
    this.jobs = this.inputs.map((input) => this.createJob(input));
    this.unaccepted = prompts.length;
  }

  get ended(): boolean {
    return this.state !== 'submitted' && this.state !== 'accepted';
  }

  start(runner: JobRunner): void {
    if (!this.ended) this.cancels = this.jobs.map((job) => runner.run(job));
  }

  /** Ends it because nobody is listening. */
  cancel(): void {
    this.end('cancelled');
  }

  fail(error: unknown): void {
    if (!this.ended) this.error = error;
    this.end('failed');
  }

  private end(state: Generation['state']): void {
    if (this.ended) return;
    this.state = state;
    this.notify();
  }

  private notify(): void {
    if (this.changed) return;
    this.changed = true;
    queueMicrotask(() => {
      const { ended } = this;
      // Once it has ended, `changed` stays set, so that `end` is emitted once.
      this.changed = ended;
      if (ended) for (const cancel of this.cancels) cancel();
      this.emit('change');
      if (ended) this.emit('end');
    });
  }

  private createJob(input: PromptRecord): Job {
    const { prompt } = input;
    const { affinity, timeoutMs, traceparent, tracestate } = this.routing;
    const eos = prompt.settings.ignore_eos ? [] : this.model.description.eosTokenIds;
    const stopTokens = new Set([...eos, ...prompt.settings.stop_token_ids]);
    return {
      submission: { ...toSubmission(prompt, [...stopTokens]), traceparent, tracestate },
      choices: Array.from({ length: prompt.n }, (_, offset) => this.createChoice(input, offset, stopTokens)),
      affinity,
      timeoutMs,
      accepted: () => {
        if (--this.unaccepted > 0 || this.ended) return;
        this.state = 'accepted';
        this.notify();
      },
      fail: (error) => this.fail(error),
    };
  }

  private createChoice(input: PromptRecord, offset: number, stopTokens: Set<number>): Choice {
    const record = new TokenRecord(this.records.length, input, stopTokens, this.model.tokenizer.vocabulary);
    this.records.push(record);
    return {
      choiceIndex: input.prompt.firstChoice + offset,
      outputIds: record.ids,
      get scoreFrom() {
        return offset === 0 ? input.scoreFrom : undefined;
      },
      update: (update: v1.SequenceUpdate, weightVersion: string) => {
        if (this.ended || record.finish) return true;
        try {
          if (offset === 0) input.update(update);
          record.append(update, weightVersion);
        } catch (error) {
          this.fail(error);
          return true;
        }
        if (record.finish && ++this.finishedChoices === this.records.length) this.end('finished');
        this.notify();
        return record.finish !== undefined;
      },
    };
  }
}
