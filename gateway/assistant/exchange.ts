import type { FastifyReply } from 'fastify';
import { type Delta, textOf } from '../generation/cursor.js';
import type { Generation } from '../generation/generation.js';
import { type Pipeline, type RequestFields, requestIdOf, resolvePrompts } from '../generation/pipeline.js';
import type { TokenRecord } from '../generation/token-record.js';
import { randomId } from '../http/server.js';
import type { Model } from '../model/model.js';
import type { Conversation } from '../prompt/conversation.js';
import type { SamplingFields } from '../sampling/fields.js';
import type { OpenTurn } from '../sessions/open-turn.js';
import { replayRunner } from '../sessions/replay.js';
import { turnId } from '../sessions/session-format.js';
import { MessageParser, type ParserOptions, type Part } from './message-parser.js';
import { type OutputRequest, planOutput } from './output-plan.js';

/** A chat or responses request, once its dialect has been translated. */
export interface ExchangeRequest {
  conversation: Conversation;
  fields: SamplingFields & RequestFields & { add_special_tokens?: boolean; input_ids?: number[] };
  output: OutputRequest;
  n: number;
  logprobs: number | undefined;
  /** Its place in a session, if it has one. */
  turn: OpenTurn | undefined;
}

/** A conversation's next assistant message, in `n` versions: the generation, and what is parsed out of its text. */
export class Exchange {
  private readonly parsers: MessageParser[];

  /** `id` cannot be guessed. A replayed exchange has its first ID again, and so the same tool-call IDs. */
  private constructor(
    readonly id: string,
    readonly generation: Generation,
    readonly turn: OpenTurn | undefined,
    parser: ParserOptions,
  ) {
    this.parsers = generation.records.map(
      ({ index }) => new MessageParser(parser, (call) => `call_${id.slice(0, 20)}_${index}_${call}`),
    );
  }

  static async start(
    pipeline: Pipeline,
    reply: FastifyReply,
    model: Model,
    request: ExchangeRequest,
  ): Promise<Exchange> {
    const { conversation, fields, turn, n } = request;
    const promptIds = fields.input_ids
      ? await model.encodePrompt(fields.input_ids, 'input_ids')
      : (turn?.promptIds ?? (await model.encodeConversation(conversation, fields.add_special_tokens)));
    const { parser, grammar, markers } = await planOutput(model, conversation, promptIds, request.output);
    const replay = turn?.replay;
    const prompts = resolvePrompts(model, [promptIds], replay ? { ...fields, seed: BigInt(replay.seed) } : fields, {
      requestId: requestIdOf(reply, fields),
      defaults: model.defaults,
      n,
      logprobs: request.logprobs ?? (turn && 0),
      grammar,
      markers,
    });
    const generation = pipeline.start(reply, model, prompts, fields, replay && replayRunner(replay));
    const ownId = reply.request.headers['x-request-id'] ? randomId() : reply.request.id;
    return new Exchange(replay?.id ?? ownId, generation, turn, parser);
  }

  /** What the reply says of its place in a session or in a chain of responses. */
  get session() {
    const turns = this.generation.records.map(({ index }) => turnId(this.id, index));
    return this.turn && { turns, ...this.turn.placement };
  }

  /** Each position of a record must be parsed once, and in order. */
  parse(delta: Delta): Part[] {
    return this.parserOf(delta.record).push(textOf(delta), delta.finish !== undefined);
  }

  /** What has been parsed so far. */
  message(record: TokenRecord): MessageParser['message'] {
    return this.parserOf(record).message;
  }

  isCallCut(record: TokenRecord): boolean {
    return this.parserOf(record).callCut;
  }

  /** The tokens through the one that closes the reasoning, over all choices. */
  get reasoningTokens(): number {
    return this.generation.records.reduce((total, record) => {
      const { reasoningLength } = this.parserOf(record);
      if (reasoningLength === 0) return total;
      return total + (record.text.ends.findIndex((end) => end >= reasoningLength) + 1 || record.ids.length);
    }, 0);
  }

  /** Stores it in its session. The client must not see a finish before this, as its next turn may go to any gateway. */
  async commit(route: string): Promise<void> {
    const messages = this.parsers.map((parser) => parser.message);
    await this.turn?.commit({ id: this.id, route, records: this.generation.records, messages });
  }

  private parserOf(record: TokenRecord): MessageParser {
    return this.parsers[record.index] as MessageParser;
  }
}
