import type { FastifyReply, FastifyRequest } from 'fastify';
import { headerFields } from '../../formats/header-fields.js';
import { messageReply } from '../../formats/reply-schemas.js';
import { callerOf, requestIdOf, secretIdOf } from '../../http/caller.js';
import { deliver } from '../../http/delivery.js';
import type { HttpServer } from '../../http/server.js';
import { sessionOf, withSessionUrl } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';
import { errorBody } from './errors.js';
import { countRequest, messageRequest, toConversation, toOutputRequest, toSamplingFields } from './request.js';
import { MessageView } from './view.js';

const anthropic = {
  config: { errorBody },
  // Anthropic's SDKs read the request's ID from this header.
  async onRequest(request: FastifyRequest, reply: FastifyReply) {
    reply.header('request-id', request.id);
  },
};

export function addMessageRoutes(server: HttpServer, context: DialectContext): void {
  const schema = {
    summary: "Write a conversation's next message, in Anthropic's dialect",
    body: messageRequest,
    response: { 200: messageReply },
  };
  const countSchema = { summary: "Count the tokens of a message's prompt", body: countRequest };
  for (const url of withSessionUrl('/v1/messages')) {
    server.post(url, { ...anthropic, ...headerFields, schema }, async (request, reply) => {
      const { body, document } = request;
      const fields = toSamplingFields(body);
      const exchange = await context.conversations.answer(callerOf(reply, body), {
        dialect: 'messages',
        id: secretIdOf(request),
        requestId: requestIdOf(request, body),
        model: body.model,
        conversation: toConversation(body, document),
        session: sessionOf(request, fields),
        fields,
        output: toOutputRequest(body, document),
        n: 1,
        logprobs: body.logprobs ? 0 : undefined,
      });
      return deliver(reply, exchange, new MessageView(exchange, body, exchange.model), context.stallMs);
    });

    server.post(`${url}/count_tokens`, { ...anthropic, schema: countSchema }, async (request) => {
      const { body, document } = request;
      const session = sessionOf(request, {})?.id;
      const ids = await context.conversations.promptIds(body.model, toConversation(body, document), {
        session,
        loan: request.loan,
        addSpecialTokens: body.add_special_tokens,
      });
      return { input_tokens: ids.length };
    });
  }
}
