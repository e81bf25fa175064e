import type { FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { invalid } from '../../../ground/errors.js';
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
  const stored = context.conversations.responses;
  const response = { 200: responseReply };
  for (const url of withSessionUrl('/v1/responses')) {
    const params = z.object(url.includes(':') ? { session: z.string() } : {}).extend({ id: z.string() });
    server.post(url, { schema: { summary: 'Create a response', body: responseRequest, response } }, (request, reply) =>
      createResponse(context, request, reply),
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
  request: FastifyRequest<{ Body: ResponseRequest }>,
  reply: FastifyReply,
): Promise<unknown> {
  const { body, document } = request;
  const { conversations } = context;
  const model = await context.model();
  const session = sessionOf(request, body);
  const history = body.previous_response_id
    ? await conversations.responses.history(body.previous_response_id)
    : undefined;

  const added =
    typeof body.input === 'string'
      ? [{ role: 'user', content: body.input }]
      : toMessages(await resolveItems(body.input, conversations.responses), document);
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
