// A record's sampling masks and routed experts, in each trainer's spelling.
import type { Column } from '../../../proto/columns.js';
import type { Delta } from '../../generation/cursor.js';
import type { Model } from '../../generation/model.js';
import { asksForMask, type ReplayFields } from '../../generation/settings/replay-fields.js';
import type { TokenRecord } from '../../generation/token-record.js';
import { base64Json, npyJson, packedArray } from '../../ground/json/packed-arrays.js';
import { LazyList, RawJson } from '../../ground/json/stringify.js';

export const routesFormats = ['npy', 'prime-rl'] as const;
export type RoutesFormat = (typeof routesFormats)[number];

/** The logprobs that a trainer compares with its own. Those are tempered, unless it renormalises over a mask. */
export const vllmMode = (fields: ReplayFields) => (asksForMask(fields) ? 'processed' : 'tempered');

/** SGLang's masks bring their logprobs with them, and those of slime's patch do not. */
export const sglangMode = (fields: ReplayFields) => vllmMode({ custom_params: fields.custom_params });

function maskColumns({ prompt, columns }: TokenRecord) {
  const ids = columns.get('sampling_mask');
  if (!ids || !prompt.replay.returnsMask) return undefined;
  return { ids, own: columns.get('sampling_logprobs') as Column, all: columns.get('sampling_mask_logprobs') };
}

const rowsOf = (column: Column, { record, start, end }: Delta) =>
  new LazyList(record.ids.slice(start, end), (_, at) => new RawJson(`[${column.row(start + at).join()}]`));

/** The IDs that each of the delta's tokens was drawn among. */
export function maskRows(delta: Delta) {
  const mask = maskColumns(delta.record);
  return mask && rowsOf(mask.ids, delta);
}

/** They come once, with the finish. A choice that was aborted before its prompt was read has none. */
function routesOf({ record, finish }: Delta) {
  const { prompt, columns, ids } = record;
  const column = columns.get('routed_experts');
  const start = prompt.replay.returnsRoutesFrom;
  const end = prompt.ids.length + ids.length - 1;
  if (!finish || !column || start === undefined || column.end < end) return undefined;
  return { values: column.values(start, end), shape: [Math.max(end - start, 0), ...column.shape], start };
}

const largest = (values: ArrayLike<number>) => {
  let most = 0;
  for (let at = 0; at < values.length; at++) most = Math.max(most, values[at] as number);
  return most;
};

/** A .npy file as vLLM sends it, or what prime-rl's vLLM makes of that. */
export function vllmRoutes(delta: Delta, { description }: Model, format: RoutesFormat = 'npy') {
  const routes = routesOf(delta);
  if (!routes) return undefined;
  const { values, shape, start } = routes;
  const dtype = (description.routing?.experts ?? 0) > 256 ? 'uint16' : 'uint8';
  return format === 'npy' ? npyJson(values, shape, dtype) : { ...packedArray([values], shape, dtype), start };
}

/** SGLang's bare int32, and the shape that it leaves out. */
export function sglangRoutes(delta: Delta) {
  const routes = routesOf(delta);
  return (
    routes && {
      routed_experts: base64Json([routes.values], 'int32'),
      routed_experts_shape: routes.shape,
      // With this, slime appends the rows to those that it has.
      routed_experts_start_len: routes.start,
    }
  );
}

/** What SGLang has in `meta_info`, or slime's patch of it. */
export function sglangMasks(delta: Delta) {
  const { record, start, end, finish } = delta;
  const mask = maskColumns(record);
  if (!mask) return undefined;
  const { ids, own, all } = mask;
  const { asked } = record.prompt.replay;
  const slime = asked.custom_params?.return_top_p_token_ids && finish ? slimeMasks(ids) : undefined;
  if (!asked.return_sampling_mask) return slime;
  if (!asked.return_flat_raw_sampling_mask) {
    return {
      ...slime,
      output_token_sampling_mask: rowsOf(ids, delta),
      output_token_sampling_logprobs: all ? rowsOf(all, delta) : own.list(start, end),
      output_token_sampling_mask_length: end,
    };
  }
  if (!finish) return undefined;
  const arrays = [
    ['output_token_sampling_mask_flat', ids.values(), 'int32'],
    ['output_token_sampling_mask_row_lengths', Int32Array.from(ids.lengths()), 'int32'],
    ['output_token_sampling_logprobs_flat', (all ?? own).values(), 'float32'],
  ] as const;
  const flat = arrays.flatMap(([name, values, dtype]): [string, unknown][] =>
    asked.return_flat_raw_sampling_mask_b64
      ? [
          [`${name}_b64`, base64Json([values], dtype)],
          [`${name}_b64_dtype`, dtype],
        ]
      : [[name, numberList(values)]],
  );
  return { ...slime, output_token_sampling_mask_length: end, ...Object.fromEntries(flat) };
}

/** One list, which is written a run at a time. */
function numberList(values: ReturnType<Column['values']> | Int32Array) {
  const run = 4096;
  const starts = Array.from({ length: Math.ceil(values.length / run) }, (_, at) => at * run);
  return new LazyList(starts, (start) => new RawJson(values.subarray(start, start + run).join()));
}

function slimeMasks(ids: Column) {
  const offsets = new Int32Array(ids.end + 1);
  for (const [row, length] of ids.lengths().entries()) offsets[row + 1] = (offsets[row] as number) + length;
  return { top_p_token_ids: base64Json([ids.values()], 'int32'), top_p_token_offsets: base64Json([offsets], 'int32') };
}

/** For a finished choice. SkyRL takes only the narrowest type that holds the experts, and no row longer than `top_k`. */
export function skyrlReplay(delta: Delta) {
  const routes = routesOf(delta);
  const mask = maskColumns(delta.record);
  const lengths = Int32Array.from(mask?.ids.lengths() ?? []);
  return {
    routed_experts:
      routes && packedArray([routes.values], routes.shape, largest(routes.values) < 256 ? 'uint8' : 'int16'),
    rollout_sample_support: mask && {
      ...packedArray([lengths, mask.ids.values()], [lengths.length + mask.ids.size], 'int32'),
      num_rows: lengths.length,
      top_k: Math.max(delta.record.prompt.settings.top_k, largest(lengths), 1),
    },
    rollout_sample_support_logprobs: mask?.all && packedArray([mask.all.values()], [mask.all.size], 'float32'),
  };
}
