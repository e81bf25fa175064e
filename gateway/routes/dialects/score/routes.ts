// Scores token sequences, as a teacher does for its student.
import { z } from 'zod';
import type { Column } from '../../../../proto/columns.js';
import type { Numbers } from '../../../../proto/npy.js';
import type { Model } from '../../../generation/model.js';
import { resolvePrompts } from '../../../generation/pipeline.js';
import type { Prompt, PromptRecord } from '../../../generation/prompt-record.js';
import { samplingFields, tokenIdsField, topLogprobsField } from '../../../generation/settings/fields.js';
import { guardFields, guardOf } from '../../../generation/settings/guard.js';
import { ApiError, invalid } from '../../../ground/errors.js';
import { packedArray } from '../../../ground/json/packed-arrays.js';
import { LazyList } from '../../../ground/json/stringify.js';
import { limits } from '../../../ground/limits.js';
import { nextSlice } from '../../../ground/time-slices.js';
import { unsupported } from '../../../ground/validation.js';
import { usageOf } from '../../formats/envelope.js';
import { headerFields } from '../../formats/header-fields.js';
import { imageDataField, placeImageData } from '../../formats/image-fields.js';
import { callerOf, requestFields, requestIdOf } from '../../http/caller.js';
import { deliver } from '../../http/delivery.js';
import type { HttpServer } from '../../http/server.js';
import type { DialectContext } from '../context.js';
import { Candidates, candidatesField, widthOf } from './candidates.js';

const startField = z.int().min(1, "must be at least 1, since a sequence's first token has no logprob");

const scoreRequest = z.object({
  ...requestFields,
  sequences: z.array(tokenIdsField).min(1).max(limits.prompts),
  start: z
    .union([startField, z.array(startField)])
    .optional()
    .describe('The first position to score: one for all sequences, or one for each'),
  image_data: imageDataField,
  top_k: topLogprobsField.optional(),
  candidates: z.array(candidatesField).optional(),
  lora_path: samplingFields.lora_path,
  priority: samplingFields.priority,
  cache_salt: samplingFields.cache_salt,
  ...guardFields,
  temperature: unsupported(1),
  stream: z.literal(false, 'is not supported').optional(),
});

type ScoreRequest = z.infer<typeof scoreRequest>;

export function addScoreRoutes(server: HttpServer, context: DialectContext): void {
  const schema = { summary: 'Score token sequences, with the likeliest or given tokens', body: scoreRequest };
  server.post('/score', { schema, ...headerFields }, async ({ body }, reply) => {
    const model = await context.model(body.model);
    const name = model.resolveName(body.model);
    const starts = checkedStarts(body, model);
    const { lora_path, priority, cache_salt } = body;
    const fields = { max_tokens: 0, lora_path, priority, cache_salt, ...guardOf(body) };
    const options = { name, requestId: requestIdOf(reply.request, body), defaults: {} };
    const prompts: Prompt[] = [];
    const candidates: (Candidates | undefined)[] = [];
    const sequences = await model.encodeBatch(body.sequences, 'sequences', {});
    for (const [index, { ids, images }] of (
      await placeImageData(model, sequences, body.image_data, 'sequences', reply.request.loan)
    ).entries()) {
      // Its start and its candidates count positions.
      if (ids.length !== sequences[index]?.length)
        throw invalid(`sequences[${index}]`, "must have all of its images' tokens");
      const from = starts[index] as number;
      const given = body.candidates?.[index];
      const param = `candidates[${index}]`;
      const rows = given && new Candidates(given, ids.length - from, param);
      model.tokenizer.check(rows?.ids ?? [], param);
      candidates.push(rows);
      const scoring = { from, top: body.top_k ?? 0, candidates: rows };
      prompts.push(...resolvePrompts(model, [ids], fields, { ...options, scoring, images: [images] }));
      if (rows || index % 64 === 63) await nextSlice();
    }

    const generation = context.pipeline.start(callerOf(reply, body), model, prompts);
    const whole = () => {
      if (generation.records.some(({ finish }) => finish?.reason === 'abort'))
        throw new ApiError('conflict', 'Scoring was aborted.', null, 'aborted');
      const scores = new LazyList(generation.inputs, (input, index) => resultOf(input, candidates[index]));
      return { model: name, scores, usage: usageOf(generation) };
    };
    return deliver(reply, { generation }, { whole, frames: () => '' }, context.stallMs);
  });
}

/** Each sequence's start. All that decides the request's size is checked here, before any of it is unpacked. */
function checkedStarts({ sequences, start = 1, top_k = 0, candidates }: ScoreRequest, model: Model): number[] {
  for (const [param, list] of Object.entries({ start, candidates })) {
    if (Array.isArray(list) && list.length !== sequences.length)
      throw invalid(param, `has ${list.length} items for ${sequences.length} sequences`);
  }
  let entries = 0;
  const starts = sequences.map(({ length }, index) => {
    const from = Array.isArray(start) ? (start[index] as number) : start;
    if (length === 0) throw invalid(`sequences[${index}]`, 'has no tokens');
    if (from > length) throw invalid('start', `${from} is past the ${length} tokens of sequences[${index}]`);
    const width = widthOf(candidates?.[index] ?? []);
    for (const [param, count] of Object.entries({ top_k, [`candidates[${index}]`]: width })) {
      if (count > model.maxLogprobs)
        throw invalid(param, `${count} tokens a position exceed the limit of ${model.maxLogprobs} (--max-logprobs)`);
    }
    entries += (length - from) * (top_k + width);
    return from;
  });
  if (entries <= limits.scoredEntries) return starts;
  const problem = `their top tokens and candidates come to ${entries}, past the limit of ${limits.scoredEntries}`;
  throw invalid('sequences', `${problem}. Split the request`);
}

function resultOf({ prompt, scores, scoredBy }: PromptRecord, candidates: Candidates | undefined) {
  if (!prompt.scoring || !scores) throw new Error('A worker finished a sequence without its scores');
  const { from, top } = prompt.scoring;
  const { columns, length } = scores;
  const filled = (rows: Numbers, column: Column) => {
    for (let row = 0; row < length; row++) rows.set(column.row(from + row).subarray(0, top), row * top);
    return packedArray([rows], [length, top], rows instanceof Int32Array ? 'int32' : 'float32');
  };
  const topIds = columns.get('top_ids');
  const topLogprobs = columns.get('top_logprobs');
  const given = columns.get('given_logprobs')?.values() ?? [];
  return {
    ...scoredBy,
    start: from,
    logprobs: packedArray([(columns.get('logprobs') as Column).values()], [length], 'float32'),
    top_ids: topIds && filled(new Int32Array(length * top).fill(-1), topIds),
    top_logprobs: topLogprobs && filled(new Float32Array(length * top).fill(-Infinity), topLogprobs),
    candidate_logprobs:
      candidates && packedArray([candidates.withoutPadding(given)], [length, candidates.width], 'float32'),
  };
}
