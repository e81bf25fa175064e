// Reduces min-p, top-k and top-p to one threshold for each row.
import type { v1 } from '../../proto/contract.js';
import type { Session } from '../onnx/session.js';
import { column, int64s, type Tensor } from '../onnx/tensor.js';
import { rowList, runRows, type Stages } from './sampler-stages.js';

interface Filter {
  row: number;
  sampling: v1.Sampling;
  /** 0 if it keeps every token. */
  topK: number;
}

/** Top-p without top-k sorts this many of the best tokens, and more only for the rows that need it. */
const searchWidths = [256, 4096, Infinity];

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
    if (filters.length === 0) return [];
    const read = runRows(stage, { logits, ...cutoffInputs(filters, k) }, filters.length, ['floor', 'kept', 'edge']);
    return filters.filter(({ row, sampling }, at) => {
      const { floor, kept, edge } = read(at);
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

function cutoffInputs(filters: Filter[], k: number): Record<string, Tensor> {
  const lastKept = filters.map(({ topK }) => Math.max(topK - 1, 0));
  return {
    rows: rowList(filters),
    k: int64s([k]),
    coldness: column(filters.map(({ sampling }) => coldness(sampling))),
    min_p_gap: column(filters.map(({ sampling }) => Math.log(sampling.minP) / coldness(sampling))),
    top_k_at: int64s(lastKept, [filters.length, 1]),
    top_k_gap: column(filters.map(({ topK }) => (topK ? 0 : -Infinity))),
    top_p: column(filters.map(({ sampling }) => sampling.topP)),
  };
}
