import type { v1 } from '../../proto/contract.js';
import { ApiError } from '../ground/errors.js';
import { limits } from '../ground/limits.js';
import type { Choice, Job, JobRunner } from '../resources/pool/job.js';
import type { Caller } from './caller.js';
import type { Model } from './model.js';
import { type Prompt, PromptRecord } from './prompt-record.js';
import { checkGuard } from './settings/guard.js';
import { toSubmission } from './submission.js';
import { TokenRecord } from './token-record.js';

/** Where neither a stream nor a stop string looks at each token. A worker that dies costs as many to sample again. */
const unwatchedTokensPerUpdate = 32;

/**
 * A request's choices, from submission to their end. It always drains the pool into the records, however slowly they
 * are read. Watchers hear of a worker's message once it has been applied.
 */
export class Generation {
  /** Resolves when every choice is queued on a worker and any guard has held, or it has ended. */
  readonly accepted: Promise<void>;
  /** Resolves when it has ended in any way, and its watchers know. */
  readonly over: Promise<void>;
  readonly inputs: PromptRecord[];
  readonly records: TokenRecord[] = [];
  state: 'submitted' | 'accepted' | 'finished' | 'failed' | 'cancelled' = 'submitted';
  error: unknown;
  private readonly jobs: Job[];
  private cancels: (() => void)[] = [];
  private unaccepted: number;
  /** The prompts whose guard has yet to see a token. */
  private readonly unproven: Set<Prompt>;
  private proven = false;
  private finishedChoices = 0;
  private replayBytes = 0;
  private changed = false;
  private watchers: (() => unknown)[] = [];
  private watched = false;
  private announceAccepted = () => {};
  private announceEnd = () => {};

  constructor(
    readonly model: Model,
    prompts: Prompt[],
    readonly caller: Caller,
  ) {
    this.accepted = new Promise((resolve) => {
      this.announceAccepted = resolve;
    });
    this.over = new Promise((resolve) => {
      this.announceEnd = resolve;
    });
    this.inputs = prompts.map((prompt) => new PromptRecord(prompt, model.sampler));
    const demand = {
      sequences: prompts.reduce((sum, { n }) => sum + n, 0),
      tokens: prompts.reduce((sum, { ids }) => sum + ids.length, 0),
    };
    this.jobs = this.inputs.map((input) => this.createJob(input, demand));
    this.unproven = new Set(prompts.filter(({ guard }) => guard));
    this.unaccepted = prompts.length + Number(this.unproven.size > 0);
  }

  get ended(): boolean {
    return this.state !== 'submitted' && this.state !== 'accepted';
  }

  /** Calls `listener` after each change, until it returns true. */
  watch(listener: () => unknown): void {
    this.watchers.push(listener);
    this.watched = true;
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
      // Once it has ended, `changed` stays set, so that this runs no more.
      this.changed = ended;
      if (ended) for (const cancel of this.cancels) cancel();
      this.watchers = this.watchers.filter((listener) => listener() !== true);
      this.watched = this.watchers.length > 0;
      if (!ended) return;
      this.announceAccepted();
      this.announceEnd();
    });
  }

  private createJob(input: PromptRecord, demand: Job['demand']): Job {
    const { prompt } = input;
    const { stream, affinity, arrivedAt, timeoutMs, traceparent, tracestate } = this.caller;
    const eos = prompt.settings.ignore_eos ? [] : this.model.description.eosTokenIds;
    const stopTokens = new Set([...eos, ...prompt.settings.stop_token_ids]);
    const mayBeCut = prompt.settings.stop.length > 0;
    const tokensPerUpdate = stream || mayBeCut ? 1 : unwatchedTokensPerUpdate;
    return {
      submission: Object.assign(toSubmission(prompt, [...stopTokens], this.model.reasoning), {
        snapshot: this.model.snapshot?.id,
        traceparent,
        tracestate,
        tokensPerUpdate,
        mayBeCut,
      }),
      choices: Array.from({ length: prompt.n }, (_, offset) => this.createChoice(input, offset, stopTokens)),
      demand,
      affinity,
      arrivedAt,
      timeoutMs,
      accepted: () => this.accept(),
      fail: (error) => this.fail(error),
    };
  }

  private accept(): void {
    if (--this.unaccepted > 0 || this.ended) return;
    this.state = 'accepted';
    this.announceAccepted();
  }

  /**
   * A guard is held to the label that comes with the first token, since a gateway's own knowledge may lag, and a request
   * may wait out an update. A request that has begun goes on through later updates, as any does.
   */
  private prove(prompt: Prompt, update: v1.SequenceUpdate, weightVersion: string): void {
    if (!prompt.guard || !this.unproven.has(prompt) || (update.tokenIds.length === 0 && !update.promptScores)) return;
    const adapter = prompt.settings.lora_path;
    const { names, sampler } = this.model;
    const base = { names: sampler ? [sampler] : [...names, 'default'], version: weightVersion };
    if (adapter) checkGuard(prompt.guard, { names: [adapter], version: update.adapterVersion }, base);
    else checkGuard(prompt.guard, base);
    // Scores begin again if the weights change, so each part of them is checked. A batch's reply need not wait for all.
    if (update.tokenIds.length > 0) this.unproven.delete(prompt);
    if (!this.proven) this.accept();
    this.proven = true;
  }

  /** How long masks will be is not known beforehand, so this limit is met on the way. */
  private countReplayBytes({ columns }: v1.SequenceUpdate): void {
    for (const { values } of columns) this.replayBytes += values?.length ?? 0;
    if (this.replayBytes <= limits.replayBytes) return;
    const message = `A request's sampling masks and routed experts may take ${limits.replayBytes} bytes. Give a smaller n or top_k.`;
    throw new ApiError('tooLarge', message, null, 'record_too_large');
  }

  private createChoice(input: PromptRecord, offset: number, stopTokens: Set<number>): Choice {
    const record = new TokenRecord(this.records.length, input, stopTokens, this.model.tokenizer.vocabulary);
    this.records.push(record);
    const replays = record.columns.has('sampling_mask') || record.columns.has('routed_experts');
    const { snapshot } = this.model;
    return {
      choiceIndex: input.prompt.firstChoice + offset,
      outputIds: record.ids,
      get scoreFrom() {
        return offset === 0 ? input.scoreFrom : undefined;
      },
      get inputRowsFrom() {
        return record.columns.get('routed_experts')?.end;
      },
      update: (update: v1.SequenceUpdate, servingVersion: string) => {
        if (this.ended || record.finish) return true;
        // A worker's labels are those of the serving weights, which a snapshot's tokens owe nothing to.
        const weightVersion = snapshot?.version ?? servingVersion;
        if (snapshot) update.contextVersion = '';
        try {
          if (this.unproven.size > 0) this.prove(input.prompt, update, weightVersion);
          if (offset === 0) input.update(update, weightVersion);
          if (replays) this.countReplayBytes(update);
          record.append(update, weightVersion);
        } catch (error) {
          this.fail(error);
          return true;
        }
        if (record.finish && ++this.finishedChoices === this.records.length) this.end('finished');
        else if (this.watched) this.notify();
        return record.finish !== undefined;
      },
    };
  }
}
