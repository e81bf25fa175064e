// From a request for a response to its exchange, whichever transport it came by.
import type { FastifyRequest } from 'fastify';
import type { Exchange } from '../../../conversations/exchange.js';
import { sessionKey } from '../../../conversations/sessions/session-format.js';
import { isChainKey, type Place, type StoredResponses } from '../../../conversations/stored-responses.js';
import type { Caller } from '../../../generation/caller.js';
import { invalid } from '../../../ground/errors.js';
import { type Message, withAnswer } from '../../../resources/text/conversation.js';
import { templateOptions } from '../../formats/message-fields.js';
import { requestIdOf, secretIdOf } from '../../http/caller.js';
import { sessionOf } from '../../sessions/session-url.js';
import type { DialectContext } from '../context.js';
import { retained, summaryMessage, summaryRequest } from './compaction.js';
import { resolveItems, toMessages } from './items.js';
import { echoedFields, type ResponseRequest, toOutputRequest, wantedLogprobs } from './request.js';
import { roles, unfold } from './thread.js';
import { toCallables } from './tools.js';
import { type ResponseOptions, ResponseView } from './view.js';

/** What a response goes on from. It has no `place` if no turn of it was ever stored. */
export interface History {
  place: Place | undefined;
  messages: Message[];
}

/** A session's responses are its own: only the trainer finds them elsewhere, and its key finds no others. */
export function storedFor({ conversations }: DialectContext, request: FastifyRequest): StoredResponses {
  const { session } = request.params as { session?: string };
  return conversations.responses.only((key) => {
    if (session !== undefined && key === sessionKey(session)) return true;
    return request.role() === 'admin' || (request.role() === 'api' && isChainKey(key));
  });
}

export async function storedHistory(
  context: DialectContext,
  request: FastifyRequest,
  id: string | undefined,
): Promise<History> {
  if (!id) return { place: undefined, messages: [] };
  const { messages, ...place } = await storedFor(context, request).history(id, request.loan);
  // The turn would join that session without its pins, and even after its end.
  if ((request.params as { session?: string }).session === undefined && !isChainKey(place.key)) {
    throw invalid('previous_response_id', "is part of a session, so send this request to the session's base URL");
  }
  return { place, messages };
}

/** The history with a request's input added. */
export async function withInput(
  context: DialectContext,
  request: FastifyRequest,
  { input }: ResponseRequest,
  history: History,
): Promise<History> {
  const added =
    typeof input === 'string'
      ? [{ role: 'user', content: input }]
      : toMessages(await resolveItems(input, storedFor(context, request)), request.document);
  return { place: history.place, messages: [...history.messages, ...added] };
}

/** The model that would answer a request, which a session's pin may choose, and its name in the reply. */
export async function answeringModel(
  context: DialectContext,
  request: FastifyRequest,
  body: Pick<ResponseRequest, 'model'>,
) {
  const { session } = request.params as { session?: string };
  const name = (await context.conversations.pinnedModel(session)) ?? body.model;
  const model = await context.model(name);
  return { model, name: model.resolveName(name) };
}

export interface Creation {
  exchange: Exchange;
  options: ResponseOptions;
  /** Once the exchange is stored: what a later request would go on from, if the response itself was not kept. */
  unkept(): History | undefined;
}

/** With `compacts`, or an input that ends with a trigger, the policy is asked for a summary. */
export async function createResponse(
  context: DialectContext,
  request: FastifyRequest,
  body: ResponseRequest,
  { caller, history, compacts }: { caller: Caller; history: History; compacts?: boolean },
): Promise<Creation> {
  const { document } = request;
  await context.model(body.model, 'always');
  const session = sessionOf(request, body);
  const { place, messages: thread } = await withInput(context, request, body, history);
  const summarizes = compacts || (Array.isArray(body.input) && body.input.at(-1)?.type === 'compaction_trigger');
  if (summarizes && thread.length === 0) throw invalid('input', 'has no message');
  const instructions = body.instructions ? [{ role: 'system', content: body.instructions }] : [];
  const { messages, tools, callables } = await unfold(
    [...instructions, ...thread, ...(summarizes ? [summaryRequest] : [])],
    toCallables(body.tools, document, ['tools']),
  );
  if (messages.length === 0) throw invalid('input', 'has no message');
  const conversation = { messages, tools, ...templateOptions(body, document) };
  const output = toOutputRequest(body, document, callables);
  if (summarizes) {
    conversation.ending = 'generate';
    Object.assign(output, { toolChoice: 'none', toolNames: undefined, grammar: undefined, separateReasoning: true });
  }

  // A character for each token of the context is about a quarter of it.
  const kept = summarizes
    ? retained(thread, (await answeringModel(context, request, body)).model.description.maxModelLen)
    : undefined;
  const handedOn = (answer: Message) =>
    kept ? [...kept, summaryMessage(answer.content)] : withAnswer(thread, answer, conversation.ending);
  const options = { echoed: echoedFields(body, document), callables, summarizes };
  let stored = false;
  const exchange = await context.conversations.answer(caller, {
    dialect: summarizes ? 'compaction' : 'responses',
    model: body.model,
    id: secretIdOf(request),
    requestId: requestIdOf(request, body),
    conversation,
    compacted: thread.some(({ role }) => role === roles.note),
    session,
    fields: body,
    output,
    n: 1,
    logprobs: wantedLogprobs(body),
    response: {
      store: body.store,
      previous: place,
      handedOn,
      format(finished, store) {
        stored = store;
        const view = new ResponseView(finished, { ...body, store, stream: false }, options);
        return kept && compacts ? view.foldCompaction(kept) : view.fold();
      },
    },
  });
  const unkept = () => {
    const [record] = exchange.generation.records;
    if (stored || !exchange.response || !record) return undefined;
    const key = session ? sessionKey(session.id) : place?.key;
    return {
      place: key === undefined ? undefined : { key, turn: exchange.session?.turns[0] },
      messages: handedOn(exchange.whole.message(record)),
    };
  };
  return { exchange, options, unkept };
}
