// Drives a model as the scheduler would, and keeps each score beside the reference's for the same position.

import type { BlockCopy } from '../../devices/device.js';
import type { Routes } from '../decoder/kept-routes.js';
import type { Model } from '../model.js';
import type { Task } from '../runner.js';
import type { Scored } from '../sampler/sample-row.js';
import { alternatives, type Pair, sampleRow } from './comparison.js';

/** Some tokens, and the reference's score of each one after the first. */
export interface Text {
  tokens: number[];
  scores: Scored[];
  /** The slot of the adapter that it is read with. */
  slot?: number;
  /** For a mixture, the reference's experts at each position. */
  routes?: Routes;
}

/** A sequence that has read the first `length` tokens of its text. */
export interface Reader {
  text: Text;
  blocks: number[];
  length: number;
  /** For a hybrid, the row of fixed states that its next span reads, and the row that it writes. */
  state?: Task['state'];
}

/** So many more tokens for a reader. One alone goes through the sampler, as in a decode step. */
export type Reading = [reader: Reader, count: number];

export class Trial {
  /** For each position of a mixture that has been read, whether its experts were the reference's. */
  readonly routesAgree: boolean[] = [];
  private pairs: Pair[] = [];
  private copies: BlockCopy[] = [];
  private taken = 0;
  private statesTaken = 0;

  /** `blocks` must be odd. */
  constructor(
    private readonly model: Pick<Model, 'run' | 'routes'>,
    private readonly cache: { blockSize: number; blocks: number; hybrid: boolean },
  ) {}

  /** All blocks and states are free again, with whatever they hold. */
  restart(): void {
    this.statesTaken = 0;
    this.taken = 0;
  }

  /**
   * A reader that shares another's full blocks up to `wanted`, and has a copy of the rest. A hybrid can only go on from
   * where the other is, whose state then stays as a snapshot.
   */
  fork(other: Reader, wanted: number): Reader {
    const { blockSize, hybrid } = this.cache;
    const length = hybrid ? other.length : wanted;
    const fork: Reader = { text: other.text, blocks: other.blocks.slice(0, Math.floor(length / blockSize)), length };
    if (length % blockSize > 0) {
      const own = this.take();
      this.copies.push({ from: other.blocks[fork.blocks.length] as number, to: own });
      fork.blocks.push(own);
    }
    if (hybrid && other.state) {
      if (other.state.to === other.state.from) other.state.to = this.statesTaken++;
      fork.state = { from: other.state.from, to: this.statesTaken++ };
    }
    return fork;
  }

  /** One step, in which at most the last `scored` positions of each reading are scored. */
  step(readings: Reading[], scored = Infinity): void {
    const tasks = readings.map((reading) => this.task(reading, scored));
    const outcomes = this.model.run(this.copies.splice(0), tasks);
    for (const [index, [{ text, blocks, length }, count]] of readings.entries()) {
      if (text.routes) this.compareRoutes(text.routes, blocks, length - count, length);
      const { tokens = [undefined], scores = tokens } = outcomes[index] ?? {};
      for (const [at, score] of scores.entries()) this.pairs.push([score, text.scores[length - scores.length + at]]);
    }
  }

  /** What has been scored since the last call. */
  takePairs(): Pair[] {
    return this.pairs.splice(0);
  }

  private compareRoutes({ rows, shape }: Routes, blocks: number[], from: number, to: number): void {
    const width = shape.reduce((a, b) => a * b);
    for (let position = from; position < to; position++) {
      const found = this.model.routes(blocks, position, position + 1).rows;
      this.routesAgree.push(found.every((expert, at) => expert === rows[position * width + at]));
    }
  }

  private task([reader, count]: Reading, scored: number): Task {
    const { text, blocks, length: start } = reader;
    const end = start + count;
    reader.length = end;
    while (blocks.length * this.cache.blockSize < end) blocks.push(this.take());
    const state = reader.state ?? { from: this.statesTaken, to: this.statesTaken++ };
    reader.state = { from: state.to, to: state.to };
    const span = {
      slot: text.slot,
      routed: Boolean(text.routes),
      blocks,
      state,
      start,
      tokens: text.tokens.slice(start, end),
    };
    const first = end + 1 - Math.min(count, scored);
    const targets = text.tokens.slice(first, end + 1);
    if (count === 1) return { ...span, row: sampleRow({ forcedTokenIds: targets }) };
    return { ...span, scoring: { start: first, targets, alternatives } };
  }

  /** Out of order, so that a table which is taken for a plain range shows. */
  private take(): number {
    return (2 * ++this.taken) % this.cache.blocks;
  }
}
