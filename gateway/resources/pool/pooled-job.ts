import { v1 } from '../../../proto/contract.js';
import { ApiError } from '../../ground/errors.js';
import type { Connection, Loss } from './connection.js';
import { CrashRecord } from './crashes.js';
import type { Choice, Job } from './job.js';
import type { RoutingKeys } from './routing.js';

const { FINISH_REASON_ERROR, FINISH_REASON_LENGTH, FINISH_REASON_STOP } = v1.FinishReason;
const MIN_PRIORITY = -(2 ** 31);

/** Why a job left its worker. A `gap` is an update that did not start where the record ends. */
export type Setback = Loss | 'gap' | 'drain' | 'overloaded' | 'unavailable';

export interface JobListener {
  /** The job has left its worker and needs another. */
  displaced(job: PooledJob, from: Connection, reason: Setback): void;
  /** A callback of the job has thrown. */
  broke(job: PooledJob, error: unknown): void;
  ended(job: PooledJob): void;
}

/** A job as the pool keeps track of it. Its unfinished choices are on one worker or on none, and they move together. */
export class PooledJob {
  connection: Connection | undefined;
  /** Whether any worker has ever queued the job. */
  accepted = false;
  /** Whether the present or last worker has queued it, and whether it has run any of it. */
  queued = false;
  started = false;
  /** Whether its worker has been asked to abort it. */
  aborting = false;
  keys: RoutingKeys | undefined;
  /** On the pool's clock. */
  heldSince = 0;
  readonly crashes = new CrashRecord();
  /** The workers that have just turned the job away. */
  readonly refusals = new Map<Connection, Setback>();
  readonly submission: Job['submission'];
  readonly choices: Job['choices'];
  readonly affinity: Job['affinity'];
  readonly demand: Job['demand'];
  private readonly unfinished: Set<Choice>;
  private attempts: number[] = [];

  constructor(
    private readonly job: Job,
    /** On the pool's clock. */
    readonly deadline: number,
    private readonly listener: JobListener,
  ) {
    this.submission = job.submission;
    this.choices = job.choices;
    this.affinity = job.affinity;
    this.demand = job.demand;
    this.unfinished = new Set(job.choices);
  }

  get sequences(): number {
    return this.unfinished.size;
  }

  /** Starts a new attempt of every unfinished choice, from its next token. */
  place(connection: Connection, state: v1.FleetState): void {
    const { adapter } = this.submission;
    // A worker that takes no adapters would let the base model answer.
    if (adapter && !state.adapters.some(({ name }) => name === adapter)) this.abort(state.weightVersion);
    for (const choice of this.unfinished) {
      const finishReason = this.owedFinish(choice);
      if (finishReason) this.finish(choice, finishReason, state.weightVersion);
    }
    if (this.sequences === 0) return;

    const sequences = [...this.unfinished].map((choice) => ({
      attempt: this.open(connection, choice, state),
      choiceIndex: choice.choiceIndex,
      outputIds: [...choice.outputIds],
      scoreFrom: choice.scoreFrom,
      inputRowsFrom: choice.inputRowsFrom,
    }));
    // A job that has waited through one queue goes ahead of its equals in the next.
    const priority = Math.max(MIN_PRIORITY, (this.submission.priority ?? 0) - Number(this.accepted));
    this.connection = connection;
    this.attempts = sequences.map(({ attempt }) => attempt);
    this.queued = false;
    this.started = false;
    // Only delivered tokens clear a strike.
    const tokensPerUpdate = this.crashes.strikes > 0 ? 1 : this.submission.tokensPerUpdate;
    connection.submit({ ...this.submission, sequences, priority, tokensPerUpdate, epoch: state.epoch });
  }

  displace(reason: Setback): void {
    const { connection } = this;
    this.withdraw();
    if (connection) this.listener.displaced(this, connection, reason);
  }

  /** Ends every choice with the tokens that it has. */
  abort(weightVersion: string): void {
    if (this.sequences === 0) return;
    this.accept();
    for (const choice of this.unfinished) this.finish(choice, v1.FinishReason.FINISH_REASON_ABORT, weightVersion);
  }

  fail(error: ApiError): void {
    if (this.sequences === 0) return;
    this.end();
    this.job.fail(error);
  }

  end(): void {
    this.unfinished.clear();
    this.withdraw();
    this.listener.ended(this);
  }

  private withdraw(): void {
    for (const attempt of this.attempts) this.connection?.cancel(attempt);
    this.attempts = [];
    this.connection = undefined;
  }

  private open(connection: Connection, choice: Choice, state: v1.FleetState): number {
    const resumedAt = choice.outputIds.length;
    const attempt = connection.open({
      // The call to abort may have overtaken the submission.
      accepted: () => (this.aborting ? this.abort(state.weightVersion) : this.accept()),
      started: () => {
        this.started = true;
      },
      lost: (reason) => this.displace(reason),
      update: (update, weightVersion) => {
        if (update.finishReason === FINISH_REASON_ERROR) return this.refused(update.error);
        const end = choice.outputIds.length;
        if (update.tokenIds.length > 0 ? update.start !== end : update.start > end) return this.displace('gap');
        update.start = end;
        this.crashes.progress(end + update.tokenIds.length - resumedAt);
        if (this.deliver(choice, update, weightVersion)) connection.cancel(attempt);
      },
    });
    return attempt;
  }

  private accept(): void {
    this.queued = true;
    this.refusals.clear();
    if (this.accepted) return;
    this.accepted = true;
    try {
      this.job.accepted();
    } catch (error) {
      this.listener.broke(this, error);
    }
  }

  /** Returns whether the choice is over. */
  private deliver(choice: Choice, update: v1.SequenceUpdate, weightVersion: string): boolean {
    try {
      if (!choice.update(update, weightVersion) && !update.finishReason) return false;
      if (this.unfinished.delete(choice) && this.sequences === 0) this.end();
    } catch (error) {
      this.listener.broke(this, error);
    }
    return true;
  }

  private finish(choice: Choice, finishReason: v1.FinishReason, weightVersion: string): void {
    this.deliver(choice, new v1.SequenceUpdate({ start: choice.outputIds.length, finishReason }), weightVersion);
  }

  /** A worker can be lost between a sequence's last token and its finish. The next one must not sample past it. */
  private owedFinish({ outputIds }: Choice): v1.FinishReason | undefined {
    const { sampling } = this.submission;
    const last = outputIds.at(-1);
    if (last === undefined) return undefined;
    if (sampling?.stopTokenIds?.includes(last)) return FINISH_REASON_STOP;
    return outputIds.length === sampling?.maxTokens ? FINISH_REASON_LENGTH : undefined;
  }

  private refused(error: v1.SequenceError.$Properties | null | undefined): void {
    const message = error?.message || 'The worker failed while it ran the request.';
    if (error?.code === v1.ErrorCode.ERROR_CODE_OVERLOADED) this.displace('overloaded');
    else if (error?.code === v1.ErrorCode.ERROR_CODE_UNAVAILABLE) this.displace('unavailable');
    else if (error?.code === v1.ErrorCode.ERROR_CODE_INVALID)
      this.fail(new ApiError('invalid', message, error.param || null));
    else this.fail(new ApiError('internal', message));
  }
}
