// Reduces min-p, top-k and top-p to one threshold for each row.
import type { v1 } from '../../../proto/contract.js';
import type { Session } from '../../ground/onnx/session.js';
import { column, int64s, type Tensor } from '../../ground/onnx/tensor.js';
import { sumRun } from './sampler-graphs.js';
import { rowList, runRows, type Stages } from './sampler-stages.js';

interface Filter {
  row: number;
  sampling: v1.Sampling;
  /** 0 if it keeps every token. */
  topK: number;
}

/** Top-p without top-k sorts this many of the best tokens, and more only for the rows that need it. */
const searchWidths = [256, 4096, Infinity];
/** About how many tokens one run sorts, over all its rows. Each takes some 50 bytes. */
const mostSorted = 2 ** 21;

const cutoffNames = ['floor', 'kept', 'edge'] as const;
type Cutoff = Record<(typeof cutoffNames)[number], number>;

/** The inverse of the temperature. It is bounded, so that it never turns a difference of 0 or infinity into NaN. */
export function coldness({ temperature }: v1.Sampling): number {
  return temperature ? Math.min(Math.max(1 / temperature, 1e-30), 1e30) : 1;
}

/** The least logit that each row's filters keep. Rows that do not filter cost nothing. */
export function thresholds(stages: Stages, logits: Tensor, rows: { sampling: v1.Sampling }[]): number[] {
  const vocabSize = logits.shape[1] as number;
  const result = rows.map(() => -Infinity);

  /** Sets the thresholds from the `k` best tokens, and returns the filters that keep all of those. */
  const cut = (stage: Session, filters: Filter[], k: number): Filter[] => {
    const found = cutoffs(stage, logits, filters, k);
    return filters.filter(({ row, sampling }, at) => {
      const { floor, kept, edge } = found[at] as Cutoff;
      result[row] = sampling.topP < 1 ? Math.max(floor, edge) : floor;
      return kept === k && edge >= floor && k < vocabSize;
    });
  };

  const filters = rows
    .map(({ sampling }, row) => ({ row, sampling, topK: sampling.topK < vocabSize ? sampling.topK : 0 }))
    .filter(({ sampling, topK }) => sampling.temperature > 0 && (topK || sampling.topP < 1 || sampling.minP > 0));
  const unbounded = ({ sampling, topK }: Filter) => sampling.topP < 1 && !topK;
  const bounded = filters.filter((filter) => !unbounded(filter));
  cut(stages.cutoff, bounded, Math.max(1, ...bounded.map(({ topK }) => topK)));
  let open = filters.filter(unbounded);
  for (const width of searchWidths) open = cut(stages.wideCutoff, open, Math.min(width, vocabSize));
  return result;
}

/** Runs both stages at each width, for every row. */
export function runLargestCutoffs(stages: Stages, logits: Tensor, sampling: v1.Sampling): void {
  const [rows = 0, vocabSize = 0] = logits.shape;
  const filters = Array.from({ length: rows }, (_, row) => ({ row, sampling, topK: 0 }));
  for (const k of [vocabSize, Math.ceil(mostSorted / rows), ...searchWidths.slice(0, -1)]) {
    const most = filters.slice(0, Math.ceil(mostSorted / k));
    for (const stage of [stages.cutoff, stages.wideCutoff]) cutoffs(stage, logits, most, Math.min(k, vocabSize));
  }
}

function cutoffs(stage: Session, logits: Tensor, filters: Filter[], k: number): Cutoff[] {
  const found: Cutoff[] = [];
  while (found.length < filters.length) {
    const some = filters.slice(found.length, found.length + Math.ceil(mostSorted / k));
    const { floor, kept, edge } = runRows(stage, { logits, ...cutoffInputs(some, k) }, some.length, cutoffNames);
    for (const at of some.keys()) found.push({ floor: floor[at], kept: kept[at], edge: edge[at] } as Cutoff);
  }
  return found;
}

function cutoffInputs(filters: Filter[], k: number): Record<string, Tensor> {
  const lastKept = filters.map(({ topK }) => Math.max(topK - 1, 0));
  return {
    rows: rowList(filters),
    k: int64s([k]),
    padding: int64s([0, 0, 0, Math.ceil(k / sumRun) * sumRun - k]),
    coldness: column(filters.map(({ sampling }) => coldness(sampling))),
    min_p_gap: column(filters.map(({ sampling }) => Math.log(sampling.minP) / coldness(sampling))),
    top_k_at: int64s(lastKept, [filters.length, 1]),
    top_k_gap: column(filters.map(({ topK }) => (topK ? 0 : -Infinity))),
    top_p: column(filters.map(({ sampling }) => sampling.topP)),
  };
}
