// Reduces min-p, top-k and top-p to one threshold for each row, and lists what they keep where that is asked for.
import { wants } from '../../../proto/columns.js';
import type { v1 } from '../../../proto/contract.js';
import { column, hostTensor, int64s, type Tensor } from '../../ground/onnx/tensor.js';
import { sumRun, topKPadding } from './sampler-graphs.js';
import { rowList, runRows, type Stages } from './sampler-stages.js';

interface Filter {
  row: number;
  sampling: v1.Sampling;
  /** 0 if it keeps every token. */
  topK: number;
}

/** The tokens that a row's filters keep, best first. */
export interface Support {
  ids: Uint32Array;
  logits: Float32Array;
  /** The threshold would keep more than top-k, as the last of these ties with others. */
  tied: boolean;
}

/** Top-p without top-k sorts this many of the best tokens, and more only for the rows that need it. */
const searchWidths = [256, 4096, Infinity];
/** About how many tokens one run sorts, over all its rows. Each takes some 50 bytes. */
const mostSorted = 2 ** 21;

const cutoffNames = ['floor', 'kept', 'edge'] as const;
/** A listing stage also gives the best logits, and their IDs as pairs of words. */
type Cutoff = Record<(typeof cutoffNames)[number], number> & { best?: { values: Float32Array; words: Uint32Array } };
type CutoffStage = 'cutoff' | 'listingCutoff' | 'wideCutoff';

/** The inverse of the temperature. It is bounded, so that it never turns a difference of 0 or infinity into NaN. */
export function coldness({ temperature }: v1.Sampling): number {
  return temperature ? Math.min(Math.max(1 / temperature, 1e-30), 1e30) : 1;
}

/**
 * The least logit that each row's filters keep, and the support of those that want their sampling mask. Rows that do
 * neither cost nothing.
 */
export function applyFilters(stages: Stages, logits: Tensor, rows: { sampling: v1.Sampling }[]) {
  const vocabSize = logits.shape[1] as number;
  const thresholds = rows.map(() => -Infinity);
  const supports: (Support | undefined)[] = [];

  /** Sets the thresholds from the `k` best tokens, and returns the filters that keep all of those. */
  const cut = (stage: CutoffStage, filters: Filter[], k: number): Filter[] => {
    const found = cutoffs(stages, stage, logits, filters, k);
    return filters.filter(({ row, sampling, topK }, at) => {
      const { floor, kept, edge, best } = found[at] as Cutoff;
      const threshold = sampling.topP < 1 ? Math.max(floor, edge) : floor;
      thresholds[row] = threshold;
      if (best) supports[row] = supportOf(best, threshold, topK || vocabSize);
      return kept === k && edge >= floor && k < vocabSize;
    });
  };

  const drawing = rows
    .map(({ sampling }, row) => ({ row, sampling, topK: sampling.topK < vocabSize ? sampling.topK : 0 }))
    .filter(({ sampling }) => sampling.temperature > 0);
  const listing = drawing.filter(({ sampling }) => wants(sampling, 'sampling_mask'));
  for (const topK of new Set(listing.map(({ topK }) => topK))) {
    // One more token shows a tie at the edge.
    cut(
      'listingCutoff',
      listing.filter((filter) => filter.topK === topK),
      topK ? topK + 1 : vocabSize,
    );
  }

  const filters = drawing.filter(
    ({ row, sampling, topK }) => !supports[row] && (topK || sampling.topP < 1 || sampling.minP > 0),
  );
  const unbounded = ({ sampling, topK }: Filter) => sampling.topP < 1 && !topK;
  const bounded = filters.filter((filter) => !unbounded(filter));
  cut('cutoff', bounded, Math.max(1, ...bounded.map(({ topK }) => topK)));
  let open = filters.filter(unbounded);
  for (const width of searchWidths) open = cut('wideCutoff', open, Math.min(width, vocabSize));
  return { thresholds, supports };
}

function supportOf({ values, words }: NonNullable<Cutoff['best']>, threshold: number, most: number): Support {
  let count = 0;
  while (count < values.length && (values[count] as number) >= threshold && (values[count] as number) > topKPadding)
    count++;
  const ids = new Uint32Array(Math.min(count, most));
  for (let at = 0; at < ids.length; at++) ids[at] = words[2 * at] as number;
  return { ids, logits: values.subarray(0, ids.length), tied: count > most };
}

/** Runs each stage at each width, for every row. */
export function runLargestCutoffs(stages: Stages, logits: Tensor, sampling: v1.Sampling): void {
  const [rows = 0, vocabSize = 0] = logits.shape;
  const filters = Array.from({ length: rows }, (_, row) => ({ row, sampling, topK: 0 }));
  for (const k of [vocabSize, Math.ceil(mostSorted / rows), ...searchWidths.slice(0, -1)]) {
    const most = filters.slice(0, Math.ceil(mostSorted / k));
    for (const stage of ['cutoff', 'listingCutoff', 'wideCutoff'] as const) {
      cutoffs(stages, stage, logits, most, Math.min(k, vocabSize));
    }
  }
}

function cutoffs(stages: Stages, stage: CutoffStage, logits: Tensor, filters: Filter[], k: number): Cutoff[] {
  const found: Cutoff[] = [];
  while (found.length < filters.length) {
    const some = filters.slice(found.length, found.length + Math.ceil(mostSorted / k));
    const shape = [some.length, k];
    const lists =
      stage === 'listingCutoff'
        ? {
            values: hostTensor(new Float32Array(some.length * k), shape),
            ids: hostTensor(new BigInt64Array(some.length * k), shape),
          }
        : undefined;
    const inputs = { logits, ...cutoffInputs(some, k) };
    const { floor, kept, edge } = runRows(stages[stage], inputs, some.length, cutoffNames, lists);
    for (const at of some.keys()) {
      const best = lists && {
        values: lists.values.data.subarray(at * k, (at + 1) * k),
        words: new Uint32Array(lists.ids.data.buffer, lists.ids.data.byteOffset + 8 * at * k, 2 * k),
      };
      found.push({ floor: floor[at], kept: kept[at], edge: edge[at], best } as Cutoff);
    }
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
