import type { FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { sessionKey } from '../../../conversations/sessions/session-format.js';
import { isChainKey, type StoredResponses } from '../../../conversations/stored-responses.js';
import { invalid } from '../../../ground/errors.js';
import { headerFields } from '../../formats/header-fields.js';
import { templateOptions } from '../../formats/message-fields.js';
import { responseReply } from '../../formats/reply-schemas.js';
import { callerOf, requestIdOf, secretIdOf } from '../../http/caller.js';
import { deliver } from '../../http/delivery.js';
import type { HttpServer } from '../../http/server.js';
import { sessionOf, withSessionUrl } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';
import { foundTools, resolveItems, toMessages } from './items.js';
import { echoedFields, type ResponseRequest, responseRequest, toOutputRequest, wantedLogprobs } from './request.js';
import { distinct, toCallables } from './tools.js';
import { ResponseView } from './view.js';

export function addResponseRoutes(server: HttpServer, context: DialectContext): void {
  const response = { 200: responseReply };
  for (const url of withSessionUrl('/v1/responses')) {
    const params = z.object(url.includes(':') ? { session: z.string() } : {}).extend({ id: z.string() });
    server.post(
      url,
      { schema: { summary: 'Create a response', body: responseRequest, response }, ...headerFields },
      (request, reply) => createResponse(context, request, reply),
    );
    server.get(`${url}/:id`, { schema: { summary: 'Get a stored response', params, response } }, (request) =>
      storedFor(context, request).get(request.params.id),
    );
    server.delete(`${url}/:id`, { schema: { summary: 'Delete a stored response', params } }, async (request) => {
      const { id } = request.params;
      await storedFor(context, request).delete(id);
      return { id, object: 'response', deleted: true };
    });
  }
}

/** A session's responses are its own: only the trainer finds them elsewhere, and its key finds no others. */
function storedFor({ conversations }: DialectContext, request: FastifyRequest): StoredResponses {
  const { session } = request.params as { session?: string };
  return conversations.responses.only((key) => {
    if (session !== undefined && key === sessionKey(session)) return true;
    return request.role() === 'admin' || (request.role() === 'api' && isChainKey(key));
  });
}

async function createResponse(
  context: DialectContext,
  request: FastifyRequest<{ Body: ResponseRequest }>,
  reply: FastifyReply,
): Promise<unknown> {
  const { body, document } = request;
  const { conversations } = context;
  const model = await context.model();
  const session = sessionOf(request, body);
  const stored = storedFor(context, request);
  const history = body.previous_response_id ? await stored.history(body.previous_response_id) : undefined;
  // The turn would join that session without its pins, and even after its end.
  if (history && !session && !isChainKey(history.key)) {
    throw invalid('previous_response_id', "is part of a session, so send this request to the session's base URL");
  }

  const added =
    typeof body.input === 'string'
      ? [{ role: 'user', content: body.input }]
      : toMessages(await resolveItems(body.input, stored), document);
  const instructions = body.instructions ? [{ role: 'system', content: body.instructions }] : [];
  const messages = [...(history?.messages ?? []), ...added];
  const declared = toCallables(body.tools, document, ['tools']);
  const found = typeof body.input === 'string' ? [] : body.input.flatMap((item, at) => foundTools(item, at, document));
  const callables = distinct([...declared, ...found]);
  const conversation = {
    messages: [...instructions, ...messages],
    tools: declared.map(({ shown }) => shown),
    ...templateOptions(body, document),
  };
  if (conversation.messages.length === 0) throw invalid('input', 'has no message');

  const options = { echoed: echoedFields(body, document), callables };
  const exchange = await conversations.answer(callerOf(reply, body), model, {
    dialect: 'responses',
    model: body.model,
    id: secretIdOf(request),
    requestId: requestIdOf(request, body),
    conversation,
    session,
    fields: body,
    output: toOutputRequest(body, document, callables),
    n: 1,
    logprobs: wantedLogprobs(body),
    response: {
      store: body.store,
      previous: history,
      messages,
      format: (finished, store) => new ResponseView(finished, { ...body, store, stream: false }, options).fold(),
    },
  });
  return deliver(reply, exchange, new ResponseView(exchange, body, options), context.stallMs);
}
