import { Exchange } from '../../assistant/exchange.js';
import type { HttpServer } from '../../http/server.js';
import { openTurn } from '../../sessions/open-turn.js';
import { sessionOf, withSessionUrl } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';
import { deliver } from '../delivery.js';
import { chatReply } from '../reply-schemas.js';
import { chatRequest, toConversation, toOutputRequest, wantedLogprobs } from './request.js';
import { ChatView } from './view.js';

export function addChatRoutes(server: HttpServer, context: DialectContext): void {
  const schema = { summary: "Write a conversation's next message", body: chatRequest, response: { 200: chatReply } };
  for (const url of withSessionUrl('/v1/chat/completions')) {
    server.post(url, { schema }, async (request, reply) => {
      const { body, document } = request;
      const model = await context.model();
      const name = model.resolveName(body.model);
      const conversation = toConversation(body, document);
      const session = sessionOf(request, body);
      const exchange = await Exchange.start(context.pipeline, reply, model, {
        conversation,
        fields: body,
        output: toOutputRequest(body, document),
        n: body.n ?? 1,
        logprobs: wantedLogprobs(body),
        turn:
          session &&
          (await openTurn(context.store, model, {
            ...session,
            conversation,
            addSpecialTokens: body.add_special_tokens,
          })),
      });
      const view = new ChatView(exchange, body, { model: name, spellings: context.spellings });
      return deliver(reply, exchange.generation, view, { stream: body.stream, stallMs: context.stallMs });
    });
  }
}
