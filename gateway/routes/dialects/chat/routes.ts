import { withRoutesByFlag } from '../../../generation/settings/replay.js';
import { headerFields } from '../../formats/header-fields.js';
import { sglangMode } from '../../formats/replay-data.js';
import { chatReply } from '../../formats/reply-schemas.js';
import { callerOf, requestIdOf, secretIdOf } from '../../http/caller.js';
import { deliver } from '../../http/delivery.js';
import type { HttpServer } from '../../http/server.js';
import { sessionOf, withSessionUrl } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';
import { chatRequest, toConversation, toOutputRequest, wantedLogprobs } from './request.js';
import { ChatView } from './view.js';

export function addChatRoutes(server: HttpServer, context: DialectContext): void {
  const schema = { summary: "Write a conversation's next message", body: chatRequest, response: { 200: chatReply } };
  for (const url of withSessionUrl('/v1/chat/completions')) {
    server.post(url, { schema, ...headerFields }, async (request, reply) => {
      const { body, document } = request;
      const model = await context.model(body.model, 'always');
      // SGLang's `meta_info` has SGLang's kind of logprob.
      if (body.return_meta_info) body.logprobs_mode ??= sglangMode(body);
      const exchange = await context.conversations.answer(callerOf(reply, body), {
        dialect: 'chat',
        id: secretIdOf(request),
        requestId: requestIdOf(request, body),
        model: body.model,
        conversation: toConversation(body, document),
        session: sessionOf(request, body),
        fields: withRoutesByFlag(model, body),
        output: toOutputRequest(body, document),
        n: body.n ?? 1,
        logprobs: wantedLogprobs(body),
      });
      const namesIds = request.headers['x-sglext-ids-framed'] === '1';
      const view = new ChatView(exchange, body, { model: exchange.model, spellings: context.spellings, namesIds });
      return deliver(reply, exchange, view, context.stallMs);
    });
  }
}
