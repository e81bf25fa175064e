/** Drives an engine or a local backend as the gRPC service does, and folds its reports into one record a sequence. */
import assert from 'node:assert/strict';
import Long from 'long';
import { v1 } from '#proto/contract.js';
import { startLocalBackend } from '#worker/backends/engine/local-backend.js';
import { ordersFor } from '#worker/service/control.js';
import { foldColumns, fromColumns } from './columns.js';

/** Repeatable token IDs that every tiny checkpoint has. */
export function tokens(seed, length, vocabSize = 250) {
  let state = Math.imul(seed + 1, 0x9e3779b9);
  return Array.from({ length }, () => {
    state = Math.imul(state, 1664525) + 1013904223;
    return (state >>> 8) % vocabSize;
  });
}

/** A gRPC sampling message that is neutral where `fields` is silent. */
export function sampling({ seed = 0, ...fields } = {}) {
  const neutral = { maxTokens: 16, temperature: 1, topP: 1, repetitionPenalty: 1, logprobs: 0 };
  return new v1.Sampling({ ...neutral, seed: Long.fromValue(seed), ...fields });
}

/** What `Control` tells our engine for these fields of the fleet's state. */
export const orders = (state) => ordersFor(new v1.FleetState(state), true);

export const ABORTED = { finishReason: v1.FinishReason.FINISH_REASON_ABORT };

export class EngineClient {
  /** The last report. */
  load = { running: 0, queued: 0 };
  #records = new Map();
  #watchers = new Set();

  /** `target` has `submit`. Its reports must be passed to `receive`. */
  constructor(target) {
    this.target = target;
  }

  /**
   * Submits one sequence, or one for each of `choices`, and returns their records. `fields` are the submission's, the
   * sequence's and the sampling's. A record's `done` resolves to the record.
   */
  submit({ promptIds, priority, cacheSalt, choiceIndex, outputIds = [], scoreFrom, choices, grammar, ...fields }) {
    const records = Array.from({ length: choices ?? 1 }, () => {
      const record = { attempt: this.#records.size + 1, tokenIds: [...outputIds], logprobs: [], versions: [] };
      Object.assign(record, { topLogprobs: [], contexts: [], scores: [], ranks: [], scoreTops: [], scoreFrom });
      record.done = new Promise((resolve) => Object.defineProperty(record, 'finish', { value: resolve }));
      this.#records.set(record.attempt, record);
      return record;
    });
    const sequences = records.map(
      ({ attempt }, index) =>
        new v1.Sequence({
          attempt,
          choiceIndex: choiceIndex ?? index,
          outputIds,
          scoreFrom,
          inputRowsFrom: fields.inputRowsFrom,
        }),
    );
    const submission = { promptIds, priority, cacheSalt, grammar, sequences, sampling: sampling(fields) };
    this.target.submit(
      new v1.Submission({
        ...submission,
        tokensPerUpdate: fields.tokensPerUpdate,
        adapter: fields.adapter,
        mayBeCut: fields.mayBeCut,
      }),
    );
    return choices ? records : records[0];
  }

  generate(fields) {
    return this.submit(fields).done;
  }

  /** Resolves with the first report after which the condition holds. */
  until(condition) {
    return new Promise((resolve) => (condition() ? resolve() : this.#watchers.add({ condition, resolve })));
  }

  /** Throws if a report breaks the order that the gRPC contract promises. */
  receive(report) {
    this.load = report;
    for (const attempt of report.accepted) {
      assert(!this.#records.get(attempt).accepted, 'accepted twice');
      this.#records.get(attempt).accepted = true;
    }
    for (const attempt of report.started) this.#records.get(attempt).started = true;
    for (const update of report.updates) fold(this.#records.get(update.attempt), update, report.weightVersion);
    for (const watcher of this.#watchers) if (watcher.condition() && this.#watchers.delete(watcher)) watcher.resolve();
  }
}

function fold(record, update, version) {
  const { tokenIds = [], promptScores, cachedTokens, finishReason, error } = update;
  assert(!record.finishReason, 'an update after the finish');
  assert(record.accepted || error, 'an update before the acceptance');
  assert.equal(update.start, record.tokenIds.length);
  if (promptScores) {
    assert.equal(record.versions.length, 0, 'scores after a token');
    const from = promptScores.start - record.scoreFrom;
    assert(from >= 0 && from <= record.scores.length, 'a gap in the scores');
    const scores = fromColumns(promptScores);
    record.scores.splice(from, Infinity, ...scores.logprobs);
    record.ranks.splice(from, Infinity, ...scores.ranks);
    record.scoreTops.splice(from, Infinity, ...scores.topLogprobs);
    record.scoreVersion = version;
  }
  if (typeof cachedTokens === 'number') {
    assert.equal(record.cachedTokens, undefined, 'cached tokens twice');
    record.cachedTokens = cachedTokens;
  }
  assert(tokenIds.length === 0 || (record.started && record.cachedTokens !== undefined), 'a token out of turn');
  record.tokenIds.push(...tokenIds);
  foldColumns(record, update);
  record.versions.push(...tokenIds.map(() => version));
  record.contexts.push(...tokenIds.map(() => [update.contextVersion, update.adapterContextVersion].join()));
  if (finishReason) record.finish(Object.assign(record, { finishReason, error: error ?? undefined }));
}

/** A client of a real engine thread on the CPU, which is its `target`. The caller closes that. */
export async function localEngine(folder, options) {
  const logger = { info() {}, warn() {} };
  const backend = await startLocalBackend({
    folder,
    device: 'cpu',
    threads: 1,
    logitsProcessors: [],
    logger,
    ...options,
  });
  const client = new EngineClient(backend);
  backend.listen({ report: (report) => client.receive(report), fail: assert.ifError });
  return client;
}

export function largestGap(actual, expected) {
  assert.equal(actual.length, expected.length);
  return actual.reduce((gap, value, at) => Math.max(gap, Math.abs(value - expected[at])), 0);
}
