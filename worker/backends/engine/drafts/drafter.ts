// Fills the idle part of a small decode step with drafts: guesses at each sequence's next tokens, for which the step
// computes logits too. Those are held, and are drawn from one position at a time for as long as the guesses prove right.
// Each such draw is the one that a step of its own would have made, so nothing here can change a token.
import { OutOfMemory } from '../../../ground/out-of-memory.js';
import type { HeldLogits, Outcome, Runner } from '../../../model/runner.js';
import type { Scored } from '../../../model/sampler/sample-row.js';
import type { Table } from '../block-cache.js';
import type { Work } from '../scheduler.js';
import type { Sequence } from '../sequence.js';
import { chooseCoarse, chooseGuesses } from './choice.js';
import { type CoarseModel, CoarseProposer, type Draft } from './coarse-proposer.js';
import { Lookup } from './lookup.js';
import { StepCosts } from './step-costs.js';

export interface DrafterParts {
  blockSize: number;
  /** Given if the model has an int8 copy. */
  coarse?: CoarseModel;
  /** In milliseconds. */
  clock?: () => number;
}

/** The most rows in a step with drafts. A step's logits have room for these, as `maxScoredRows` is no less. */
const mostRows = 32;
/** How many steps go without drafts after one has run out of memory. */
const restSteps = 1000;

/** What is left of a draft whose logits are held. */
interface Held {
  /** The sequence's, and its length once it has drawn the token that the first of `tokens` guesses at. */
  table?: Table;
  length: number;
  tokens: number[];
  logits: HeldLogits[];
}

export class Drafter {
  private readonly lookup = new Lookup();
  private readonly coarse?: CoarseProposer;
  private readonly clock: () => number;
  private readonly costs = new StepCosts();
  private readonly held = new Map<Sequence, Held>();
  /** The proposer of what is held, unless that is the look-up. */
  private proposer?: CoarseProposer;
  private step = 0;
  private proposedAt?: number;
  private restUntil = 0;

  constructor(private readonly parts: DrafterParts) {
    this.coarse = parts.coarse && new CoarseProposer(parts.coarse);
    this.clock = parts.clock ?? (() => performance.now());
  }

  /** Gives the work its drafts, if any pay, and has it run. */
  run(work: Work[], run: () => Outcome[]): Outcome[] {
    this.forget();
    this.step++;
    // Each set of weights has a run of its own, and only the last run's logits are held.
    const alike = work.every((each) => decodes(each) && each.frozen === work[0]?.frozen);
    if (!alike || work.length === 0 || 2 * work.length > mostRows) return run();
    const coarseMs = this.step < this.restUntil || this.costs.wantsPlainStep ? undefined : this.propose(work);

    const start = this.clock();
    const outcomes = run();
    const ms = this.clock() - start;
    this.costs.note({ step: this.step, sequences: work.length, drafted: draftedRows(work), ms }, coarseMs);
    for (const [at, { sequence, draft = [] }] of work.entries()) {
      const logits = outcomes[at]?.held;
      if (logits)
        this.held.set(sequence, { table: sequence.table, length: sequence.length + 1, tokens: [...draft], logits });
    }
    return outcomes;
  }

  /** Draws the next token of each sequence whose last was drafted, if it can be drawn now. The others' drafts end. */
  draw(draw: Runner['draw']): { sequence: Sequence; token: Scored }[] {
    const picks = [...this.held].flatMap(([sequence, held]) => {
      const right = held.tokens.shift() === sequence.lastToken;
      const going = sequence.table === held.table && sequence.length === held.length++;
      if (going) this.proposer?.judge(sequence, right);
      const usable = right && going && sequence.canSample;
      if (!usable || held.tokens.length === 0) this.held.delete(sequence);
      return usable ? { sequence, logits: held.logits.shift() as HeldLogits, row: sequence.sampleRow() } : [];
    });
    try {
      const tokens = (picks.length > 0 && draw(picks)) || [];
      return tokens.map((token, at) => ({ sequence: picks[at]?.sequence as Sequence, token }));
    } catch (error) {
      if (!(error instanceof OutOfMemory)) throw error;
      this.giveWay();
      return [];
    }
  }

  /** Gives up all that is held. */
  forget(): void {
    this.held.clear();
  }

  /** For when memory has run out: there are no drafts for a while. Returns whether this step may have had some. */
  giveWay(): boolean {
    this.forget();
    this.restUntil = this.step + restSteps;
    return this.proposedAt === this.step;
  }

  /** For a sequence that has ended. Its siblings may write what it wrote. */
  remember(sequence: Sequence): void {
    this.lookup.read(sequence);
  }

  /** Returns how long the int8 copy took, if the drafts are its. */
  private propose(work: Work[]): number | undefined {
    const { costs } = this;
    const coarse = work[0]?.frozen ? undefined : this.coarse;
    this.proposedAt = this.step;
    for (const { sequence } of work) this.lookup.read(sequence);
    const guess = (drafts: Draft[], spare = 0) => {
      const guesses = drafts.map(({ work, tokens, room }) =>
        this.lookup.guess(work.sequence, tokens, room - tokens.length - spare),
      );
      return chooseGuesses(guesses, costs.curve(drafts.length, mostRows - drafts.length));
    };
    const drafts = work.map((each): Draft => ({ work: each, tokens: [], room: this.roomOf(each, work.length) }));
    const guessed = guess(drafts);

    coarse?.fade();
    const odds = coarse ? drafts.map(({ work, room }) => ({ room, rate: coarse.rate(work.sequence) })) : [];
    const choice = chooseCoarse(odds, costs.curve(work.length, mostRows - work.length), costs.coarseToken());
    // While the copy is being made, a step takes twice as long at most.
    const copyWins =
      choice.rows > 0 && choice.yield > guessed.yield && coarse?.model.prepareCoarse(costs.last?.ms ?? 0);
    this.proposer = copyWins ? coarse : undefined;
    const start = this.clock();
    this.proposer?.propose(drafts, choice.rows, (open) => guess(open, 1).drafts);
    for (const [at, each] of work.entries()) each.draft = copyWins ? drafts[at]?.tokens : guessed.drafts[at];
    return copyWins ? this.clock() - start : undefined;
  }

  /** A draft stays within the blocks that its sequence has, so it never takes any from another. */
  private roomOf({ sequence, blocks }: Work, sequences: number): number {
    const end = Math.min(blocks.length * this.parts.blockSize, sequence.maxLength - 1);
    return Math.min(end - sequence.length, Math.floor(mostRows / sequences) - 1);
  }
}

export const draftedRows = (work: Work[]) => work.reduce((sum, { draft = [] }) => sum + draft.length, 0);

const decodes = ({ tokens, row, scoring }: Work) => tokens.length === 1 && row !== undefined && !scoring;
