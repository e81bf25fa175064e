// Runs the sampler's stages. What crosses between host and device is a few numbers a row.

import { type Cells, wants } from '../../../proto/columns.js';
import { v1 } from '../../../proto/contract.js';
import type { Device } from '../../devices/device.js';
import type { CustomOperator } from '../../ground/onnx/custom-operators.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import type { Session } from '../../ground/onnx/session.js';
import { column, hostTensor, int64s, type Tensor } from '../../ground/onnx/tensor.js';
import { editInputs, maskInputs, unadjusted } from './adjustments.js';
import { applyFilters, coldness, runLargestCutoffs, type Support } from './filters.js';
import { entropy } from './noise.js';
import type { SampleRow, Scored } from './sample-row.js';
import { topKPadding } from './sampler-graphs.js';
import { createStages, rowList, runRows, type Stages } from './sampler-stages.js';

/** One row of a logits tensor as a distribution, and what was taken from it. */
interface Distribution {
  row: number;
  logprob(logit: number): number;
  alternatives: number;
  given?: number[];
  result: Scored;
}

/** A token to score in one row of the model's own logits, at the temperature `1 / coldness`. */
type Target = Omit<Distribution, 'logprob'> & { coldness: number };

const { LOGPROBS_MODE_RAW, LOGPROBS_MODE_TEMPERED } = v1.LogprobsMode;

/** OpenAI's limit. */
const usualAlternatives = 20;

export class Sampler {
  private readonly stages: Stages;
  private readonly vocabSize: number;
  private readonly masked: bigint;
  private readonly edited: bigint;

  /** `custom` is as `Device.samplerOperators` gives it. */
  constructor(runtime: Runtime, device: Device, vocabSize: number, maxRows: number, custom?: CustomOperator[]) {
    this.vocabSize = vocabSize;
    this.masked = device.allocate(maxRows * vocabSize * 4);
    this.edited = device.allocate(maxRows * vocabSize * 4);
    this.stages = createStages(runtime, device.provider, vocabSize, custom);
  }

  /** Draws one token for each row of `raw`. */
  sample(raw: Tensor, rows: SampleRow[]): Scored[] {
    const masked = adjust(this.stages.mask, raw, maskInputs(rows, this.vocabSize), this.masked);
    const edited = adjust(this.stages.edit, masked, editInputs(rows, this.vocabSize), this.edited);
    const { thresholds: leastKept, supports } = applyFilters(this.stages, edited, rows);
    const logits = this.breakTies(edited, rows, supports);
    const drawn = this.draw(raw, logits, rows, leastKept);

    const processed: Distribution[] = [];
    const rescored: Target[] = [];
    const columns = { raw_logprobs: new Map<Scored, Target>(), tempered_logprobs: new Map<Scored, Target>() };
    for (const distribution of drawn) {
      const { row, result } = distribution;
      if (result.fault) continue;
      const { sampling } = rows[row] as SampleRow;
      if (wants(sampling, 'sampling_mask')) addCells(result, maskCells(distribution, supports[row], sampling));
      const tempered = coldness(sampling);
      // A draw from the model's own logits has given the tempered logprobs already.
      const plain = leastKept[row] === -Infinity && unadjusted(rows[row] as SampleRow);
      const want = (name: keyof typeof columns, coldness: number) => {
        if (!wants(sampling, name)) return;
        if (plain && coldness === tempered) addCells(result, { [name]: result.logprob });
        else columns[name].set(result, { row, coldness, alternatives: 0, result: { ...result } });
      };
      want('raw_logprobs', 1);
      want('tempered_logprobs', tempered);
      const mode = sampling.logprobs === null ? undefined : sampling.logprobsMode;
      if (mode === LOGPROBS_MODE_RAW) rescored.push({ ...distribution, coldness: 1 });
      else if (mode === LOGPROBS_MODE_TEMPERED && !plain) rescored.push({ ...distribution, coldness: tempered });
      else processed.push(distribution);
    }
    this.addAlternatives(logits, processed);
    this.rescore(raw, rescored);
    // A run each, so that none has more rows than `runLargest` has made room for.
    for (const name of ['raw_logprobs', 'tempered_logprobs'] as const) {
      this.rescore(raw, [...columns[name].values()]);
      for (const [result, target] of columns[name]) addCells(result, { [name]: target.result.logprob });
    }
    return drawn.map(({ result }) => result);
  }

  /** The model's own logprob of given tokens, each in one row of `raw`. */
  score(raw: Tensor, wanted: { row: number; tokenId: number; alternatives: number; given?: number[] }[]): Scored[] {
    const targets = wanted.map(({ tokenId, ...target }) => ({
      ...target,
      coldness: 1,
      result: { tokenId, logprob: 0 },
    }));
    this.rescore(raw, targets);
    return targets.map(({ result }) => result);
  }

  /** Runs every stage at its largest: `raw` has the most rows that are scored, and the first `rows` are sampled. */
  runLargest(raw: Tensor, rows: number): void {
    const settings = { temperature: 1, topP: 1, allowedTokenIds: [0], logitBias: [new v1.LogitBias({ bias: 1 })] };
    const sampling = new v1.Sampling(settings);
    const row: SampleRow = { sampling, seed: sampling.seed, choiceIndex: 0, position: 0, outputLength: 0 };
    const logits = { ...raw, shape: raw.shape.with(0, rows) };
    const batch = Array<SampleRow>(rows).fill(row);
    this.sample(logits, batch);
    this.draw(logits, logits, batch, Array<number>(rows).fill(0));
    runLargestCutoffs(this.stages, logits, sampling);
    const everyRow = (alternatives: number) =>
      Array.from({ length: raw.shape[0] as number }, (_, row) => {
        return { row, alternatives, coldness: 1, logprob: () => 0, result: { tokenId: 0, logprob: 0 } };
      });
    this.rescore(raw, everyRow(0));
    this.addAlternatives(raw, everyRow(usualAlternatives));
  }

  close(): void {
    for (const stage of Object.values(this.stages)) stage.close();
  }

  /** A mask has no more than top-k tokens, so those that tie with its last one must not be drawn. */
  private breakTies(logits: Tensor, rows: SampleRow[], supports: (Support | undefined)[]): Tensor {
    if (!supports.some((support) => support?.tied)) return logits;
    const narrowed = rows.map((_, row) => ({
      sampling: { allowedTokenIds: supports[row]?.tied ? [...supports[row].ids] : [] },
    }));
    const free = logits.data === this.masked ? this.edited : this.masked;
    return adjust(this.stages.mask, logits, maskInputs(narrowed, this.vocabSize), free);
  }

  private draw(raw: Tensor, logits: Tensor, rows: SampleRow[], leastKept: number[]): Distribution[] {
    const forced = rows.map(({ sampling, outputLength }) => sampling.forcedTokenIds[outputLength]);
    const integers = (values: number[]) => int64s(values, [rows.length, 1]);
    const inputs = {
      free: integers(forced.map((id) => (id === undefined ? 1 : 0))),
      forced: integers(forced.map((id) => id ?? 0)),
      raw,
      logits,
      coldness: column(rows.map(({ sampling }) => coldness(sampling))),
      random: column(rows.map(({ sampling }) => Number(sampling.temperature > 0))),
      threshold: column(leastKept),
      entropy: entropy(rows),
    };
    const token = hostTensor(new BigInt64Array(rows.length), [rows.length, 1]);
    const stage = leastKept.some(Number.isFinite) ? this.stages.filteredDraw : this.stages.draw;
    const found = runRows(stage, inputs, rows.length, ['logit', 'peak', 'total', 'checksum'], { token });

    return rows.map(({ sampling }, row) => {
      const threshold = leastKept[row] as number;
      const peak = found.peak[row] as number;
      const logTotal = Math.log(found.total[row] as number);
      const logprob = (value: number) =>
        value < threshold ? -Infinity : (value - peak) * coldness(sampling) - logTotal;
      const result: Scored = { tokenId: Number(token.data[row]), logprob: logprob(found.logit[row] as number) };
      if (!Number.isFinite(found.checksum[row])) result.fault = 'model';
      else if (!Number.isFinite(logprob(peak))) result.fault = 'settings';
      return { row, logprob, alternatives: sampling.logprobs ?? 0, given: sampling.givenTokenIds, result };
    });
  }

  /** Gives each result the logprob, rank and alternatives of its token. */
  private rescore(raw: Tensor, targets: Target[]): void {
    if (targets.length === 0) return;
    const tokenIds = targets.map(({ result }) => result.tokenId);
    const inputs = {
      logits: raw,
      rows: rowList(targets),
      token: int64s(tokenIds, [targets.length, 1]),
      coldness: column(targets.map(({ coldness }) => coldness)),
    };
    const found = runRows(this.stages.score, inputs, targets.length, ['logit', 'better', 'peak', 'total', 'checksum']);
    const distributions = targets.map((target, at) => {
      const logprob = (value: number) =>
        (value - (found.peak[at] as number)) * target.coldness - Math.log(found.total[at] as number);
      target.result.logprob = logprob(found.logit[at] as number);
      target.result.rank = (found.better[at] as number) + 1;
      if (!Number.isFinite(found.checksum[at])) target.result.fault = 'model';
      return { ...target, logprob };
    });
    this.addAlternatives(raw, distributions);
  }

  private addAlternatives(logits: Tensor, distributions: Distribution[]): void {
    this.addBest(logits, distributions);
    const batch = distributions.filter(({ given, result }) => given?.length && !result.fault);
    if (batch.length === 0) return;
    const at = Int32Array.from(batch.flatMap(({ row, given = [] }) => given.map((id) => row * this.vocabSize + id)));
    const values = hostTensor(new Float32Array(at.length));
    this.stages.given.run({ logits, at: hostTensor(at) }, { values });
    let next = 0;
    for (const { given = [], logprob, result } of batch) {
      const givenLogprobs = given.map(() => logprob(values.data[next++] as number));
      result.top = { tokenIds: [], logprobs: [], ...result.top, givenLogprobs };
    }
  }

  private addBest(logits: Tensor, distributions: Distribution[]): void {
    const batch = distributions.filter(({ alternatives, result }) => alternatives > 0 && !result.fault);
    if (batch.length === 0) return;
    const k = Math.min(Math.max(...batch.map(({ alternatives }) => alternatives)), this.vocabSize);
    const values = hostTensor(new Float32Array(batch.length * k), [batch.length, k]);
    const ids = hostTensor(new BigInt64Array(batch.length * k), [batch.length, k]);
    this.stages.top.run({ logits, rows: rowList(batch), k: int64s([k]) }, { values, ids });
    for (const [at, { alternatives, logprob, result }] of batch.entries()) {
      const best = [...values.data.subarray(at * k, at * k + Math.min(alternatives, k))];
      const finite = best
        .filter((logit) => logit > topKPadding)
        .map(logprob)
        .filter((value) => Number.isFinite(Math.fround(value)));
      result.top = {
        tokenIds: Array.from(ids.data.subarray(at * k, at * k + finite.length), Number),
        logprobs: finite,
      };
    }
  }
}

/** A greedy draw has no support but its token. */
function maskCells({ logprob, result }: Distribution, support: Support | undefined, sampling: v1.Sampling): Cells {
  if (!support) return { sampling_mask: [result.tokenId], sampling_logprobs: 0, sampling_mask_logprobs: [0] };
  return {
    sampling_mask: support.ids,
    sampling_logprobs: result.logprob,
    sampling_mask_logprobs: wants(sampling, 'sampling_mask_logprobs') ? support.logits.map(logprob) : undefined,
  };
}

function addCells(result: Scored, cells: Cells): void {
  result.cells = Object.assign(result.cells ?? {}, cells);
}

/** Runs a stage that rewrites the logits into `buffer`, unless it has nothing to do. */
function adjust(stage: Session, logits: Tensor, inputs: Record<string, Tensor> | undefined, buffer: bigint): Tensor {
  if (!inputs) return logits;
  const result = { ...logits, data: buffer };
  stage.run({ logits, ...inputs }, { result });
  return result;
}
