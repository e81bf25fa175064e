import type { FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { headerFields } from '../../formats/header-fields.js';
import { compactionReply, responseReply } from '../../formats/reply-schemas.js';
import { callerOf } from '../../http/caller.js';
import { deliver } from '../../http/delivery.js';
import type { HttpServer } from '../../http/server.js';
import { withSessionUrl } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';
import { createResponse, storedFor, storedHistory } from './create.js';
import { compactRequest, type ResponseRequest, responseRequest } from './request.js';
import { ResponseSocket } from './socket.js';
import { UnkeptResponses } from './unkept-responses.js';
import { ResponseView } from './view.js';

export function addResponseRoutes(server: HttpServer, context: DialectContext): void {
  const response = { 200: responseReply };
  const unkept = new UnkeptResponses(server.bodies.intake.budgetBytes);
  for (const url of withSessionUrl('/v1/responses')) {
    const params = z.object(url.includes(':') ? { session: z.string() } : {}).extend({ id: z.string() });
    server.post(
      url,
      { schema: { summary: 'Create a response', body: responseRequest, response }, ...headerFields },
      (request, reply) => respond(context, request, reply, request.body),
    );
    context.addSocketRoute(url, 'Open a WebSocket for responses', () => new ResponseSocket(context, unkept.open()));
    server.post(
      `${url}/compact`,
      {
        schema: { summary: 'Compact a conversation', body: compactRequest, response: { 200: compactionReply } },
        ...headerFields,
      },
      (request, reply) => respond(context, request, reply, { ...request.body, stream: false, store: false }, true),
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

async function respond(
  context: DialectContext,
  request: FastifyRequest,
  reply: FastifyReply,
  body: ResponseRequest,
  compacts = false,
): Promise<unknown> {
  const caller = callerOf(reply, body);
  const history = await storedHistory(context, request, body.previous_response_id);
  const { exchange, options } = await createResponse(context, request, body, { caller, history, compacts });
  return deliver(reply, exchange, new ResponseView(exchange, body, options), context.stallMs);
}
