import { Column, type ColumnName, Columns, logprobCells, outputColumns, scoreColumns } from '../../../proto/columns.js';
import type { v1 } from '../../../proto/contract.js';
import { isForced } from '../../model/constraints/forced-token.js';
import type { Scored } from '../../model/sampler/sample-row.js';
import type { BackendCounters, Ending, StepReport } from '../backend.js';
import type { Sequence } from './sequence.js';

type Update = Omit<v1.SequenceUpdate.$Properties, 'columns'> & { tokenIds: number[]; columns: Columns };
type News = Pick<StepReport, 'accepted' | 'started' | 'updates'>;

/** Collects what happens to sequences until the next report, with one update for each. */
export class Outbox {
  readonly counters: Required<Omit<BackendCounters, 'cache'>> = {
    steps: 0,
    promptTokens: 0,
    cachedTokens: 0,
    outputTokens: 0,
    proposedTokens: 0,
    acceptedTokens: 0,
  };
  private readonly accepted: number[] = [];
  private readonly started: number[] = [];
  private readonly updates = new Map<Sequence, Update>();
  /** The other updates hold only tokens, and wait for more. */
  private readonly due = new Set<Sequence>();

  accept(sequence: Sequence): void {
    this.accepted.push(sequence.attempt);
  }

  start(sequence: Sequence): void {
    if (!sequence.started) this.started.push(sequence.attempt);
    sequence.started = true;
  }

  scores(sequence: Sequence, start: number, scores: Scored[]): void {
    const columns = new Columns(scoreColumns(sequence.submission.sampling), start);
    for (const { logprob, rank, top } of scores) columns.push({ ...logprobCells(logprob, top), ranks: rank });
    this.update(sequence).promptScores = { start, columns: columns.toMessages() };
  }

  /** An input column's rows from `sequence.inputRowsFrom` on, each of this shape. They come before the next token. */
  inputRows(sequence: Sequence, name: ColumnName, rows: ArrayLike<number>, shape: readonly number[]): void {
    const { columns } = this.open(sequence);
    const column = columns.get(name) ?? columns.add(new Column(name, sequence.inputRowsFrom, shape));
    column.pushRows(rows);
    sequence.inputRowsFrom = column.end;
  }

  /** Comes before the sequence appends the token. */
  token(sequence: Sequence, { tokenId, logprob, top, cells }: Scored): void {
    const { sampling, tokensPerUpdate } = sequence.submission;
    const update = this.open(sequence);
    const { tokenIds, columns } = update;
    if (sequence.context) Object.assign(update, sequence.context);
    tokenIds.push(tokenId);
    const row = Object.assign(logprobCells(logprob, top), cells);
    if (columns.has('loss_mask')) {
      row.loss_mask = Number(!isForced(sampling, sequence.outputIds.length, sequence.restriction?.mask));
    }
    columns.push(row);
    // An update has one context, and an older one ends whenever the sequence gives up its blocks.
    if (tokenIds.length >= tokensPerUpdate || sequence.context) this.due.add(sequence);
    if (!sequence.sampled) this.promptRead(sequence);
    this.counters.outputTokens++;
  }

  finish(sequence: Sequence, reason: v1.FinishReason): void {
    this.update(sequence).finishReason = reason;
    if (!sequence.sampled) this.promptRead(sequence);
  }

  /** For a sequence that has not reached an end of its own. */
  cut(sequence: Sequence, ending: Ending): void {
    Object.assign(this.update(sequence), ending);
  }

  /** Puts the tokens that these sequences have gathered into the next report. */
  release(sequences: Iterable<Sequence>): void {
    for (const sequence of sequences) if (this.updates.has(sequence)) this.due.add(sequence);
  }

  get empty(): boolean {
    return this.accepted.length + this.started.length + this.due.size === 0;
  }

  take(): News {
    const updates = [...this.due].map((sequence) => {
      const update = this.open(sequence);
      return { ...update, columns: update.columns.toMessages() };
    });
    for (const sequence of this.due) this.updates.delete(sequence);
    this.due.clear();
    return { accepted: this.accepted.splice(0), started: this.started.splice(0), updates };
  }

  private update(sequence: Sequence): Update {
    this.due.add(sequence);
    return this.open(sequence);
  }

  private open(sequence: Sequence): Update {
    const { attempt, outputIds, submission } = sequence;
    const update = this.updates.get(sequence) ?? {
      attempt,
      start: outputIds.length,
      tokenIds: [],
      columns: new Columns(outputColumns(submission.sampling), outputIds.length),
    };
    this.updates.set(sequence, update);
    return update;
  }

  private promptRead(sequence: Sequence): void {
    this.update(sequence).cachedTokens = sequence.cachedTokens;
    this.counters.promptTokens += sequence.submission.promptIds.length;
    this.counters.cachedTokens += sequence.cachedTokens;
  }
}
