// One step of the model: the decoder's logits, through the sampler.

import type { BlockCopy } from '../devices/device.js';
import type { Decoder } from './decoder/decoder.js';
import type { Span } from './decoder/feeds.js';
import type { SampleRow, Scored } from './sampler/sample-row.js';
import type { Sampler } from './sampler/sampler.js';

/** A span, and what is wanted of its logits. */
export interface Task extends Span {
  /** Tokens to score, the first of which stands at position `start`. The span holds the position before each. */
  scoring?: { start: number; targets: number[]; alternatives: number; given?(position: number): number[] };
  /** Draws the token that follows the span. */
  row?: SampleRow;
  /** Guesses at that token and those after it. The blocks have room for them, and no fixed state goes with the span. */
  draft?: number[];
}

/** A row of logits that the decoder has until it next runs. */
export interface HeldLogits {
  run: number;
  row: number;
}

export interface Outcome {
  scores?: Scored[];
  /** The tokens that follow the span, in order. */
  tokens?: Scored[];
  /** The logits that follow each token of the draft, if it has any. */
  held?: HeldLogits[];
}

/** How many positions one step may score: their logits take 32 MiB at most, or else they are 32. */
export function maxScoredRows(vocabSize: number): number {
  return Math.min(Math.max(Math.floor(2 ** 23 / vocabSize), 32), 512);
}

export class Runner {
  constructor(
    private readonly decoder: Pick<Decoder, 'copyBlocks' | 'run' | 'runs' | 'gather'>,
    private readonly sampler: Pick<Sampler, 'sample' | 'score'>,
  ) {}

  /** Makes the copies, and then gives one outcome for each task. `coarse` is as for the decoder. */
  run(copies: BlockCopy[], tasks: Task[], coarse = false): Outcome[] {
    this.decoder.copyBlocks(copies);
    if (tasks.length === 0) return [];
    if (tasks.every(({ frozen }) => frozen === tasks[0]?.frozen)) return this.runAlike(tasks, coarse);
    const outcomes = new Map<Task, Outcome | undefined>();
    // The serving weights come last, since only the last run's held logits are of use.
    for (const name of new Set([...tasks.flatMap(({ frozen }) => frozen ?? []), undefined])) {
      const alike = tasks.filter(({ frozen }) => frozen === name);
      const results = alike.length > 0 ? this.runAlike(alike, coarse) : [];
      for (const [at, task] of alike.entries()) outcomes.set(task, results[at]);
    }
    return tasks.map((task) => outcomes.get(task) as Outcome);
  }

  /** For tasks of one set of weights. */
  private runAlike(tasks: Task[], coarse: boolean): Outcome[] {
    const rows = tasks.map(({ row }) => row).filter((row) => row !== undefined);
    const sampledAt: number[] = [];
    const scoredAt: number[] = [];
    const draftedAt: number[] = [];
    const targets: Parameters<Sampler['score']>[1] = [];
    let offset = 0;
    for (const { start, tokens, scoring, row, draft = [] } of tasks) {
      if (row) sampledAt.push(offset + tokens.length - 1);
      scoring?.targets.forEach((tokenId, at) => {
        targets.push({
          row: rows.length + scoredAt.length,
          tokenId,
          alternatives: scoring.alternatives,
          given: scoring.given?.(scoring.start + at),
        });
        scoredAt.push(offset + scoring.start - 1 - start + at);
      });
      offset += tokens.length;
      for (const _ of draft) draftedAt.push(offset++);
    }

    // The rows to sample come first, so that they are a tensor of their own.
    const spans = tasks.map((task) => (task.draft ? { ...task, tokens: task.tokens.concat(task.draft) } : task));
    const logits = this.decoder.run(spans, sampledAt.concat(scoredAt, draftedAt), coarse);
    const scores = this.sampler.score(logits, targets);
    const tokens =
      rows.length > 0 ? this.sampler.sample({ ...logits, shape: logits.shape.with(0, rows.length) }, rows) : [];
    let sampled = 0;
    let drafted = sampledAt.length + scoredAt.length;
    return tasks.map(({ scoring, row, draft }) => ({
      scores: scoring && scores.splice(0, scoring.targets.length),
      tokens: row && [tokens[sampled++] as Scored],
      held: draft?.length ? draft.map(() => ({ run: this.decoder.runs, row: drafted++ })) : undefined,
    }));
  }

  /** Draws a token from each of these logits, which are of different tasks. Undefined if they are gone. */
  draw(picks: { logits: HeldLogits; row: SampleRow }[]): Scored[] | undefined {
    if (picks.length === 0) return [];
    if (picks.some(({ logits }) => logits.run !== this.decoder.runs)) return undefined;
    const gathered = this.decoder.gather(picks.map(({ logits }) => logits.row));
    return this.sampler.sample(
      gathered,
      picks.map(({ row }) => row),
    );
  }
}
