import { z } from 'zod';
import { countCodePoints } from '../generation/code-points.js';
import { type Delta, textOf } from '../generation/cursor.js';
import type { Generation } from '../generation/generation.js';
import { checkSharedSettings, requestFields, requestIdOf, resolvePrompts } from '../generation/pipeline.js';
import type { PromptRecord } from '../generation/prompt-record.js';
import type { HttpServer } from '../http/server.js';
import { unsupported } from '../http/validation.js';
import { limits } from '../limits.js';
import { isTokenIds, tokenIdsField } from '../model/tokenizer.js';
import { choicesField, samplingFields, topLogprobsField } from '../sampling/fields.js';
import { requestedGrammar, structuredOutputFields } from '../sampling/structured-output.js';
import type { DialectContext } from './context.js';
import { deliver, wholeChoices } from './delivery.js';
import { clientFields, Envelope, streamOptionsField, usageOf } from './envelope.js';
import { type Echo, LogprobsFormat } from './logprobs.js';
import { completionReply } from './reply-schemas.js';
import { metaInfo } from './sglang/meta-info.js';
import { stopFields, TokenFields, tokenFlagFields } from './token-fields.js';

const onePrompt = z.union([z.string(), tokenIdsField]);

const completionRequest = z.object({
  prompt: z.union([onePrompt, z.array(onePrompt).max(limits.prompts)], 'expected text, token IDs, or a list of either'),
  n: choicesField.optional(),
  echo: z.boolean().optional(),
  logprobs: z.union([topLogprobsField, z.boolean()], `expected an integer from 0 to ${limits.topLogprobs}`).optional(),
  add_special_tokens: z.boolean().optional(),
  stream_options: streamOptionsField,
  return_meta_info: z.boolean().optional(),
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
  server.post('/v1/completions', { schema }, async ({ body, document }, reply) => {
    const model = await context.model();
    const name = model.resolveName(body.model);
    const given = typeof body.prompt === 'string' || isTokenIds(body.prompt) ? [body.prompt] : body.prompt;
    checkSharedSettings(body, given.length);
    const batch = await Promise.all(
      given.map((prompt) => model.encodePrompt(prompt, 'prompt', body.add_special_tokens)),
    );
    const logprobs = typeof body.logprobs === 'boolean' ? (body.logprobs ? 0 : undefined) : body.logprobs;
    const requestId = requestIdOf(reply, body);
    const prompts = resolvePrompts(model, batch, body, {
      requestId,
      defaults: { ...model.defaults, max_tokens: model.defaults.max_tokens ?? 16 },
      n: body.n,
      logprobs,
      scoring:
        body.echo && logprobs !== undefined
          ? { from: 1, top: Math.max(logprobs, body.prompt_logprobs ?? 0) }
          : undefined,
      grammar: requestedGrammar(body, document),
    });
    const echoes = await Promise.all(
      (body.echo ? prompts : []).map(async ({ ids }, index) => {
        const sent = given[index];
        const text = typeof sent === 'string' && ids === batch[index] ? sent : await model.tokenizer.decode(ids, false);
        return { text, codePoints: countCodePoints(text) };
      }),
    );

    const generation = context.pipeline.start(reply, model, prompts, body);
    const tokens = new TokenFields(generation, body, 'completions', context.spellings);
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
    const view = {
      whole: async () => envelope.whole(wholeChoices(generation, choice)),
      frames: (delta: Delta) => envelope.chunk(choice(delta)),
      close: async () => envelope.closing(),
    };
    return deliver(reply, generation, view, { stream: body.stream, stallMs: context.stallMs });
  });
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
      prompt_token_ids: first ? tokens.choicePrompt(record) : undefined,
      prompt_logprobs: first ? format.prompt(record.input, body.prompt_logprobs) : undefined,
      meta_info: finish && body.return_meta_info ? metaInfo({ ...delta, start: 0 }) : undefined,
    };
  };
}
