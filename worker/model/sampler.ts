// Runs the sampler's stages. What crosses between host and device is a few numbers a row.
import { v1 } from '../../proto/contract.js';
import type { Restriction } from '../constraints/constraint.js';
import type { Device } from '../onnx/device.js';
import type { Runtime, Session } from '../onnx/runtime.js';
import { column, hostTensor, int64s, type Tensor } from '../onnx/tensor.js';
import { editInputs, maskInputs } from './adjustments.js';
import { type DrawKey, entropy } from './noise.js';
import * as graphs from './sampler-graphs.js';

/** All that decides one sequence's next token, apart from the logits. */
export interface SampleRow extends DrawKey {
  sampling: v1.Sampling;
  restriction?: Restriction;
  /** With penalties: how often the output has each token. Those that only the prompt has count 0. */
  counts?: ReadonlyMap<number, number>;
}

export interface Scored {
  tokenId: number;
  logprob: number;
  /** 1 for the most likely token. Only given with raw logprobs. */
  rank?: number;
  top?: { tokenIds: number[]; logprobs: number[] };
  /** If set, the numbers mean nothing: the model's logits were not finite, or no token was left to draw. */
  fault?: 'model' | 'settings';
}

/** One row of a logits tensor as a distribution, and what was taken from it. */
interface Distribution {
  row: number;
  logprob(logit: number): number;
  alternatives: number;
  result: Scored;
}

/** Top-p looks at this many of the best tokens, and at more only for the rows that need it. */
const searchWidths = [256, 4096, Infinity];

/** Bounded, so that no temperature turns a difference of 0 or infinity into NaN. */
const coldness = ({ temperature }: v1.Sampling) => (temperature ? Math.min(Math.max(1 / temperature, 1e-30), 1e30) : 1);

export class Sampler {
  readonly #stages: Record<'mask' | 'edit' | 'cutoff' | 'draw' | 'filteredDraw' | 'score' | 'top', Session>;
  readonly #vocabSize: number;
  readonly #masked: bigint;
  readonly #edited: bigint;

  constructor(runtime: Runtime, device: Device, vocabSize: number, maxRows: number) {
    this.#vocabSize = vocabSize;
    this.#masked = device.allocate(maxRows * vocabSize * 4);
    this.#edited = device.allocate(maxRows * vocabSize * 4);
    this.#stages = {
      mask: runtime.createSession(graphs.maskGraph(vocabSize), device.gpu),
      edit: runtime.createSession(graphs.editGraph(vocabSize), device.gpu),
      cutoff: runtime.createSession(graphs.cutoffGraph(), device.gpu),
      draw: runtime.createSession(graphs.drawGraph(vocabSize, false), device.gpu),
      filteredDraw: runtime.createSession(graphs.drawGraph(vocabSize, true), device.gpu),
      score: runtime.createSession(graphs.scoreGraph(), device.gpu),
      top: runtime.createSession(graphs.topGraph(), device.gpu),
    };
  }

  /** Draws one token for each row of `raw`. */
  sample(raw: Tensor, rows: SampleRow[]): Scored[] {
    const masked = adjust(this.#stages.mask, raw, maskInputs(rows, this.#vocabSize), this.#masked);
    const logits = adjust(this.#stages.edit, masked, editInputs(rows, this.#vocabSize), this.#edited);
    const drawn = this.#draw(raw, logits, rows, this.#thresholds(logits, rows));

    const wantsRaw = ({ row, result }: Distribution) => {
      const { logprobs, logprobsMode } = (rows[row] as SampleRow).sampling;
      return !result.fault && logprobs !== null && logprobsMode === v1.LogprobsMode.LOGPROBS_MODE_RAW;
    };
    this.#addAlternatives(
      logits,
      drawn.filter((distribution) => !wantsRaw(distribution)),
    );
    this.#rescore(raw, drawn.filter(wantsRaw));
    return drawn.map(({ result }) => result);
  }

  /** The model's own logprob of one given token for each row of `raw`. */
  score(raw: Tensor, tokenIds: number[], alternatives: number): Scored[] {
    const targets = tokenIds.map((tokenId, row) => ({ row, alternatives, result: { tokenId, logprob: 0 } }));
    this.#rescore(raw, targets);
    return targets.map(({ result }) => result);
  }

  close(): void {
    for (const stage of Object.values(this.#stages)) stage.close();
  }

  /** The least logit that each row's filters keep. */
  #thresholds(logits: Tensor, rows: SampleRow[]): number[] {
    const thresholds = rows.map(() => -Infinity);
    const open = new Set(
      rows
        .map(({ sampling }, row) => ({ row, sampling, topK: sampling.topK < this.#vocabSize ? sampling.topK : 0 }))
        .filter(({ sampling, topK }) => sampling.temperature > 0 && (topK || sampling.topP < 1 || sampling.minP > 0)),
    );
    for (const width of searchWidths) {
      const limit = Math.min(width, this.#vocabSize);
      const batch = [...open].filter(({ topK }) => topK <= limit);
      if (batch.length === 0) continue;
      const k = Math.max(...batch.map(({ sampling, topK }) => topK || (sampling.topP < 1 ? limit : 1)));
      const topKAt = batch.map(({ topK }) => Math.max(topK - 1, 0));
      const inputs = {
        logits,
        rows: rowList(batch),
        k: int64s([k]),
        coldness: column(batch.map(({ sampling }) => coldness(sampling))),
        min_p_gap: column(batch.map(({ sampling }) => Math.log(sampling.minP) / coldness(sampling))),
        top_k_at: int64s(topKAt, [batch.length, 1]),
        top_k_gap: column(batch.map(({ topK }) => (topK ? 0 : -Infinity))),
        top_p: column(batch.map(({ sampling }) => sampling.topP)),
      };
      const read = runRows(this.#stages.cutoff, inputs, batch.length, ['floor', 'kept', 'edge']);
      for (const [at, entry] of batch.entries()) {
        const { floor, kept, edge } = read(at);
        const nucleus = entry.sampling.topP < 1;
        thresholds[entry.row] = nucleus ? Math.max(floor, edge) : floor;
        if (!nucleus || entry.topK || kept < k || edge < floor || k === this.#vocabSize) open.delete(entry);
      }
    }
    return thresholds;
  }

  #draw(raw: Tensor, logits: Tensor, rows: SampleRow[], thresholds: number[]): Distribution[] {
    const forced = rows.map(({ sampling, position }) => sampling.forcedTokenIds[position]);
    const integers = (values: number[]) => int64s(values, [rows.length, 1]);
    const inputs = {
      free: integers(forced.map((id) => Number(id === undefined))),
      forced: integers(forced.map((id) => id ?? 0)),
      raw,
      logits,
      coldness: column(rows.map(({ sampling }) => coldness(sampling))),
      random: column(rows.map(({ sampling }) => Number(sampling.temperature > 0))),
      threshold: column(thresholds),
      entropy: entropy(rows),
    };
    const token = hostTensor(new BigInt64Array(rows.length), [rows.length, 1]);
    const stage = thresholds.some(Number.isFinite) ? this.#stages.filteredDraw : this.#stages.draw;
    const read = runRows(stage, inputs, rows.length, ['logit', 'peak', 'total', 'checksum'], { token });

    return rows.map(({ sampling }, row) => {
      const { logit, peak, total, checksum } = read(row);
      const threshold = thresholds[row] as number;
      const logprob = (value: number) =>
        value < threshold ? -Infinity : (value - peak) * coldness(sampling) - Math.log(total);
      const result: Scored = { tokenId: Number(token.data[row]), logprob: logprob(logit) };
      if (!Number.isFinite(checksum)) result.fault = 'model';
      else if (!Number.isFinite(logprob(peak))) result.fault = 'settings';
      return { row, logprob, alternatives: sampling.logprobs ?? 0, result };
    });
  }

  /** Gives each result the raw logprob, rank and alternatives of its token. */
  #rescore(raw: Tensor, targets: Pick<Distribution, 'row' | 'alternatives' | 'result'>[]): void {
    if (targets.length === 0) return;
    const tokenIds = targets.map(({ result }) => result.tokenId);
    const inputs = { logits: raw, rows: rowList(targets), token: int64s(tokenIds, [targets.length, 1]) };
    const read = runRows(this.#stages.score, inputs, targets.length, ['logit', 'better', 'peak', 'total', 'checksum']);
    const distributions = targets.map((target, at) => {
      const { logit, better, peak, total, checksum } = read(at);
      const logprob = (value: number) => value - peak - Math.log(total);
      target.result.logprob = logprob(logit);
      target.result.rank = better + 1;
      if (!Number.isFinite(checksum)) target.result.fault = 'model';
      return { ...target, logprob };
    });
    this.#addAlternatives(raw, distributions);
  }

  #addAlternatives(logits: Tensor, distributions: Distribution[]): void {
    const batch = distributions.filter(({ alternatives, result }) => alternatives > 0 && !result.fault);
    if (batch.length === 0) return;
    const k = Math.min(Math.max(...batch.map(({ alternatives }) => alternatives)), this.#vocabSize);
    const values = hostTensor(new Float32Array(batch.length * k), [batch.length, k]);
    const ids = hostTensor(new BigInt64Array(batch.length * k), [batch.length, k]);
    this.#stages.top.run({ logits, rows: rowList(batch), k: int64s([k]) }, { values, ids });
    for (const [at, { alternatives, logprob, result }] of batch.entries()) {
      const best = [...values.data.subarray(at * k, at * k + Math.min(alternatives, k))];
      const finite = best.map(logprob).filter((value) => Number.isFinite(Math.fround(value)));
      result.top = {
        tokenIds: Array.from(ids.data.subarray(at * k, at * k + finite.length), Number),
        logprobs: finite,
      };
    }
  }
}

/** Runs a stage that rewrites the logits into `buffer`, unless it has nothing to do. */
function adjust(stage: Session, logits: Tensor, inputs: Record<string, Tensor> | undefined, buffer: bigint): Tensor {
  if (!inputs) return logits;
  const result = { ...logits, data: buffer };
  stage.run({ logits, ...inputs }, { result });
  return result;
}

function rowList(entries: { row: number }[]): Tensor {
  return hostTensor(Int32Array.from(entries, ({ row }) => row));
}

/** Runs a stage whose outputs `names` hold one float a row, and returns a reader of a row's values. */
function runRows<Name extends string>(
  stage: Session,
  inputs: Record<string, Tensor>,
  rows: number,
  names: Name[],
  otherOutputs: Record<string, Tensor> = {},
): (row: number) => Record<Name, number> {
  const outputs = names.map((name) => [name, hostTensor(new Float32Array(rows), [rows, 1])] as const);
  stage.run(inputs, { ...Object.fromEntries(outputs), ...otherOutputs });
  return (row) => Object.fromEntries(outputs.map(([name, { data }]) => [name, data[row]])) as Record<Name, number>;
}
