import { z } from 'zod';
import { type Numbers, numbersOf } from '../../proto/npy.js';

const position = z.int().nonnegative();

/** Half-open spans of positions, each with the version of the weights that sampled it. */
export const versionSpans = z.array(
  z.object({
    version: z.string(),
    adapter: z.string().optional(),
    base_version: z.string().optional(),
    context_version: z.string().optional(),
    base_context_version: z.string().optional(),
    start: position,
    end: position,
  }),
);

export const columnNames = ['logprobs', 'tempered_logprobs', 'raw_logprobs', 'sampling_logprobs'] as const;
export type ColumnName = (typeof columnNames)[number];

const routedExperts = z
  .object({ data: z.string(), shape: z.tuple([position, position, position]), dtype: z.enum(['uint8', 'uint16']) })
  .transform(({ data, shape, dtype }) => ({ shape, values: numbersOf(Buffer.from(data, 'base64'), dtype) }));

const trajectory = z
  .object({
    token_ids: z.array(position),
    loss_mask: z.array(z.number()),
    logprobs: z.array(z.number()),
    tempered_logprobs: z.array(z.number()).optional(),
    raw_logprobs: z.array(z.number()).optional(),
    sampling_logprobs: z.array(z.number()).optional(),
    sampling_mask: z.array(z.array(position)).optional(),
    routed_experts: routedExperts.optional(),
    weight_versions: versionSpans,
    images: z.array(z.object({ id: z.string(), end: position })).default([]),
    turns: z.array(
      z.object({ id: z.string(), start: position.min(1), end: position, sampling: z.record(z.string(), z.unknown()) }),
    ),
  })
  .refine(
    (it) => [it.loss_mask, ...columnNames.map((name) => it[name] ?? it.token_ids)].every(hasLength(it.token_ids)),
    'a column and token_ids differ in length',
  )
  .refine(
    ({ sampling_mask: masks, token_ids, loss_mask }) =>
      !masks || token_ids.every((id, at) => !loss_mask[at] || masks[at]?.includes(id)),
    'a token that carries a loss is not in its sampling mask',
  )
  .refine(({ routed_experts: routes, token_ids }) => {
    const [rows, layers = 0, perToken = 0] = routes?.shape ?? [];
    return !routes || (rows === token_ids.length - 1 && routes.values.length === rows * layers * perToken);
  }, 'routed_experts does not have a row for each position but the last')
  .refine(
    (it) => it.turns.every(({ start, end }) => start <= end && end <= it.token_ids.length),
    'a turn lies outside token_ids',
  )
  .refine((it) => {
    const outside = [...it.loss_mask];
    for (const { start, end } of it.turns) outside.fill(0, start, end);
    return !outside.some(Boolean);
  }, 'a token that carries a loss lies in no turn');

const hasLength = (wanted: unknown[]) => (list: unknown[]) => list.length === wanted.length;

const sessionExport = z.object({
  trajectories: z.array(trajectory),
  images: z.array(z.object({ id: z.string(), url: z.string() })).default([]),
  lost: z.boolean().default(false),
  running: position.default(0),
});

export interface RecordedSession {
  turns: RecordedTurn[];
  lost: boolean;
  /** How many requests were under way, whose turns the export lacks. */
  running: number;
}

/** One sampled turn of an export. */
export interface RecordedTurn {
  id: string;
  /** All that the model read before it. A function, so that a long session's prompts are not all held at once. */
  prompt(): number[];
  /** The data URLs of the prompt's images. */
  images: string[];
  output: number[];
  /** Those that the export has. */
  columns: Map<ColumnName, number[]>;
  masks?: number[][];
  /** The rows that the turn computed, from the position `start` on. `shape` is that of one row. */
  routes?: { start: number; shape: number[]; values: Numbers };
  /** One for each output token. */
  versions: (string | undefined)[];
  /** For each output token, whether it read keys and values of older weights than its own. */
  mixed: boolean[];
  sampling: Record<string, unknown>;
}

/** A turn that several trajectories share is taken where it carries a loss. */
export function recordedSession(exported: unknown): RecordedSession {
  const parsed = sessionExport.safeParse(exported);
  if (!parsed.success) {
    throw new Error(`This is not a session's export.\n${z.prettifyError({ issues: parsed.error.issues.slice(0, 3) })}`);
  }
  const turns = new Map<string, RecordedTurn>();
  const { trajectories, images, lost, running } = parsed.data;
  const urls = new Map(images.map(({ id, url }) => [id, url]));
  const urlOf = ({ id }: { id: string }) => {
    const url = urls.get(id);
    if (url === undefined) throw new Error(`This export lacks the image ${id}.`);
    return url;
  };
  for (const trajectory of trajectories) {
    const { token_ids, loss_mask, weight_versions } = trajectory;
    const { routed_experts: routed } = trajectory;
    const [, layers = 0, perToken = 0] = routed?.shape ?? [];
    let rowsEnd = 0;
    for (const { id, start, end, sampling } of trajectory.turns) {
      const rowsStart = rowsEnd;
      if (end > start) rowsEnd = end - 1;
      if (turns.has(id) && !loss_mask.slice(start, end).some(Boolean)) continue;
      const columns: RecordedTurn['columns'] = new Map();
      for (const name of columnNames) if (trajectory[name]) columns.set(name, trajectory[name].slice(start, end));
      const output = token_ids.slice(start, end);
      turns.set(id, {
        id,
        prompt: () => token_ids.slice(0, start),
        images: trajectory.images.filter((image) => image.end <= start).map(urlOf),
        output,
        columns,
        masks: trajectory.sampling_mask?.slice(start, end),
        routes: routed && {
          start: rowsStart,
          shape: [layers, perToken],
          values: routed.values.subarray(rowsStart * layers * perToken, rowsEnd * layers * perToken),
        },
        versions: output.map((_, index) => versionAt(weight_versions, start + index)),
        mixed: output.map((_, index) => isMixedAt(weight_versions, start + index)),
        sampling,
      });
    }
  }
  return { turns: [...turns.values()], lost, running };
}

type Spans = z.infer<typeof versionSpans>;

const spanAt = (spans: Spans, at: number) => spans.find(({ start, end }) => start <= at && at < end);

export function isMixedAt(spans: Spans, at: number): boolean {
  const span = spanAt(spans, at);
  return Boolean(span?.context_version ?? span?.base_context_version);
}

/** An adapter's is written NAME:VERSION@BASE. */
export function versionAt(spans: Spans, at: number): string | undefined {
  const span = spanAt(spans, at);
  return span?.adapter ? `${span.adapter}:${span.version}@${span.base_version}` : span?.version;
}
