// SGLang's token-level route.

import type { FastifyReply } from 'fastify';
import { z } from 'zod';
import { afterReasoning } from '../../../conversations/assistant/output-plan.js';
import type { PromptPath } from '../../../conversations/token-turns.js';
import { type Delta, textOf, wholeDelta } from '../../../generation/cursor.js';
import { checkSharedSettings } from '../../../generation/pipeline.js';
import {
  choicesField,
  countField,
  isTokenIds,
  nameField,
  type SamplingFields,
  samplingFields,
  seedField,
  tokenIdsField,
  topLogprobsField,
} from '../../../generation/settings/fields.js';
import { guardFields, guardOf } from '../../../generation/settings/guard.js';
import { refusedFields } from '../../../generation/settings/refused-fields.js';
import { replayFields, replayFieldsOf } from '../../../generation/settings/replay-fields.js';
import { requestedGrammar, structuredOutputFields } from '../../../generation/settings/structured-output.js';
import type { TokenRecord } from '../../../generation/token-record.js';
import { ApiError, invalid } from '../../../ground/errors.js';
import { limits } from '../../../ground/limits.js';
import { nextSlice } from '../../../ground/time-slices.js';
import { unsupported } from '../../../ground/validation.js';
import { headerFields } from '../../formats/header-fields.js';
import { imageDataField, placeImageData } from '../../formats/image-fields.js';
import { metaInfo } from '../../formats/meta-info.js';
import { sglangMode } from '../../formats/replay-data.js';
import { callerOf, requestFields, requestIdOf } from '../../http/caller.js';
import { deliver, wholeChoices } from '../../http/delivery.js';
import { frame } from '../../http/event-stream.js';
import type { HttpServer } from '../../http/server.js';
import { turnOf, withSessionUrl } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';

/** One value for the whole batch, or one for each prompt. */
const perPrompt = <Item extends z.ZodType>(item: Item) =>
  z.union([item, z.array(item).min(1).max(limits.prompts)]).optional();

const samplingParams = z.object({
  max_new_tokens: countField.optional(),
  min_new_tokens: countField.optional(),
  sampling_seed: seedField.optional(),
  n: choicesField.optional(),
  ...samplingFields,
  prompt_logprobs: z.never('use return_logprob and logprob_start_len on this route').optional(),
  ...structuredOutputFields,
});

const generateRequest = z.object({
  ...requestFields,
  text: perPrompt(z.string()),
  input_ids: perPrompt(tokenIdsField),
  sampling_params: perPrompt(samplingParams),
  rid: perPrompt(nameField),
  return_logprob: perPrompt(z.boolean()),
  logprob_start_len: perPrompt(z.int().min(-1)),
  top_logprobs_num: perPrompt(topLogprobsField),
  token_ids_logprob: perPrompt(tokenIdsField),
  lora_path: perPrompt(nameField.nullable()),
  return_text_in_logprobs: z.boolean().optional(),
  return_prompt_token_ids: z.boolean().optional(),
  priority: samplingFields.priority,
  cache_salt: samplingFields.cache_salt,
  extra_key: samplingFields.extra_key,
  max_thinking_tokens: samplingFields.max_thinking_tokens,
  require_reasoning: z.boolean().optional().describe('A grammar holds only after </think>'),
  ...guardFields,
  ...replayFields,
  return_sampling_mask: perPrompt(z.boolean()),
  audio_data: unsupported(),
  bidir_prefix_len: unsupported(-1),
  decision_layout: unsupported(),
  image_data: imageDataField,
  image_max_dynamic_patch: unsupported(),
  images_config: unsupported(),
  input_embeds: unsupported(),
  lora_id: unsupported(),
  max_dynamic_patch: unsupported(),
  min_dynamic_patch: unsupported(),
  multi_item_delimiter_indices: unsupported(),
  positional_embed_overrides: unsupported(),
  return_bytes: unsupported(),
  return_entropy: unsupported(),
  return_indexer_topk: unsupported(),
  token_ids_logprob_rows: unsupported(),
  token_indices_to_pool: unsupported(),
  video_data: unsupported(),
  ...refusedFields,
});

const defaultBudget = 128;

export function addSglangRoutes(server: HttpServer, context: DialectContext): void {
  const schema = { summary: "SGLang's token-level generation", body: generateRequest };
  for (const url of withSessionUrl('/generate')) {
    server.post(url, { schema, ...headerFields }, (request, reply) =>
      context.tokenTurns.serve(turnOf(request, 'generate'), (path) => generate(context, path, request.body, reply)),
    );
  }
}

async function generate(
  context: DialectContext,
  path: PromptPath,
  body: z.infer<typeof generateRequest>,
  reply: FastifyReply,
) {
  const { document } = reply.request;
  const named = path.pinnedModel ?? body.model;
  // SGLang has no such field here, so a name that can mean nothing else is ignored.
  const model = await context.model(named, path.pinnedModel ? undefined : 'if sole');
  const param = body.input_ids ? 'input_ids' : 'text';
  const input = body[param];
  if (input === undefined || (body.input_ids && body.text !== undefined)) {
    throw new ApiError('invalid', 'Send exactly one of text and input_ids');
  }
  const single = typeof input === 'string' || isTokenIds(input);
  const given = single ? [input] : input;
  const pick = <Value>(name: string, value: Value | Value[], index: number): Value => {
    if (!Array.isArray(value)) return value;
    if (value.length !== given.length) throw invalid(name, `has ${value.length} items for ${given.length} prompts`);
    return value[index] as Value;
  };

  if (!Array.isArray(body.sampling_params)) checkSharedSettings(body.sampling_params ?? {}, given.length);
  const scored = body.token_ids_logprob;
  checkSharedSettings({ logprob_token_ids: isTokenIds(scored) ? scored : [] }, given.length);
  const batch = await model.encodeBatch(given, param, {
    room: Math.max(...[body.sampling_params ?? {}].flat().map((params) => model.roomFor(params))),
  });
  const defaults = model.defaultsFor({ rollout: true });
  const postpone = await afterReasoning(model, Boolean(body.require_reasoning));
  const placed = await placeImageData(model, batch, body.image_data, param, reply.request.loan);
  await path.open(model, placed, param);
  const prompts = placed.flatMap(({ ids, images }, index) => {
    const params = pick('sampling_params', body.sampling_params, index) ?? {};
    const place = Array.isArray(body.sampling_params) ? ['sampling_params', index] : ['sampling_params'];
    const logprobs = pick('return_logprob', body.return_logprob, index)
      ? (pick('top_logprobs_num', body.top_logprobs_num, index) ?? 0)
      : undefined;
    const scoresAfter = pick('logprob_start_len', body.logprob_start_len, index) ?? -1;
    const fields: SamplingFields = {
      priority: body.priority,
      cache_salt: body.cache_salt,
      extra_key: body.extra_key,
      max_thinking_tokens: body.max_thinking_tokens,
      lora_path: pick('lora_path', body.lora_path, index) ?? undefined,
      logprobs_mode: sglangMode(params),
      ...replayFieldsOf(body),
      ...guardOf(body),
      return_sampling_mask: pick('return_sampling_mask', body.return_sampling_mask, index),
      ...params,
      max_tokens: params.max_new_tokens ?? params.max_tokens,
      min_tokens: params.min_new_tokens ?? params.min_tokens,
      seed: params.sampling_seed ?? params.seed,
    };
    // Here alone null differs from absent: SGLang reads it as "to the context's end".
    const unbounded = document.at([...place, 'max_new_tokens']) === null;
    return path.resolve(model, [ids], fields, {
      requestId: requestIdOf(reply.request, { ...body, rid: pick('rid', body.rid, index) }),
      name: model.adapters().find((name) => name === named),
      given:
        logprobs === undefined ? undefined : isTokenIds(scored) ? scored : pick('token_ids_logprob', scored, index),
      defaults: { ...defaults, max_tokens: unbounded ? undefined : (defaults.max_tokens ?? defaultBudget) },
      images: [images],
      n: params.n,
      // Prompts that share a seed are still different samples.
      firstChoice: Array.isArray(body.sampling_params) ? 0 : index * (params.n ?? 1),
      logprobs,
      scoring: logprobs !== undefined && scoresAfter >= 0 ? { from: scoresAfter + 1, top: logprobs } : undefined,
      grammar: postpone(requestedGrammar(params, document, place)),
    });
  });

  if (prompts.length > 1) await nextSlice();
  const started = await path.start(callerOf(reply, body), model, prompts);
  const { generation, session } = started;
  const many = !single || generation.records.length > 1;
  const result = (delta: Delta, index?: number) => ({
    text: textOf(delta),
    output_ids: delta.record.ids.slice(delta.start, delta.end),
    prompt_token_ids: body.return_prompt_token_ids && delta.start === 0 ? delta.record.prompt.ids : undefined,
    meta_info: metaInfo(delta, body.return_text_in_logprobs ? model.tokenizer.vocabulary : undefined),
    index,
    session: delta.start === 0 ? session : undefined,
  });
  const view = {
    whole: () => (many ? wholeChoices(generation, result) : result(wholeDelta(generation.records[0] as TokenRecord))),
    cumulative: !context.incrementalGenerate,
    frames: (delta: Delta) =>
      frame(
        result(context.incrementalGenerate ? delta : { ...delta, start: 0 }, many ? delta.record.index : undefined),
      ),
  };
  return deliver(reply, started, view, context.stallMs);
}
