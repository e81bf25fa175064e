/**
 * The real engine and scheduler over a runner that is plain bookkeeping. Each cache cell is a hash of its token, the
 * weights and the cell before it, and each result is a hash of a cell, so a wrong copy or a stale cell shows.
 */
import assert from 'node:assert/strict';
import { Engine } from '#worker/engine/engine.js';
import { Scheduler } from '#worker/engine/scheduler.js';
import { EngineClient } from './engine-client.js';

const mix = (a, b) => Math.imul(Math.imul(a, 31) + b + 1, 0x9e3779b1) >>> 9;

/** The cell that reading `tokenIds` from scratch ends with. The next token is this modulo `VOCABULARY`. */
export const cellAfter = (tokenIds, weights) => tokenIds.reduce((cell, id) => mix(mix(cell, id), weights), 0);
export const VOCABULARY = 3;

export class SimulatedRunner {
  weights = 0;
  /** One entry a run: the chunk, or the feeds. */
  runs = [];
  #cells = [];

  copy({ from, to, start, end }) {
    for (let position = start; position < end; position++) this.#slot(to)[position] = this.#slot(from)[position];
  }

  prefill(chunk) {
    this.runs.push(chunk);
    const { slot, start, tokenIds, targets } = chunk;
    const cells = tokenIds.map((id, at) => this.#write(slot, start + at, id)).slice(tokenIds.length - targets.length);
    return targets.map((tokenId, at) => ({ tokenId, logprob: mix(cells[at], tokenId), rank: 1 }));
  }

  decode(feeds) {
    this.runs.push(feeds);
    return feeds.flatMap(({ tokenId, position, row }, slot) => {
      const cell = this.#write(slot, position, row ? tokenId : -1);
      return row ? { tokenId: cell % VOCABULARY, logprob: cell } : [];
    });
  }

  /** What `prefill` scores the last of `tokenIds` with. */
  static score(tokenIds, weights) {
    return mix(cellAfter(tokenIds.slice(0, -1), weights), tokenIds.at(-1));
  }

  #slot(slot) {
    this.#cells[slot] ??= [];
    return this.#cells[slot];
  }

  #write(slot, position, tokenId) {
    const cells = this.#slot(slot);
    assert(position === 0 || cells[position - 1] !== undefined, 'a read of a cell that was never written');
    cells[position] = mix(mix(cells[position - 1] ?? 0, tokenId), this.weights);
    return cells[position];
  }
}

/** A client whose `target` is an engine on this thread. */
export function inProcessEngine({ runner = new SimulatedRunner(), prepare = () => undefined, ...limits } = {}) {
  const engine = new Engine({
    scheduler: new Scheduler({ slots: 4, chunkTokens: 16, scoredTokens: 5, prefillTokens: 64, ...limits }),
    runner,
    constraints: { prepare },
    report: (report) => client.receive(report),
  });
  const client = Object.assign(new EngineClient(engine), { runner });
  return client;
}
