// Decides what runs next. It sees no tensors.
//
// Prefill brings a slot up to all but the last token of its sequence, and decode reads that token and samples. So every
// token is sampled in the same way, and the prefill of one sequence at a time lets its siblings copy the result.
import type { Chunk, Feed, SlotCopy } from '../model/runner.js';
import { KvCache } from './kv-cache.js';
import { Queue } from './queue.js';
import { goesBefore, type Sequence } from './sequence.js';

export interface SchedulerLimits {
  slots: number;
  /** The most tokens in one prefill run, and in one that scores them. */
  chunkTokens: number;
  scoredTokens: number;
  /** About how many tokens may be prefilled between two decode steps. */
  prefillTokens: number;
}

/** A prefill step has no chunk if the cache had all that it needed. The copies come first. */
export type Step = { copies: SlotCopy[] } & (
  | { kind: 'prefill'; sequences: [Sequence]; chunk?: Chunk }
  | { kind: 'decode'; sequences: Sequence[]; feeds: Feed[] }
);

/** A run costs at least as much as prefilling this many tokens, and so does copying this many times more. */
const leastRunCost = 32;

export class Scheduler {
  readonly #limits: SchedulerLimits;
  readonly #cache: KvCache;
  readonly #queue = new Queue<Sequence>(goesBefore);
  /** The sequences that hold a slot. */
  readonly running = new Set<Sequence>();
  #sinceDecode = 0;

  constructor(limits: SchedulerLimits) {
    this.#limits = limits;
    this.#cache = new KvCache(limits.slots);
  }

  enqueue(sequence: Sequence): void {
    this.#queue.add(sequence);
  }

  /** Takes a sequence out, wherever it is. What it has computed stays as a prefix, unless that is `spoilt`. */
  remove(sequence: Sequence, spoilt = false): void {
    this.#queue.delete(sequence);
    if (sequence.slot === undefined) return;
    if (spoilt) this.#cache.withdraw(sequence.slot);
    this.#cache.release(sequence.slot);
    this.running.delete(sequence);
    sequence.slot = undefined;
    sequence.seeded = false;
  }

  /** Gives every free slot to the best queued sequence. A slot fits any sequence, so none is ever preempted. */
  admit(): void {
    for (let sequence = this.#queue.first(); sequence; sequence = this.#queue.first()) {
      sequence.slot = this.#cache.lowestFree();
      if (sequence.slot === undefined) return;
      this.#cache.hold(sequence.slot);
      this.#queue.delete(sequence);
      this.running.add(sequence);
    }
  }

  /** Forgets every prefix. Running sequences go on with what they have, except those that must `recompute`. */
  flush(recompute: (sequence: Sequence) => boolean = () => false): void {
    this.#cache.flush();
    for (const sequence of this.running) if (recompute(sequence)) sequence.seeded = false;
  }

  prefilled(sequence: Sequence): boolean {
    return sequence.seeded && this.#cache.length(sequence.slot as number) === sequence.length - 1;
  }

  /** The caller must run the step at once: the cache already counts on it. */
  next(): Step | undefined {
    const ready: Sequence[] = [];
    let behind: Sequence | undefined;
    for (const sequence of this.running) {
      if (this.prefilled(sequence)) {
        if (sequence.askedAt === undefined) ready.push(sequence);
      } else if (!behind || goesBefore(sequence, behind)) behind = sequence;
    }
    if (behind && (ready.length === 0 || this.#sinceDecode < this.#limits.prefillTokens)) return this.#prefill(behind);
    return ready.length > 0 ? this.#decode(ready) : undefined;
  }

  #prefill(sequence: Sequence): Step {
    const slot = sequence.slot as number;
    const { promptIds, cacheSalt, sampling } = sequence.submission;
    // Position p gives the score of token p + 1, and a position that is to be scored is always computed.
    const lastScored = promptIds.length - 1;
    const scores = sequence.scoreFrom !== undefined && sequence.scoreFrom <= lastScored;
    const firstScored = scores ? (sequence.scoreFrom as number) - 1 : sequence.length - 1;
    if (!sequence.seeded) {
      const cached = this.#cache.seed(slot, sequence.tokens(0, firstScored), cacheSalt);
      sequence.cachedTokens = Math.min(cached, promptIds.length);
      sequence.seeded = true;
    }

    const copies = this.#cache.takeCopies();
    for (const { start, end } of copies) this.#sinceDecode += (end - start) / leastRunCost;
    const step: Step = { kind: 'prefill', sequences: [sequence], copies };
    if (this.prefilled(sequence)) return step;

    const start = this.#cache.length(slot);
    const { chunkTokens, scoredTokens } = this.#limits;
    let end = Math.min(start + chunkTokens, sequence.length - 1);
    let targets: number[] = [];
    if (firstScored < end && start < lastScored) {
      const from = Math.max(start, firstScored);
      end = Math.min(end, from + scoredTokens, lastScored);
      targets = promptIds.slice(from + 1, end + 1);
    }
    const tokenIds = sequence.tokens(start, end);
    this.#cache.append(slot, tokenIds);
    this.#sinceDecode += Math.max(tokenIds.length, leastRunCost);
    return { ...step, chunk: { slot, start, tokenIds, targets, alternatives: sampling.promptLogprobs } };
  }

  #decode(ready: Sequence[]): Step {
    this.#sinceDecode = 0;
    this.#compact();
    const slotOf = (sequence: Sequence) => sequence.slot as number;
    const sequences = ready.sort((a, b) => slotOf(a) - slotOf(b));
    // The run writes into every slot up to the highest, so the others take a dummy at their first unused position.
    const length = slotOf(sequences.at(-1) as Sequence) + 1;
    const feeds = Array.from({ length }, (_, slot): Feed => ({ tokenId: 0, position: this.#cache.length(slot) }));
    for (const sequence of sequences) {
      const tokenId = sequence.lastToken;
      feeds[slotOf(sequence)] = { tokenId, position: sequence.length - 1, row: sequence.sampleRow() };
      this.#cache.append(slotOf(sequence), [tokenId]);
    }
    return { kind: 'decode', sequences, feeds, copies: this.#cache.takeCopies() };
  }

  /** Once more than an eighth of the slots in a decode step's range are free, moves the highest sequences down. */
  #compact(): void {
    const highestFirst = [...this.running].sort((a, b) => (b.slot as number) - (a.slot as number));
    const range = (highestFirst[0]?.slot ?? 0) + 1;
    if (range - this.running.size <= range / 8) return;
    for (const sequence of highestFirst) {
      const [from, to] = [sequence.slot as number, this.#cache.lowestFree()];
      if (to === undefined || to > from) return;
      this.#cache.move(from, to);
      sequence.slot = to;
    }
  }
}
