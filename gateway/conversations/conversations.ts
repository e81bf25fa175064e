// The one path from a dialect's messages to a stored answer: it opens a turn, runs it and stores it.

import type { Caller } from '../generation/caller.js';
import type { Model, ModelNamed } from '../generation/model.js';
import { type Pipeline, resolvePrompts } from '../generation/pipeline.js';
import type { Prompt } from '../generation/prompt-record.js';
import { asksForTokenIds } from '../generation/settings/defaults.js';
import { requestedBudget, type SamplingFields } from '../generation/settings/fields.js';
import type { TokenRecord } from '../generation/token-record.js';
import { ApiError, invalid } from '../ground/errors.js';
import type { RawJson } from '../ground/json/stringify.js';
import type { Loan } from '../ground/loan.js';
import type { Store } from '../resources/store/store.js';
import { type Conversation, imageSources, type Message } from '../resources/text/conversation.js';
import type { TextThreads } from '../resources/text/threads.js';
import { type OutputRequest, planOutput } from './assistant/output-plan.js';
import { Exchange } from './exchange.js';
import { keepTurn } from './sessions/keep-turn.js';
import { type OpenTurn, openTurn } from './sessions/open-turn.js';
import { expectSameSampler, fieldsOfReplay, type RetryMarks, replayRunner } from './sessions/replay.js';
import { RunningRequest } from './sessions/running-request.js';
import { sessionKey } from './sessions/session-format.js';
import { readTurnSettings } from './sessions/session-state.js';
import { TokenPaths } from './sessions/token-paths.js';
import { checkRoom } from './sessions/turn-size.js';
import { newChainKey, type Place, StoredResponses } from './stored-responses.js';

/** A request with messages, once its dialect has been translated. */
export interface ExchangeRequest {
  /** The dialect's name, which is stored with the turn. */
  dialect: string;
  /** The ID for the exchange, which must not be guessable, and the one by which it is logged and aborted. */
  id: string;
  requestId: string;
  /** The request's `model`, which may name an adapter. */
  model: string | undefined;
  conversation: Conversation;
  /** A summary in the conversation stands for earlier answers. */
  compacted?: boolean;
  fields: SamplingFields & { add_special_tokens?: boolean; input_ids?: number[] };
  output: OutputRequest;
  n: number;
  logprobs: number | undefined;
  /** `keyed`: the request has the session's own key, which only the trainer's PATCH gives. */
  session: { id: string; retry: RetryMarks; keyed: boolean } | undefined;
  response?: ResponseRequest;
}

/** For a dialect whose reply is an object that later requests can fetch, or go on from. */
export interface ResponseRequest {
  /** Undefined stores it if that is possible. */
  store: boolean | undefined;
  previous: Place | undefined;
  /** The messages that a later request inherits. */
  handedOn(answer: Message): Message[];
  format(exchange: Exchange, stored: boolean): RawJson;
}

export class Conversations {
  readonly responses: StoredResponses;
  private readonly paths: TokenPaths;

  constructor(
    private readonly pipeline: Pipeline,
    private readonly store: Store,
    threads: TextThreads,
    private readonly modelNamed: ModelNamed,
  ) {
    this.paths = new TokenPaths(store, threads);
    this.responses = new StoredResponses(store);
  }

  async answer(caller: Caller, request: ExchangeRequest): Promise<Exchange> {
    if (!request.session) return this.start(caller, await this.modelNamed(request.model), request);
    const running = new RunningRequest(this.store, sessionKey(request.session.id), request.id);
    const follows =
      request.compacted || request.conversation.messages.slice(0, -1).some(({ role }) => role === 'assistant');
    try {
      const pins = await running.begin({ follows, keyed: request.session.keyed });
      const pinned = { ...request, model: pins.model ?? request.model, fields: pins.over(request.fields) };
      return await this.start(caller, await this.modelNamed(pinned.model), pinned, running);
    } catch (error) {
      await running.end(error);
      throw error;
    }
  }

  private async start(
    caller: Caller,
    model: Model,
    request: ExchangeRequest,
    running?: RunningRequest,
  ): Promise<Exchange> {
    const { conversation, fields, session, response } = request;
    const name = model.resolveName(request.model);
    const key = session ? sessionKey(session.id) : (response?.previous?.key ?? newChainKey());
    const turn = await this.open(key, model, request, caller.loan);
    if (running) running.parent = turn?.placement.parent ?? null;
    const { ids: promptIds, images } =
      turn?.prompt ?? (await model.promptOf(conversation, fields, caller.loan, model.roomFor(fields)));
    const { parser, grammar, markers } = planOutput(model, model.parsers, conversation, promptIds, request.output);
    const replay = turn?.replay;
    if (replay) expectSameSampler(replay, model);
    const prompts = resolvePrompts(model, [promptIds], replay ? { ...fields, ...fieldsOfReplay(replay) } : fields, {
      requestId: request.requestId,
      name,
      images: [images],
      exchangeId: session && request.id,
      storing: turn && !replay ? { routesEnd: turn.routesEnd, inSession: Boolean(session) } : undefined,
      defaults: model.defaultsFor({ rollout: Boolean(session) || asksForTokenIds(fields) }),
      n: request.n,
      logprobs: request.logprobs ?? (turn && 0),
      grammar,
      markers,
    });
    if (!replay && (session || response?.store)) {
      const added = turn?.added ?? { tokens: promptIds.length, imageBytes: 0 };
      await checkRoom(this.store, key, prompts[0] as Prompt, added, requestedBudget(fields) !== undefined);
    }
    const generation = this.pipeline.start(caller, model, prompts, replay && replayRunner(replay, turn?.replayRoutes));
    return new Exchange(replay?.id ?? request.id, name, generation, turn?.placement, parser, async (exchange) => {
      const parse = async () => {
        if (turn || response || !caller.stream) await exchange.parseWhole();
      };
      const keepResponse = () => this.keepResponse(key, request, turn, exchange);
      if (session && running) {
        const commit = () => parse().then(() => this.commit(request, turn, exchange));
        const ended = { key, id: exchange.id, retry: session.retry, running, generation, replayed: Boolean(replay) };
        await keepTurn(this.store, { ...ended, commit, afterCommit: keepResponse });
      } else if (generation.state === 'finished') {
        await parse();
        await keepResponse();
      }
    });
  }

  /** The name that takes the place of a request's `model`, if its session has one. */
  async pinnedModel(session: string | undefined): Promise<string | undefined> {
    return session === undefined ? undefined : (await readTurnSettings(this.store, sessionKey(session))).model;
  }

  /** The prompt that an answer would be given. It stores nothing. */
  async promptIds(
    name: string | undefined,
    conversation: Conversation,
    {
      session,
      addSpecialTokens,
      loan,
    }: { session: string | undefined; addSpecialTokens: boolean | undefined; loan: Loan },
  ): Promise<number[]> {
    const pinned = await this.pinnedModel(session);
    // An agent may give any name in a session, whose model may be pinned later.
    const model = await this.modelNamed(pinned ?? name, session === undefined || pinned ? undefined : 'if sole');
    if (session === undefined)
      return (await model.promptOf(conversation, { add_special_tokens: addSpecialTokens }, loan)).ids;
    const turn = await openTurn(this.store, this.paths, model, {
      key: sessionKey(session),
      conversation,
      loan,
      addSpecialTokens,
    });
    return turn.prompt.ids;
  }

  /** A chain of responses is a session without a name. Its first turn is recorded only if it is to be stored. */
  private async open(key: string, model: Model, request: ExchangeRequest, loan: Loan): Promise<OpenTurn | undefined> {
    const { conversation, fields, session, response } = request;
    const empty = !session && !response?.previous;
    if (empty && (!response || response.store === false)) return undefined;
    if (fields.truncate_prompt_tokens !== undefined) {
      // A stored response's images are kept by its turn.
      if (imageSources(conversation.messages).length === 0) return undefined;
      throw invalid('truncate_prompt_tokens', 'cannot cut a prompt with images');
    }
    return openTurn(this.store, this.paths, model, {
      key,
      empty,
      conversation,
      loan,
      retry: session?.retry,
      stops: [fields.stop ?? []].flat(),
      namedParent: response?.previous?.turn,
      addSpecialTokens: fields.add_special_tokens,
    });
  }

  private async commit({ dialect }: ExchangeRequest, turn: OpenTurn | undefined, exchange: Exchange) {
    const { records } = exchange.generation;
    const messages = () => records.map((record) => exchange.whole.message(record));
    await turn?.commit({ id: exchange.id, route: dialect, records, messages: messages() });
  }

  private async keepResponse(key: string, request: ExchangeRequest, turn: OpenTurn | undefined, exchange: Exchange) {
    const { session, response } = request;
    const record = exchange.generation.records[0] as TokenRecord;
    if (!response) return;
    exchange.response = response.format(exchange, response.store !== false);
    if (response.store === false) return;
    try {
      if (!session) await this.commit(request, turn, exchange);
      await this.responses.add(`resp_${exchange.id}`, exchange.response, {
        key,
        turn: exchange.session?.turns[0],
        messages: response.handedOn(exchange.whole.message(record)),
        promptIds: record.prompt.ids,
      });
    } catch (error) {
      // Storing is the default, but a request that did not ask for it should not lose its sample to it.
      if (response.store || !(error instanceof ApiError)) throw error;
      exchange.response = response.format(exchange, false);
    }
  }
}
