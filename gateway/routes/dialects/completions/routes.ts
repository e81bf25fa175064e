import type { FastifyReply } from 'fastify';
import { z } from 'zod';
import type { PromptPath } from '../../../conversations/token-turns.js';
import { countCodePoints } from '../../../generation/code-points.js';
import { type Delta, textOf } from '../../../generation/cursor.js';
import type { Generation } from '../../../generation/generation.js';
import { checkSharedSettings } from '../../../generation/pipeline.js';
import type { PromptRecord } from '../../../generation/prompt-record.js';
import { asksForTokenIds } from '../../../generation/settings/defaults.js';
import {
  choicesField,
  isTokenIds,
  samplingFields,
  tokenIdsField,
  topLogprobsField,
} from '../../../generation/settings/fields.js';
import { withRoutesByFlag } from '../../../generation/settings/replay.js';
import { requestedGrammar, structuredOutputFields } from '../../../generation/settings/structured-output.js';
import { limits } from '../../../ground/limits.js';
import { nextSlice } from '../../../ground/time-slices.js';
import { unsupported } from '../../../ground/validation.js';
import { clientFields, Envelope, streamOptionsField, usageOf } from '../../formats/envelope.js';
import { headerFields } from '../../formats/header-fields.js';
import { imageDataField, placeImageData } from '../../formats/image-fields.js';
import { type Echo, LogprobsFormat } from '../../formats/logprobs.js';
import { metaInfo } from '../../formats/meta-info.js';
import { sglangMode, vllmMode } from '../../formats/replay-data.js';
import { completionReply } from '../../formats/reply-schemas.js';
import { stopFields, TokenFields, tokenFlagFields } from '../../formats/token-fields.js';
import { callerOf, requestFields, requestIdOf } from '../../http/caller.js';
import { deliver, wholeChoices } from '../../http/delivery.js';
import type { HttpServer } from '../../http/server.js';
import { turnOf, withSessionUrl } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';

const onePrompt = z.union([z.string(), tokenIdsField]);

const completionRequest = z.object({
  prompt: z.union([onePrompt, z.array(onePrompt).max(limits.prompts)], 'expected text, token IDs, or a list of either'),
  image_data: imageDataField,
  n: choicesField.optional(),
  echo: z.boolean().optional(),
  logprobs: z.union([topLogprobsField, z.boolean()], 'expected an integer of at least 0').optional(),
  add_special_tokens: z.boolean().optional(),
  stream_options: streamOptionsField,
  return_meta_info: z.boolean().optional(),
  return_weight_versions: z.boolean().optional(),
  suffix: unsupported(),
  prompt_embeds: unsupported(),
  ...requestFields,
  ...samplingFields,
  ...structuredOutputFields,
  ...tokenFlagFields,
  ...clientFields,
});

type CompletionRequest = z.infer<typeof completionRequest>;

export function addCompletionRoutes(server: HttpServer, context: DialectContext): void {
  const schema = { summary: 'Continue prompts', body: completionRequest, response: { 200: completionReply } };
  for (const url of withSessionUrl('/v1/completions')) {
    server.post(url, { schema, ...headerFields }, (request, reply) =>
      context.tokenTurns.serve(turnOf(request, 'completions'), (path) => complete(context, path, request.body, reply)),
    );
  }
}

async function complete(context: DialectContext, path: PromptPath, body: CompletionRequest, reply: FastifyReply) {
  const { document } = reply.request;
  const model = await context.model(path.pinnedModel ?? body.model);
  const name = model.resolveName(path.pinnedModel ?? body.model);
  const given = typeof body.prompt === 'string' || isTokenIds(body.prompt) ? [body.prompt] : body.prompt;
  checkSharedSettings(body, given.length);
  const batch = await model.encodeBatch(given, 'prompt', {
    addSpecialTokens: body.add_special_tokens,
    room: model.roomFor(body),
  });
  const logprobs = typeof body.logprobs === 'boolean' ? (body.logprobs ? 0 : undefined) : body.logprobs;
  const requestId = requestIdOf(reply.request, body);
  const defaults = model.defaultsFor({ rollout: path.inSession || asksForTokenIds(body) });
  // Only trainers ask in these ways.
  if (body.return_meta_info) body.logprobs_mode ??= sglangMode(body);
  if (body.return_tokens_as_token_ids) body.logprobs_mode ??= vllmMode(body);
  const placed = await placeImageData(model, batch, body.image_data, 'prompt', reply.request.loan);
  await path.open(model, placed, 'prompt');
  const expanded = placed.map(({ ids }) => ids);
  const prompts = path.resolve(model, expanded, withRoutesByFlag(model, body), {
    images: placed.map(({ images }) => images),
    requestId,
    name,
    defaults: { ...defaults, max_tokens: defaults.max_tokens ?? 16 },
    n: body.n,
    logprobs,
    scoring:
      body.echo && logprobs !== undefined ? { from: 1, top: Math.max(logprobs, body.prompt_logprobs ?? 0) } : undefined,
    grammar: requestedGrammar(body, document),
  });
  const echoes = await Promise.all(
    (body.echo ? prompts : []).map(async ({ ids }, index) => {
      const sent = given[index];
      const text = typeof sent === 'string' && ids === batch[index] ? sent : await model.tokenizer.decode(ids, false);
      return { text, codePoints: countCodePoints(text) };
    }),
  );

  if (prompts.length > 1) await nextSlice();
  const started = await path.start(callerOf(reply, body), model, prompts);
  const { generation, session } = started;
  const tokens = new TokenFields(generation, body, context.spellings);
  const envelope = new Envelope({
    id: body.rid || `cmpl-${requestId}`,
    object: 'text_completion',
    model: name,
    streamOptions: body.stream_options,
    tokens,
    usage: () => usageOf(generation),
  });
  const choice = choiceBuilder(
    generation,
    body,
    tokens,
    new Map(generation.inputs.map((input, index) => [input, echoes[index]])),
  );
  let chunks = 0;
  const view = {
    whole: () => envelope.whole(wholeChoices(generation, choice), { session }),
    frames: (delta: Delta) => envelope.chunk(choice(delta), session && chunks++ === 0 ? { session } : undefined),
    close: () => envelope.closing(),
  };
  return deliver(reply, started, view, context.stallMs);
}

function choiceBuilder(
  generation: Generation,
  body: CompletionRequest,
  tokens: TokenFields,
  echoes: Map<PromptRecord, Echo | undefined>,
) {
  const { vocabulary } = generation.model.tokenizer;
  const format = new LogprobsFormat(vocabulary, body.return_tokens_as_token_ids);
  return (delta: Delta) => {
    const { record, finish } = delta;
    const first = delta.start === 0;
    const echoed = echoes.get(record.input);
    return {
      index: record.index,
      text: (first ? (echoed?.text ?? '') : '') + textOf(delta),
      logprobs: record.prompt.logprobs === undefined ? null : format.lists(delta, echoed),
      finish_reason: finish?.reason ?? null,
      ...stopFields(delta, generation),
      ...tokens.output(delta),
      prompt_token_ids: first ? tokens.choicePrompt(record, true) : undefined,
      prompt_logprobs: first ? format.prompt(record.input, body.prompt_logprobs) : undefined,
      meta_info: finish && body.return_meta_info ? metaInfo({ ...delta, start: 0 }) : undefined,
    };
  };
}
