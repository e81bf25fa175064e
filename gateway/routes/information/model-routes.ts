// The routes that describe the model, and turn text into IDs and back. Replies have both vLLM's and SGLang's fields.

import { z } from 'zod';
import type { ServedModels } from '../../fleet/served-models.js';
import { textPerToken } from '../../generation/detokenizer.js';
import { isTokenIds, tokenIdsField } from '../../generation/settings/fields.js';
import { ApiError, invalid } from '../../ground/errors.js';
import { LazyList } from '../../ground/json/stringify.js';
import { limits } from '../../ground/limits.js';
import { conversationRequest, toConversation } from '../dialects/chat/request.js';
import { sendJson } from '../http/json-reply.js';
import type { HttpServer } from '../http/server.js';
import { withSessionUrl } from '../sessions/session-url.js';

const common = { model: z.string().optional(), return_token_strs: z.boolean().optional() };

const tokenizeRequest = conversationRequest.partial().extend({
  prompt: z.union([z.string(), z.array(z.string()).max(limits.prompts)], 'expected text or a list of texts').optional(),
  ...common,
});

const detokenizeRequest = z.object({
  tokens: z.union([tokenIdsField, z.array(tokenIdsField).max(limits.prompts)], 'expected token IDs or lists of them'),
  skip_special_tokens: z.boolean().optional(),
  ...common,
});

export function addModelRoutes(server: HttpServer, models: ServedModels, stallMs: number): void {
  const created = Math.floor(Date.now() / 1000);
  const card = async (requested: string) => {
    const model = await models.model(requested);
    const { model: root, maxModelLen } = model.description;
    const id = model.resolveName(requested);
    const { names } = await models.model(model.pool);
    return {
      id,
      object: 'model',
      created,
      owned_by: 'tokenwire',
      root,
      parent: names.includes(id) ? null : names[0],
      sampled_as: model.sampler ?? null,
      weight_version: model.snapshot?.version,
      max_model_len: maxModelLen,
    };
  };
  for (const url of withSessionUrl('/v1/models')) {
    server.get(url, { schema: { summary: 'List the models, their adapters and their snapshots' } }, async () => {
      const names = await models.names();
      const undescribed = models.all.flatMap(({ name, source, variants }) =>
        source.loaded ? [] : [name, ...variants],
      );
      return { object: 'list', data: await Promise.all(names.filter((name) => !undescribed.includes(name)).map(card)) };
    });
  }
  server.get<{ Params: { '*': string } }>('/v1/models/*', { schema: { summary: 'Describe the model' } }, ({ params }) =>
    card(params['*']),
  );

  server.get(
    '/tokenizer_info',
    {
      schema: {
        summary: "The tokenizer's configuration and chat template",
        querystring: z.object({ model: common.model }),
      },
    },
    async ({ query }) => {
      const { tokenizerConfig, template } = await models.model(query.model, 'if sole');
      return {
        tokenizer_class: 'PreTrainedTokenizerFast',
        ...tokenizerConfig,
        chat_template: template.source(false) || null,
      };
    },
  );

  for (const prefix of ['', '/v1']) {
    const tokenize = { summary: 'Tokenize a prompt or messages', body: tokenizeRequest };
    server.post(`${prefix}/tokenize`, { schema: tokenize }, async ({ body, document }, reply) => {
      const model = await models.model(body.model);
      const { prompt, messages, add_special_tokens: addSpecial } = body;
      if ((prompt === undefined) === (messages === undefined))
        throw new ApiError('invalid', 'Send exactly one of prompt and messages');
      const lists = messages
        ? [(await model.promptOf(toConversation({ ...body, messages }, document), body, reply.request.loan)).ids]
        : await model.encodeBatch([prompt ?? []].flat(), 'prompt', { addSpecialTokens: addSpecial });
      const shaped = (show: (ids: number[]) => unknown) =>
        Array.isArray(prompt) ? new LazyList(lists, show) : show(lists[0] ?? []);
      const answer = {
        tokens: shaped((ids) => new LazyList(ids, (id) => id)),
        count: shaped((ids) => ids.length),
        max_model_len: model.description.maxModelLen,
        token_strs: body.return_token_strs
          ? shaped((ids) => new LazyList(ids, (id) => model.tokenizer.piece(id)))
          : null,
      };
      return sendJson(reply, answer, stallMs);
    });

    const detokenize = { summary: 'Turn token IDs into text', body: detokenizeRequest };
    server.post(`${prefix}/detokenize`, { schema: detokenize }, async ({ body }, reply) => {
      const model = await models.model(body.model);
      const { tokenizer } = model;
      const lists = isTokenIds(body.tokens) ? [body.tokens] : body.tokens;
      const total = lists.reduce((sum, ids) => sum + ids.length, 0);
      if (total > limits.detokenized) throw invalid('tokens', `${total} exceed the limit of ${limits.detokenized}`);
      for (const ids of lists) tokenizer.check(ids, 'tokens');
      const single = isTokenIds(body.tokens);
      const shaped = <Item>(items: Item[], show = (item: Item): unknown => item) =>
        single ? show(items[0] as Item) : new LazyList(items, show);
      const decode = async (usuallySkips: boolean) => {
        const texts: string[] = [];
        for (const ids of lists) texts.push(await tokenizer.decode(ids, body.skip_special_tokens ?? usuallySkips));
        return shaped(texts);
      };
      const answer = {
        // By default vLLM keeps special tokens and SGLang skips them.
        prompt: await decode(false),
        text: await decode(true),
        token_strs: body.return_token_strs
          ? shaped(lists, (ids) => textPerToken(ids, tokenizer.vocabulary))
          : undefined,
      };
      return sendJson(reply, answer, stallMs);
    });
  }
}
