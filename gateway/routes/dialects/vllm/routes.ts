// vLLM's token-level route.

import type { FastifyReply } from 'fastify';
import { z } from 'zod';
import { afterReasoning } from '../../../conversations/assistant/output-plan.js';
import type { PromptPath } from '../../../conversations/token-turns.js';
import type { Delta } from '../../../generation/cursor.js';
import type { Model } from '../../../generation/model.js';
import type { PromptRecord } from '../../../generation/prompt-record.js';
import {
  choicesField,
  type SamplingFields,
  samplingFields,
  tokenIdsField,
  topLogprobsField,
} from '../../../generation/settings/fields.js';
import { guardFields, guardOf } from '../../../generation/settings/guard.js';
import { refusedFields } from '../../../generation/settings/refused-fields.js';
import { withRoutesByFlag } from '../../../generation/settings/replay.js';
import { replayFields, replayFieldsOf } from '../../../generation/settings/replay-fields.js';
import { requestedGrammar, structuredOutputFields } from '../../../generation/settings/structured-output.js';
import { ApiError } from '../../../ground/errors.js';
import type { JsonDocument } from '../../../ground/json/document.js';
import { LazyList } from '../../../ground/json/stringify.js';
import { unsupported } from '../../../ground/validation.js';
import { version } from '../../../ground/version.js';
import { streamOptionsField, usageOf } from '../../formats/envelope.js';
import { headerFields } from '../../formats/header-fields.js';
import { contentPartsField } from '../../formats/image-fields.js';
import { LogprobsFormat, listedPairs } from '../../formats/logprobs.js';
import { maskRows, vllmMode, vllmRoutes } from '../../formats/replay-data.js';
import { stopFields } from '../../formats/token-fields.js';
import { callerOf, requestFields, requestIdOf } from '../../http/caller.js';
import { deliver, wholeChoices } from '../../http/delivery.js';
import { frame } from '../../http/event-stream.js';
import type { HttpServer } from '../../http/server.js';
import { turnOf, withSessionUrl } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';

export const generateRequest = z.object({
  token_ids: tokenIdsField,
  sampling_params: z
    .object({
      n: choicesField.optional(),
      logprobs: topLogprobsField.optional(),
      return_token_ids: z.boolean().optional(),
      ...samplingFields,
      ...structuredOutputFields,
    })
    .default({}),
  stream_options: streamOptionsField,
  return_token_ids: z.boolean().optional(),
  priority: samplingFields.priority,
  cache_salt: samplingFields.cache_salt,
  reasoning_ended: z.boolean().optional().describe('If false, a grammar holds only after </think>'),
  content_parts: contentPartsField,
  encode_media_fragment: unsupported(),
  features: unsupported(),
  output_mode: unsupported('tokens'),
  return_prompt_features: unsupported(),
  ...guardFields,
  ...replayFields,
  ...refusedFields,
  ...requestFields,
});

const VLLM_VERSION = '0.36.0';

export function addVllmRoutes(server: HttpServer, context: DialectContext): void {
  const schema = { summary: "vLLM's token-level generation", body: generateRequest };
  for (const url of withSessionUrl('/inference/v1/generate')) {
    server.post(url, { schema, ...headerFields }, ({ body, document }, reply) =>
      generateTokens(context, body, document, reply, (delta, model) => ({
        sampling_mask: maskRows(delta),
        routed_experts: vllmRoutes(delta, model, context.routesFormat),
      })),
    );
  }

  // TRL asks before it relies on sampling masks. Without the flag an error is right, as it would get none.
  const summary = 'With --return-sampling-mask: the version of vLLM that these routes follow';
  server.get('/version', { schema: { summary } }, async () => {
    const { replay } = await context.model(undefined);
    if (replay.returnSamplingMask) return { version: VLLM_VERSION, tokenwire: version };
    throw new ApiError('notFound', '/version answers only with --return-sampling-mask');
  });
}

/** vLLM's flag gives masks to every request. One that filters nothing needs none, and keeps its distribution. */
function withMaskByFlag<Fields extends SamplingFields>(model: Model, fields: Fields): Fields {
  if (!model.replay.returnSamplingMask) return fields;
  const { temperature, top_k = 0, top_p = 1, min_p = 0 } = { ...model.defaultsFor({ rollout: true }), ...fields };
  const filtered = temperature !== 0 && (top_k > 0 || top_p < 1 || min_p > 0);
  return { ...fields, return_sampling_mask: fields.return_sampling_mask ?? filtered };
}

/** Gives a choice's sampling masks and routed experts. */
type SpellReplay = (delta: Delta, model: Model) => object;

export function generateTokens(
  context: DialectContext,
  body: z.infer<typeof generateRequest>,
  document: JsonDocument,
  reply: FastifyReply,
  spellReplay: SpellReplay,
) {
  const turn = turnOf(reply.request, 'inference');
  return context.tokenTurns.serve(turn, (path) => generate(context, path, { body, document, reply }, spellReplay));
}

async function generate(
  context: DialectContext,
  path: PromptPath,
  { body, document, reply }: { body: z.infer<typeof generateRequest>; document: JsonDocument; reply: FastifyReply },
  spellReplay: SpellReplay,
) {
  const name = path.pinnedModel ?? body.model;
  const model = await context.model(name);
  const { priority, cache_salt } = body;
  const sent = { priority, cache_salt, ...replayFieldsOf(body), ...guardOf(body), ...body.sampling_params };
  const params = withRoutesByFlag(model, withMaskByFlag(model, sent));
  params.logprobs_mode ??= vllmMode(params);
  const head = {
    request_id: requestIdOf(reply.request, body),
    model: model.resolveName(name),
    created: Math.floor(Date.now() / 1000),
  };
  const postpone = await afterReasoning(model, body.reasoning_ended === false);
  const { ids, images } = await model.images.placeGiven(
    await model.encodePrompt(body.token_ids, 'token_ids'),
    await model.images.read(body.content_parts ?? [], 'content_parts', reply.request.loan),
    'token_ids',
  );
  await path.open(model, [{ ids, images }], 'token_ids');
  const prompts = path.resolve(model, [ids], params, {
    images: [images],
    requestId: head.request_id,
    name,
    defaults: model.defaultsFor({ rollout: true }),
    n: params.n,
    logprobs: params.logprobs,
    grammar: postpone(requestedGrammar(params, document, ['sampling_params'])),
  });

  const started = await path.start(callerOf(reply, body), model, prompts);
  const { generation, session } = started;
  const input = generation.inputs[0] as PromptRecord;
  const choice = (delta: Delta) => ({
    index: delta.record.index,
    token_ids: delta.record.ids.slice(delta.start, delta.end),
    logprobs: input.prompt.logprobs === undefined ? null : { content: entries(delta) },
    loss_mask: delta.record.lossMask(delta.start, delta.end),
    finish_reason: delta.finish?.reason ?? null,
    stop_reason: stopFields(delta, generation)?.stop_reason,
    weight_versions: delta.finish && delta.record.versions,
    ...spellReplay(delta, model),
  });
  const aboutPrompt = () => ({
    session,
    prompt_token_ids: body.return_token_ids || params.return_token_ids ? input.prompt.ids : undefined,
    prompt_logprobs: new LogprobsFormat(model.tokenizer.vocabulary).prompt(input, params.prompt_logprobs),
  });
  let chunks = 0;
  const view = {
    whole: () => ({
      ...head,
      choices: wholeChoices(generation, choice),
      usage: usageOf(generation),
      ...aboutPrompt(),
    }),
    frames: (delta: Delta) => {
      const usage = body.stream_options?.continuous_usage_stats ? usageOf(generation) : undefined;
      return frame({ ...head, choices: [choice(delta)], usage, ...(chunks++ === 0 && aboutPrompt()) });
    },
    close: () =>
      body.stream_options?.include_usage ? frame({ ...head, choices: [], usage: usageOf(generation) }) : '',
  };
  return deliver(reply, started, view, context.stallMs);
}

/** Clients of older vLLM read `token`, and those of newer vLLM `token_id`. */
function entries({ record, start, end }: Delta) {
  const entry = (id: number, logprob: number, rank: number | null) => ({
    token: `token_id:${id}`,
    token_id: id,
    logprob,
    rank,
  });
  return new LazyList(record.ids.slice(start, end), (id, offset) => {
    const top = listedPairs(record.prompt, record.alternatives(start + offset)).map(([other, logprob], place) =>
      entry(other, logprob, record.prompt.listsGiven ? null : place + 1),
    );
    const rank = top.find((alternative) => alternative.token_id === id)?.rank ?? null;
    return { ...entry(id, record.logprob(start + offset), rank), top_logprobs: top };
  });
}
