// Decides what each step computes, and who holds blocks and states. It sees no tensors.
//
// A sequence is queued until it is admitted, and running from then on. A running one has a table with room for all its
// tokens, unless it is suspended: its blocks were taken, and it will compute its context again.

import { givenAt } from '../../../proto/columns.js';
import type { BlockCopy } from '../../devices/device.js';
import type { Task } from '../../model/runner.js';
import { AdmissionQueue, goesBefore } from '../admission-queue.js';
import type { CacheStatus, Orders } from '../backend.js';
import { Queue } from '../queue.js';
import type { BlockCache, Match, Table } from './block-cache.js';
import { Episodes } from './episodes.js';
import { commonLength } from './prefix-index.js';
import type { Sequence } from './sequence.js';
import { SnapshotPlaces } from './snapshot-places.js';
import type { SnapshotKind } from './state-cache.js';

export interface SchedulerLimits {
  /** The most sequences that run at once. */
  sequences: number;
  /** The most tokens that one step prefills, beside its decodes, and the most of them that it scores. */
  prefillTokens: number;
  scoredTokens: number;
  /** A sequence is admitted only if it and all that hold blocks could grow by this many tokens. */
  headroomTokens: number;
  /** Steps that prefill and steps that decode take turns, and none does both. */
  pureDecode?: boolean;
  /** For a hybrid, the tokens between the snapshots of an output that may be cut. */
  snapshotSpacing?: number;
}

export interface Work extends Task {
  sequence: Sequence;
  /** The snapshot that it leaves. */
  saves?: SnapshotKind;
}

export interface Step {
  /** These come first. */
  copies: BlockCopy[];
  work: Work[];
  /** Those with work, and those that have just found all that they need for now in the cache. */
  sequences: Sequence[];
}

/** The prefill of the step that is being planned. */
interface Prefill {
  work: Work[];
  opened: Sequence[];
  tokensLeft: number;
  scoresLeft: number;
}

export class Scheduler {
  readonly running = new Set<Sequence>();
  private readonly places?: SnapshotPlaces;
  private readonly episodes: Episodes;
  private readonly queue = new AdmissionQueue<Sequence>();
  private readonly suspended = new Queue<Sequence>(goesBefore);
  /** The sequences that have a table, best first. */
  private readonly active: Sequence[] = [];
  private prefilledLast = false;
  private preemptions = 0;
  /** The most tokens in a step, since one ran out of memory. It creeps up again. */
  private stepTokens = Infinity;
  /** Those that have lost a state to such a step. Steps do not grow until they end, or they might never. */
  private readonly setBack = new Set<Sequence>();

  constructor(
    private readonly cache: BlockCache,
    private readonly limits: SchedulerLimits,
  ) {
    this.episodes = new Episodes(cache.blocksFor(limits.headroomTokens));
    if (cache.states) this.places = new SnapshotPlaces(limits.snapshotSpacing ?? 32);
  }

  enqueue(sequence: Sequence): void {
    this.episodes.arrive(sequence);
    this.queue.add(sequence);
    this.places?.arrive(sequence);
  }

  /** Takes a sequence out for good. Its episode may go on. */
  end(sequence: Sequence): void {
    const { cache, episodes } = this;
    if (sequence.sampled) {
      const before = cache.available;
      this.close(sequence, episodes.chanceOfMore(sequence));
      episodes.end(sequence, cache.available - before);
    }
    this.remove(sequence);
  }

  /** Takes a sequence out, wherever it is. What it has computed stays as a prefix. */
  remove(sequence: Sequence): void {
    this.close(sequence);
    this.queue.delete(sequence);
    this.suspended.delete(sequence);
    this.running.delete(sequence);
    this.setBack.delete(sequence);
    this.places?.leave(sequence);
  }

  /** Forgets every prefix. Running sequences go on with what they have, except those that must `recompute`. */
  flush(recompute: (sequence: Sequence) => boolean = () => false): void {
    this.cache.flush();
    for (const sequence of this.active.filter(recompute)) this.suspend(sequence);
  }

  /** For a sequence whose adapter has changed. Unless it must `recompute`, it goes on with blocks that serve no other. */
  outdate(sequence: Sequence, recompute: boolean): void {
    if (sequence.table && recompute) this.suspend(sequence);
    if (sequence.table) this.cache.withhold(sequence.table);
  }

  /**
   * For a sequence that has met NaN, and is about to be removed. A GPU's attention can spread that to neighbours, whose
   * blocks are already on offer, and can read it in a block's unused cells.
   */
  purge({ table }: Sequence): void {
    this.cache.flush();
    this.cache.erase(table as Table);
  }

  /** Instead of `commit`, for a step that ran out of memory. Halves the next ones, or returns false if it cannot. */
  shrink({ work }: Step): boolean {
    const tokens = work.reduce((sum, { tokens }) => sum + tokens.length, 0);
    this.stepTokens = Math.ceil(tokens / 2);
    for (const { sequence } of work) {
      if (this.cache.interrupt(sequence.table as Table)) continue;
      this.suspend(sequence);
      this.setBack.add(sequence);
    }
    return tokens > 1;
  }

  cacheStatus(): CacheStatus {
    const { blocks, used, blockSize } = this.cache;
    return { capacityTokens: blocks * blockSize, usedTokens: used * blockSize, preemptions: this.preemptions };
  }

  /** Throws unless the cache's counts are right, and blocks and states are held only if a sequence is running. */
  audit(): void {
    this.cache.audit();
    if (this.running.size === 0 && this.cache.used > 0) throw new Error('Nothing runs, but blocks or states are held.');
  }

  /** Whether all its tokens but the last are in the cache. */
  prefilled({ table, length }: Sequence): boolean {
    return table?.length === length - 1;
  }

  /** The caller must run the step and `commit` it before anything else. The two flags are those of `Orders`. */
  next(admitting: boolean, finishing = false): Step | undefined {
    this.grow();
    const { pureDecode, scoredTokens } = this.limits;
    const stepTokens = Math.floor(this.stepTokens);
    const prefillTokens = Math.min(this.limits.prefillTokens, stepTokens);
    const ready = this.active.filter((sequence) => this.prefilled(sequence) && sequence.canSample);
    const prefill: Prefill = { work: [], opened: [], tokensLeft: prefillTokens, scoresLeft: scoredTokens };
    if (!(pureDecode && this.prefilledLast && ready.length > 0)) {
      for (const sequence of this.active) if (!this.prefilled(sequence)) this.addChunk(sequence, prefill);
      this.admit(prefill, { admitting, finishing });
    }
    this.prefilledLast = prefill.work.length > 0;

    // Those that the cache has spared all but their last token decode at once.
    const fresh = prefill.opened.filter((sequence) => this.prefilled(sequence));
    const decoding = pureDecode && this.prefilledLast ? [] : [...ready, ...fresh.filter((each) => each.canSample)];
    const work = decoding
      .slice(0, stepTokens - (prefillTokens - prefill.tokensLeft))
      .map((sequence) => this.work(sequence, sequence.length))
      .sort(byBlocks)
      .concat(prefill.work);
    const busy = work.map(({ sequence }) => sequence);
    const sequences = fresh.length > 0 ? [...new Set([...busy, ...fresh])] : busy;
    return sequences.length > 0 ? { copies: this.cache.takeCopies(), work, sequences } : undefined;
  }

  /** Notes what a step has computed. This comes before its tokens are appended. */
  commit({ work }: Step): void {
    this.episodes.tick();
    if (this.setBack.size === 0) this.stepTokens *= 1.01;
    for (const { sequence, start, tokens, scoring, saves } of work) {
      const table = sequence.table as Table;
      this.cache.advance(table, start + tokens.length);
      if (saves) this.cache.save(table, saves);
      // Siblings need the end of a prompt now. Nobody needs the end of an output before its sequence is over.
      if (tokens.length > 1 || !sequence.sampled || saves === 'prompt') this.cache.offerRest(table);
      if (scoring) sequence.scoredUntil = scoring.start + scoring.targets.length;
    }
  }

  /** Notes that a sequence's last token was drafted, and so is computed. This too comes before the next is appended. */
  commitDrafted({ table, length }: Sequence): void {
    this.cache.advance(table as Table, length);
  }

  /** Makes room for the tokens that were sampled last. When blocks run out, the last sequences give up theirs. */
  private grow(): void {
    for (const sequence of this.active) {
      while (sequence.table && !this.cache.reserve(sequence.table, sequence.length)) {
        this.suspend(this.active.at(-1) as Sequence);
        this.preemptions++;
      }
    }
  }

  /** Opens tables in the queue's order, until the step is full or the next one does not fit. */
  private admit(prefill: Prefill, orders: Pick<Orders, 'admitting' | 'finishing'>): void {
    const { cache } = this;
    const reach = ({ length, maxLength }: Sequence) => Math.min(length + this.limits.headroomTokens, maxLength);
    const growth = (sequence: Sequence) => cache.blocksFor(reach(sequence)) - (sequence.table?.blocks.length ?? 0);
    let promised: number | undefined;
    const waiting: Sequence[] = [];
    let seats = this.limits.sequences - this.running.size;

    while (prefill.tokensLeft > 0 && prefill.scoresLeft > 0) {
      const queued = seats > 0 ? this.queue.next(orders) : undefined;
      const suspended = this.suspended.first();
      const sequence = queued && !(suspended && goesBefore(suspended, queued)) ? queued : suspended;
      if (!sequence || cache.states?.available === 0) break;
      const match = cache.match(sequence, sequence.salt, sequence.reusable);
      promised ??= this.active.reduce((sum, each) => sum + growth(each), 0);
      // A new episode that pushed out the prefixes of those under way would have them all computed again and again.
      const isNew = sequence === queued && sequence.episode === undefined && sequence.outputIds.length === 0;
      const yields = isNew && this.active.length > 0;
      const awaited = yields ? this.episodes.awaitedBlocks(sequence.submission.priority, this.active.length + 1) : 0;
      if (promised + awaited + cache.cost(match, reach(sequence)) > cache.available) break;

      (sequence === queued ? this.queue : this.suspended).delete(sequence);
      if (sequence === queued) seats--;
      if (prefill.work.some((work) => overlaps(work, match, sequence))) {
        waiting.push(sequence);
        promised += cache.blocksFor(reach(sequence)) - Math.floor(sequence.reusable / cache.blockSize);
        continue;
      }
      this.open(sequence, match);
      promised += growth(sequence);
      prefill.opened.push(sequence);
      if (!this.prefilled(sequence)) this.addChunk(sequence, prefill);
    }
    for (const sequence of waiting) (this.running.has(sequence) ? this.suspended : this.queue).add(sequence);
  }

  /** The chunk reaches the last token only if the next can be drawn at once. */
  private addChunk(sequence: Sequence, prefill: Prefill): void {
    const start = (sequence.table as Table).length;
    const stop = this.places?.nextStop(sequence) ?? Infinity;
    let end = Math.min(start + prefill.tokensLeft, sequence.length - Number(!sequence.canSample), stop);
    // Position p gives the score of token p + 1.
    const { promptIds, sampling } = sequence.submission;
    const first = sequence.nextScored ?? Infinity;
    const wanted = Math.min(end + 1, promptIds.length) - first;
    if (wanted > prefill.scoresLeft) end = first - 1 + prefill.scoresLeft;
    if (end <= start) return;

    const work = this.work(sequence, end);
    const targets = promptIds.slice(first, end + 1);
    const given = (position: number) => givenAt(sequence.submission, position);
    if (targets.length > 0) work.scoring = { start: first, targets, alternatives: sampling.promptLogprobs, given };
    prefill.work.push(work);
    prefill.tokensLeft -= end - start;
    prefill.scoresLeft -= targets.length;
  }

  private work(sequence: Sequence, end: number): Work {
    const { blocks, length: start, recurrence } = sequence.table as Table;
    const row = end === sequence.length ? sequence.sampleRow() : undefined;
    const state = recurrence && { from: recurrence.from, to: recurrence.to };
    const saves = this.places?.dueAt(sequence, end);
    const { slot, slotFrom, frozen, routed } = sequence;
    return {
      sequence,
      frozen,
      slot,
      slotFrom,
      routed,
      blocks,
      state,
      start,
      tokens: sequence.tokens(start, end),
      row,
      saves,
    };
  }

  private open(sequence: Sequence, match: Match): void {
    sequence.table = this.cache.open(match);
    this.cache.reserve(sequence.table, sequence.length);
    // What it finds of its own work after a suspension was not spared.
    sequence.cachedTokens = Math.min(sequence.cachedTokens, match.length);
    this.running.add(sequence);
    this.active.splice(this.active.findLastIndex((other) => goesBefore(other, sequence)) + 1, 0, sequence);
  }

  /** `chance` is that of its blocks being needed again. */
  private close(sequence: Sequence, chance = 0): void {
    if (!sequence.table) return;
    this.cache.release(sequence.table, chance);
    sequence.table = undefined;
    sequence.context = undefined;
    this.active.splice(this.active.lastIndexOf(sequence), 1);
  }

  private suspend(sequence: Sequence): void {
    this.close(sequence, 1);
    this.suspended.add(sequence);
  }
}

/** Whether this work is about to put more of the sequence into the cache than the match has. */
function overlaps({ sequence: other, start, tokens, saves }: Work, match: Match, sequence: Sequence): boolean {
  if (other.table?.salt !== match.salt) return false;
  const agreeUntil = (end: number) => {
    if (end > sequence.reusable || other.tokens(end - 1, end)[0] !== sequence.tokens(end - 1, end)[0]) return false;
    return commonLength(other.tokens(0, end), sequence.tokens(0, end)) === end;
  };
  const end = start + tokens.length;
  if (saves && end > match.length && agreeUntil(end)) return true;
  return start <= match.known && match.known < end && agreeUntil(match.known + 1);
}

/** Puts spans that share blocks side by side, so that attention reads those blocks once. So too an adapter's. */
function byBlocks({ blocks: a, slot = 0 }: Work, { blocks: b, slot: other = 0 }: Work): number {
  if (slot !== other) return slot - other;
  let at = 0;
  while (at < a.length && a[at] === b[at]) at++;
  return (a[at] ?? -1) - (b[at] ?? -1);
}
