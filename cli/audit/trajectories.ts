import { z } from 'zod';

const position = z.int().nonnegative();

/** Half-open spans of positions, each with the version of the weights that sampled it. */
export const versionSpans = z.array(
  z.object({
    version: z.string(),
    adapter: z.string().optional(),
    base_version: z.string().optional(),
    start: position,
    end: position,
  }),
);

const trajectory = z
  .object({
    token_ids: z.array(position),
    loss_mask: z.array(z.number()),
    logprobs: z.array(z.number()),
    weight_versions: versionSpans,
    turns: z.array(
      z.object({ id: z.string(), start: position.min(1), end: position, sampling: z.record(z.string(), z.unknown()) }),
    ),
  })
  .refine((it) => it.logprobs.length === it.token_ids.length, 'logprobs and token_ids differ in length')
  .refine(
    (it) => it.turns.every(({ start, end }) => start <= end && end <= it.token_ids.length),
    'a turn lies outside token_ids',
  );

const sessionExport = z.object({ trajectories: z.array(trajectory), lost: z.boolean().optional() });

/** Whether the store has evicted some of the session. */
export const isLost = (exported: unknown) => sessionExport.safeParse(exported).data?.lost ?? false;

/** One sampled turn of an export. */
export interface RecordedTurn {
  id: string;
  /** All that the model read before it. A function, so that a long session's prompts are not all held at once. */
  prompt(): number[];
  output: number[];
  logprobs: number[];
  /** One for each output token. */
  versions: (string | undefined)[];
  sampling: Record<string, unknown>;
}

/** The turns of a session's export. One that several trajectories share is taken where its loss mask is 1. */
export function recordedTurns(exported: unknown): RecordedTurn[] {
  const parsed = sessionExport.safeParse(exported);
  if (!parsed.success) {
    throw new Error(`This is not a session's export.\n${z.prettifyError({ issues: parsed.error.issues.slice(0, 3) })}`);
  }
  const turns = new Map<string, RecordedTurn>();
  for (const { token_ids, loss_mask, logprobs, weight_versions, turns: spans } of parsed.data.trajectories) {
    for (const { id, start, end, sampling } of spans) {
      if (turns.has(id) && !loss_mask[start]) continue;
      const output = token_ids.slice(start, end);
      turns.set(id, {
        id,
        prompt: () => token_ids.slice(0, start),
        output,
        logprobs: logprobs.slice(start, end),
        versions: output.map((_, index) => versionAt(weight_versions, start + index)),
        sampling,
      });
    }
  }
  return [...turns.values()];
}

/** An adapter's is written NAME:VERSION@BASE. */
export function versionAt(spans: z.infer<typeof versionSpans>, at: number): string | undefined {
  const span = spans.find(({ start, end }) => start <= at && at < end);
  return span?.adapter ? `${span.adapter}:${span.version}@${span.base_version}` : span?.version;
}
