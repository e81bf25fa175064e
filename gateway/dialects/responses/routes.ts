import type { FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { Exchange } from '../../assistant/exchange.js';
import { ApiError, invalid } from '../../errors.js';
import type { TokenRecord } from '../../generation/token-record.js';
import type { HttpServer } from '../../http/server.js';
import type { RawJson } from '../../json/stringify.js';
import { templateOptions, withAnswer } from '../../prompt/conversation.js';
import { openTurn } from '../../sessions/open-turn.js';
import { sessionOf, withSessionUrl } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';
import { deliver } from '../delivery.js';
import { responseReply } from '../reply-schemas.js';
import { toMessages } from './items.js';
import {
  echoedFields,
  type ResponseRequest,
  responseRequest,
  toOutputRequest,
  toTools,
  wantedLogprobs,
} from './request.js';
import { newChainKey, StoredResponses } from './stored-responses.js';
import { ResponseView } from './view.js';

export function addResponseRoutes(server: HttpServer, context: DialectContext): void {
  const stored = new StoredResponses(context.store);
  const response = { 200: responseReply };
  for (const url of withSessionUrl('/v1/responses')) {
    const params = z.object(url.includes(':') ? { session: z.string() } : {}).extend({ id: z.string() });
    server.post(url, { schema: { summary: 'Create a response', body: responseRequest, response } }, (request, reply) =>
      createResponse(context, stored, request, reply),
    );
    server.get(`${url}/:id`, { schema: { summary: 'Get a stored response', params, response } }, ({ params: { id } }) =>
      stored.get(id),
    );
    server.delete(
      `${url}/:id`,
      { schema: { summary: 'Delete a stored response', params } },
      async ({ params: { id } }) => {
        await stored.delete(id);
        return { id, object: 'response', deleted: true };
      },
    );
  }
}

async function createResponse(
  context: DialectContext,
  stored: StoredResponses,
  request: FastifyRequest<{ Body: ResponseRequest }>,
  reply: FastifyReply,
): Promise<unknown> {
  const { body, document } = request;
  const model = await context.model();
  const name = model.resolveName(body.model);
  const session = sessionOf(request, body);
  const history = body.previous_response_id ? await stored.history(body.previous_response_id) : undefined;
  if (body.store && !history && !session) await stored.probe();

  const added =
    typeof body.input === 'string'
      ? [{ role: 'user', content: body.input }]
      : toMessages(await stored.resolve(body.input));
  const instructions = body.instructions ? [{ role: 'system', content: body.instructions }] : [];
  const messages = [...(history?.messages ?? []), ...added];
  const conversation = {
    messages: [...instructions, ...messages],
    tools: toTools(body, document),
    ...templateOptions(body, document),
  };
  if (conversation.messages.length === 0) throw invalid('input', 'has no message');

  // A chain is a session without a name. Its first turn is recorded only if it is to be stored.
  const key = session?.key ?? history?.key ?? newChainKey();
  const exact = (session || history || body.store !== false) && body.truncate_prompt_tokens === undefined;
  const place = {
    ...session,
    key,
    empty: !session && !history,
    conversation,
    namedParent: history?.turn,
    addSpecialTokens: body.add_special_tokens,
  };
  const exchange = await Exchange.start(context.pipeline, reply, model, {
    conversation,
    fields: body,
    output: toOutputRequest(body, document),
    n: 1,
    logprobs: wantedLogprobs(body),
    turn: exact ? await openTurn(context.store, model, place) : undefined,
  });

  const commit = async (response: RawJson) => {
    if (session) await exchange.commit('responses');
    if (body.store === false) return false;
    const record = exchange.generation.records[0] as TokenRecord;
    try {
      if (!session) await exchange.commit('responses');
      await stored.add(`resp_${exchange.id}`, response, {
        key,
        turn: exchange.session?.turns[0],
        messages: withAnswer(messages, exchange.message(record), conversation.ending),
        promptIds: record.prompt.ids,
      });
      return true;
    } catch (error) {
      // Storing is the default, but a request that did not ask for it should not lose its sample to it.
      if (body.store || !(error instanceof ApiError)) throw error;
      return false;
    }
  };
  const view = new ResponseView(exchange, body, {
    model: name,
    echoed: echoedFields(body, conversation.tools),
    commit,
  });
  return deliver(reply, exchange.generation, view, { stream: body.stream, stallMs: context.stallMs });
}
