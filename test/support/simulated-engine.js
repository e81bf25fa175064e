/**
 * The real engine and scheduler over a runner that is plain bookkeeping. Each cell of the cache holds its token and
 * the weights, and each result is a hash of all the cells that it sees, so a wrong block or a stale cell shows.
 * A hybrid's state holds that hash too, and must agree with the blocks before each span.
 */
import assert from 'node:assert/strict';
import { BlockCache } from '#worker/backends/engine/block-cache.js';
import { Drafter } from '#worker/backends/engine/drafts/drafter.js';
import { Engine } from '#worker/backends/engine/engine.js';
import { Scheduler } from '#worker/backends/engine/scheduler.js';
import { EngineClient } from './engine-client.js';

const mix = (a, b) => Math.imul(Math.imul(a, 31) + b + 1, 0x9e3779b1) >>> 9;

/** The hash that reading `tokenIds` from scratch ends with. The next token is this modulo `VOCABULARY`. */
export const cellAfter = (tokenIds, weights) => tokenIds.reduce((cell, id) => mix(mix(cell, id), weights), 0);
export const VOCABULARY = 3;
const drawn = (cell) => ({ tokenId: cell % VOCABULARY, logprob: cell });

export class SimulatedRunner {
  weights = 0;
  /** One entry a step: its tasks. */
  runs = [];
  #blocks = [];
  #states = [];

  constructor(blockSize) {
    this.blockSize = blockSize;
  }

  run(copies, tasks) {
    for (const { from, to } of copies) this.#blocks[to] = [...(this.#blocks[from] ?? [])];
    if (tasks.length > 0) this.runs.push(tasks.map((task) => ({ ...task, blocks: [...task.blocks] })));
    // As in a real step, every span is written before any is read.
    for (const task of tasks) {
      for (const [at, id] of task.tokens.concat(task.draft ?? []).entries()) this.#write(task, task.start + at, id);
    }
    this.#recur(tasks.filter(({ state }) => state));
    return tasks.map((task) => {
      const { scoring, row, start, tokens, draft } = task;
      const score = (tokenId, at) => mix(this.#attend(task, scoring.start - 1 + at), tokenId);
      const cell = row && this.#attend(task, start + tokens.length - 1);
      return {
        scores: scoring?.targets.map((tokenId, at) => ({ tokenId, logprob: score(tokenId, at), rank: 1 })),
        tokens: row && [drawn(cell)],
        held: draft?.length ? draft.map((_, at) => this.#attend(task, start + tokens.length + at)) : undefined,
      };
    });
  }

  draw(picks) {
    return picks.map(({ logits }) => drawn(logits));
  }

  /** What a step scores the last of `tokenIds` with. */
  static score(tokenIds, weights) {
    return mix(cellAfter(tokenIds.slice(0, -1), weights), tokenIds.at(-1));
  }

  #recur(tasks) {
    for (const task of tasks) {
      const { state, start, tokens } = task;
      const meets = (other) => other !== task && [other.state.from, other.state.to].includes(state.to);
      assert(!tasks.some(meets), 'a state that one span writes and another uses');
      const before = start === 0 ? 0 : this.#states[state.from];
      assert.equal(before, this.#attend(task, start - 1), 'a state of another text, position or version');
      this.#states[state.to] = tokens.reduce((hash, id) => mix(mix(hash, id), this.weights), before);
    }
  }

  #block({ blocks }, position) {
    const block = blocks[Math.floor(position / this.blockSize)];
    assert(block !== undefined, 'a position without a block');
    this.#blocks[block] ??= [];
    return this.#blocks[block];
  }

  #write(task, position, id) {
    this.#block(task, position)[position % this.blockSize] = { id, position, weights: this.weights };
  }

  #attend(task, last) {
    let hash = 0;
    for (let position = 0; position <= last; position++) {
      const cell = this.#block(task, position)[position % this.blockSize];
      assert.equal(cell?.position, position, 'a read of a cell that was not written for its position');
      hash = mix(mix(hash, cell.id), cell.weights);
    }
    return hash;
  }
}

/** A drafter to which every step seems to take as long, so that it drafts much, and the same in every run. */
export function freeDrafts(blockSize, coarse) {
  let now = 0;
  return new Drafter({ blockSize, coarse, clock: () => now++ });
}

/** A client whose `target` is an engine on this thread. `counters` are those of its last report. */
export function inProcessEngine({
  blocks = 1000,
  blockSize = 8,
  states = 0,
  runner = new SimulatedRunner(blockSize),
  cache = new BlockCache(blocks, blockSize, states),
  prepare = () => undefined,
  drafter,
  adapters = { count: 1, pin: () => () => {}, seat: () => ({ slot: 1 }) },
  report,
  ...limits
} = {}) {
  const scheduler = new Scheduler(cache, {
    sequences: 4,
    prefillTokens: 16,
    scoredTokens: 5,
    headroomTokens: 0,
    ...limits,
  });
  const engine = new Engine({
    scheduler,
    runner,
    drafter,
    adapters,
    constraints: { prepare },
    report: report ?? ((news, counters) => Object.assign(client, { counters }).receive(news)),
    warn: (message) => client.warnings.push(message),
  });
  const client = Object.assign(new EngineClient(engine), { runner, scheduler, warnings: [] });
  return client;
}
