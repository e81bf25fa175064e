// The loop: schedule, run, record. Each step is its own turn of the event loop, so every call lands between two steps.

import type { v1 } from '../../../proto/contract.js';
import { OutOfMemory } from '../../ground/out-of-memory.js';
import { asRefusal, internal, Refusal } from '../../ground/refusal.js';
import type { Constraints, Restriction } from '../../model/constraints/constraint.js';
import type { Model } from '../../model/model.js';
import type { Outcome } from '../../model/runner.js';
import type { Adapter, BackendCounters, Ending, Orders, StepReport } from '../backend.js';
import { adapterNamed, initialOrders } from '../backend.js';
import { AdapterGate, type AdapterHost } from './adapter-gate.js';
import { type Drafter, draftedRows } from './drafts/drafter.js';
import { Outbox } from './outbox.js';
import type { Scheduler, Step, Work } from './scheduler.js';
import { Sequence } from './sequence.js';

export interface EngineParts {
  scheduler: Scheduler;
  runner: Pick<Model, 'run' | 'draw' | 'routes'>;
  drafter?: Drafter;
  adapters: AdapterHost;
  constraints: Constraints;
  report(report: StepReport, counters: BackendCounters): void;
  warn(message: string): void;
}

/** How long a step waits for a constraint's answer before it runs without that sequence. */
const patienceMs = 5;
/** How long after the engine falls idle it audits the cache, which takes time in proportion to the cache. */
const auditDelayMs = 1000;

const faults = {
  model: internal('The model gave logits that are NaN or infinite.'),
  settings: new Refusal('The masks, biases and penalties of this request leave no token to sample.'),
  memory: internal('The device has too little memory to compute even one token.'),
};

export class Engine {
  private readonly parts: EngineParts;
  private readonly scheduler: Scheduler;
  private readonly gate: AdapterGate;
  private readonly outbox = new Outbox();
  /** Every sequence that has not ended, by attempt. */
  private readonly sequences = new Map<number, Sequence>();
  /** Those that are not yet accepted, since their constraints are being prepared. */
  private readonly preparing = new Set<Sequence>();
  private orders = initialOrders;
  /** The adapters that sequences have named under these orders. A report needs no others, which may be thousands. */
  private readonly named = new Map<string, Adapter>();
  private arrivals = 0;
  private awake = false;
  private reportedLoad = '';
  private audit?: NodeJS.Timeout;

  constructor(parts: EngineParts) {
    this.parts = parts;
    this.scheduler = parts.scheduler;
    this.gate = new AdapterGate({
      host: parts.adapters,
      mayRun: ({ outputIds }) => this.orders.admitting || outputIds.length > 0,
      admit: (sequence) => this.enqueue(sequence),
      fail: (sequence, error) => this.fail(sequence, error),
    });
  }

  submit(submission: v1.Submission): void {
    const sequences = submission.sequences.map((choice) => new Sequence(submission, choice, this.arrivals++));
    for (const sequence of sequences) {
      this.sequences.set(sequence.attempt, sequence);
      this.bindAdapter(sequence);
    }
    const prepared = this.parts.constraints.prepare(submission);
    for (const sequence of sequences) {
      if (prepared) this.preparing.add(sequence);
      else this.accept(sequence);
    }
    prepared?.then(
      (constraints) => {
        for (const [index, sequence] of sequences.entries()) {
          sequence.constraint = constraints[index];
          if (this.preparing.delete(sequence)) this.accept(sequence);
          else sequence.constraint?.dispose();
        }
      },
      (error) => {
        for (const sequence of sequences) this.fail(sequence, error);
      },
    );
  }

  cancel(attempts: number[]): void {
    for (const sequence of this.find(attempts)) this.drop(sequence);
  }

  end(attempts: number[], ending: Ending, queuedOnly = false): void {
    for (const sequence of this.find(attempts)) {
      if (queuedOnly && this.scheduler.running.has(sequence)) continue;
      if (this.preparing.has(sequence) && !ending.error) this.outbox.accept(sequence);
      this.outbox.cut(sequence, ending);
      this.drop(sequence);
    }
    this.report();
  }

  flushCache(recompute = false): void {
    this.scheduler.flush(() => recompute);
    this.wake();
  }

  /** `newWeights` says that the runner's weights have just been replaced. */
  apply(orders: Orders, newWeights: boolean): void {
    this.parts.drafter?.forget();
    // A report has one label, so every token of the old weights must leave now.
    this.outbox.release(this.sequences.values());
    this.report();
    for (const sequence of this.scheduler.running) this.noteContext(sequence, orders, newWeights);
    this.orders = orders;
    this.named.clear();
    for (const sequence of this.sequences.values()) this.bindAdapter(sequence);
    if (newWeights || orders.asleep) {
      // Old keys and values survive only for a frozen sequence that has begun to sample from them.
      this.scheduler.flush((sequence) => orders.running !== 'freeze' || !sequence.sampled);
      // A prompt's scores all come from the weights of its first token.
      for (const sequence of this.sequences.values()) sequence.scoredUntil = undefined;
    }
    if (orders.running === 'requeue') {
      for (const sequence of this.scheduler.running) {
        this.scheduler.remove(sequence);
        this.scheduler.enqueue(sequence);
      }
    }
    const adapted = [...this.sequences.values()].filter((sequence) => sequence.digest && !this.preparing.has(sequence));
    this.gate.reseat(adapted, this.scheduler.running, (sequence) => this.scheduler.remove(sequence));
    this.report();
    this.wake();
  }

  /** Drops every sequence, after which the runner is not called again. */
  close(): void {
    this.cancel([...this.sequences.keys()]);
  }

  private find(attempts: number[]): Sequence[] {
    return [...new Set(attempts)].flatMap((attempt) => this.sequences.get(attempt) ?? []);
  }

  /** Notes which of the weights behind a sequence's blocks the next orders replace. The note goes with the blocks. */
  private noteContext(sequence: Sequence, next: Orders, newWeights: boolean): void {
    if (!sequence.table) return;
    const adapter = adapterNamed(this.orders.adapters, sequence.submission.adapter);
    if (newWeights) sequence.context = { contextVersion: this.orders.weightVersion, ...sequence.context };
    if (adapter && adapter.digest !== adapterNamed(next.adapters, adapter.name)?.digest) {
      sequence.context = { adapterContextVersion: adapter.version, ...sequence.context };
    }
  }

  /** To a sequence, a new version of its adapter is what new weights are. */
  private bindAdapter(sequence: Sequence): void {
    const adapter = adapterNamed(this.orders.adapters, sequence.submission.adapter);
    if (adapter) this.named.set(adapter.name, adapter);
    if (!adapter || adapter.digest === sequence.digest) return;
    this.scheduler.outdate(sequence, this.orders.running !== 'freeze' || !sequence.sampled);
    sequence.digest = adapter.digest;
    sequence.scoredUntil = undefined;
  }

  private accept(sequence: Sequence): void {
    this.outbox.accept(sequence);
    if (sequence.digest) this.gate.enter(sequence);
    else this.scheduler.enqueue(sequence);
    this.wake();
  }

  private enqueue(sequence: Sequence): void {
    this.scheduler.enqueue(sequence);
    this.wake();
  }

  private wake(): void {
    if (this.awake) return;
    this.awake = true;
    setImmediate(() => {
      this.awake = false;
      this.turn();
      this.report();
    });
  }

  private turn(): void {
    if (this.orders.running !== 'go on' || this.awaitsConstraint() || this.drawDrafted()) return;
    const step = this.scheduler.next(this.orders.admitting, this.orders.finishing);
    if (!step) {
      if (this.sequences.size === 0) this.auditSoon();
      return;
    }
    for (const sequence of step.sequences) this.outbox.start(sequence);
    this.report();

    this.run(step);
    this.outbox.counters.steps++;
    for (const sequence of step.sequences) this.prepareNextToken(sequence);
    this.wake();
  }

  /** Wrong counts could give one sequence another's keys, so they end the engine. */
  private auditSoon(): void {
    this.audit ??= setTimeout(() => this.sequences.size === 0 && this.scheduler.audit(), auditDelayMs).unref();
    this.audit.refresh();
  }

  private awaitsConstraint(): boolean {
    const since = performance.now() - patienceMs;
    for (const { askedAt } of this.scheduler.running) {
      if (askedAt === undefined || askedAt <= since) continue;
      setTimeout(() => this.wake(), askedAt - since);
      return true;
    }
    return false;
  }

  private run(step: Step): void {
    const { runner, drafter, warn } = this.parts;
    // The tables already count on these copies, so they are never given up.
    if (step.copies.length > 0) runner.run(step.copies, []);
    let outcomes: Outcome[];
    try {
      const run = () => runner.run([], step.work);
      outcomes = drafter ? drafter.run(step.work, run) : run();
    } catch (error) {
      if (!(error instanceof OutOfMemory)) throw error;
      // The same step is planned again, and may well fit without them.
      if (drafter?.giveWay()) return;
      warn(`A step of ${step.work.length} sequences ran out of memory, so the next are smaller. ${error.message}`);
      if (!this.scheduler.shrink(step)) for (const { sequence } of step.work) this.fail(sequence, faults.memory);
      return;
    }
    this.scheduler.commit(step);
    this.outbox.counters.proposedTokens += draftedRows(step.work);
    step.work.forEach((work, index) => void this.record(work, outcomes[index] as Outcome));
  }

  /** A turn without a step, for the sequences whose last token was drafted. Returns whether there were any. */
  private drawDrafted(): boolean {
    const { runner, drafter } = this.parts;
    const draws = drafter?.draw((picks) => runner.draw(picks)) ?? [];
    for (const { sequence, token } of draws) {
      this.scheduler.commitDrafted(sequence);
      this.record({ sequence }, { tokens: [token] });
    }
    for (const { sequence } of draws) this.prepareNextToken(sequence);
    this.outbox.counters.acceptedTokens += draws.length;
    if (draws.length > 0) this.wake();
    return draws.length > 0;
  }

  private record({ sequence, scoring }: Pick<Work, 'sequence' | 'scoring'>, { scores, tokens = [] }: Outcome): void {
    const fault = scores?.find((score) => score.fault)?.fault ?? tokens.find((token) => token.fault)?.fault;
    if (fault) {
      if (fault === 'model') this.scheduler.purge(sequence);
      this.fail(sequence, faults[fault]);
      return;
    }
    if (scoring && scores) this.outbox.scores(sequence, scoring.start, scores);
    for (const token of tokens) {
      if (sequence.finishReason()) break;
      this.sendRoutes(sequence, sequence.length);
      this.outbox.token(sequence, token);
      sequence.append(token.tokenId);
    }
  }

  /** Sends the rows that are still owed before `end`. Each goes once, so computing it again cannot change it. */
  private sendRoutes(sequence: Sequence, end: number): void {
    const { routed, table, inputRowsFrom } = sequence;
    if (!routed || !table || inputRowsFrom >= end) return;
    const { rows, shape } = this.parts.runner.routes(table.blocks, inputRowsFrom, end);
    this.outbox.inputRows(sequence, 'routed_experts', rows, shape);
  }

  /** Once a sequence is prefilled: ends it if it has no next token, or else asks its constraint about that token. */
  private prepareNextToken(sequence: Sequence): void {
    // After several tokens from one step, the last ones need not be in the cache for the sequence to end.
    const over = sequence.table && sequence.sampled && sequence.finishReason();
    if (!over && !this.scheduler.prefilled(sequence)) return;
    const reason = sequence.finishReason();
    if (reason) this.finish(sequence, reason);
    if (reason || !sequence.constraint || sequence.restriction || sequence.askedAt !== undefined) return;
    const restrict = (restriction: Restriction) => {
      Object.assign(sequence, { restriction, askedAt: undefined });
      this.prepareNextToken(sequence);
      this.wake();
    };
    try {
      const answer = sequence.constraint.next(sequence.outputIds);
      if (answer instanceof Promise) {
        sequence.askedAt = performance.now();
        answer.then(restrict, (error) => this.fail(sequence, error));
      } else restrict(answer);
    } catch (error) {
      this.fail(sequence, error);
    }
  }

  private finish(sequence: Sequence, reason: v1.FinishReason): void {
    this.sendRoutes(sequence, sequence.length - 1);
    this.outbox.finish(sequence, reason);
    this.drop(sequence);
  }

  private fail(sequence: Sequence, error: unknown): void {
    if (this.sequences.get(sequence.attempt) !== sequence) return;
    this.outbox.cut(sequence, asRefusal(error).ending);
    this.drop(sequence);
  }

  private drop(sequence: Sequence): void {
    this.sequences.delete(sequence.attempt);
    this.preparing.delete(sequence);
    this.outbox.release([sequence]);
    this.scheduler.end(sequence);
    this.parts.drafter?.remember(sequence);
    this.gate.leave(sequence);
    sequence.constraint?.dispose();
    this.wake();
  }

  /** Reports the news, or just the load if only that has changed. */
  private report(): void {
    const running = this.scheduler.running.size;
    const queued = this.sequences.size - running;
    const cache = this.scheduler.cacheStatus();
    const load = [running, queued, cache.usedTokens, cache.preemptions].join();
    if (this.outbox.empty && load === this.reportedLoad) return;
    this.reportedLoad = load;
    const [{ weightVersion }, adapters] = [this.orders, [...this.named.values()]];
    const report = { ...this.outbox.take(), weightVersion, adapters, running, queued };
    this.parts.report(report, { ...this.outbox.counters, cache });
  }
}
