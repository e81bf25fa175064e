import type { MessageReader } from '../../../conversations/assistant/message-reader.js';
import type { Exchange } from '../../../conversations/exchange.js';
import { type Delta, wholeDelta } from '../../../generation/cursor.js';
import type { TokenRecord } from '../../../generation/token-record.js';
import { countTokens } from '../../../generation/usage.js';
import type { ApiError } from '../../../ground/errors.js';
import { soleChoiceFields } from '../../formats/sole-choice.js';
import type { View } from '../../http/delivery.js';
import { frame } from '../../http/event-stream.js';
import { ContentBlocks } from './content-blocks.js';
import { errorBody } from './errors.js';
import type { MessageRequest } from './request.js';

/** Anthropic's `pause_turn` tells a client to send the answer back, and have it continued. */
const unfinished = { length: 'max_tokens', abort: 'pause_turn' };

/** A message is the fold of its events: the same code runs without streaming, and the events are dropped. */
export class MessageView implements View {
  readonly lastFrame = '';
  private readonly record: TokenRecord;
  private readonly reader: MessageReader;
  private readonly blocks: ContentBlocks;
  private events = '';

  constructor(
    private readonly exchange: Exchange,
    private readonly body: MessageRequest,
    private readonly model: string,
  ) {
    this.record = exchange.generation.records[0] as TokenRecord;
    this.reader = exchange.reader();
    this.blocks = new ContentBlocks(exchange.id, (type, fields) => {
      if (body.stream) this.events += event(type, fields);
    });
  }

  whole() {
    this.frames(wholeDelta(this.record));
    this.blocks.end();
    return { ...this.message(), ...this.stop(), ...this.tokenFields() };
  }

  open(): string {
    const message = this.message();
    return event('message_start', { message: { ...message, usage: { ...message.usage, output_tokens: 0 } } });
  }

  frames(delta: Delta): string {
    for (const part of this.reader.parse(delta)) this.blocks.add(part);
    return this.takeEvents();
  }

  close(): string {
    this.blocks.end();
    const results = { delta: this.stop(), usage: this.usage(), ...this.tokenFields() };
    return this.takeEvents() + event('message_delta', results) + event('message_stop', {});
  }

  fail(error: ApiError): string {
    return event('error', { ...errorBody(error, this.record.prompt.requestId), ...this.tokenFields() });
  }

  private takeEvents(): string {
    const { events } = this;
    this.events = '';
    return events;
  }

  private message() {
    return {
      id: `msg_${this.exchange.id}`,
      type: 'message',
      role: 'assistant',
      model: this.model,
      content: this.blocks.done,
      stop_reason: null,
      stop_sequence: null,
      stop_details: null,
      usage: this.usage(),
      session: this.exchange.session,
    };
  }

  private stop() {
    const { reason = 'abort', matched } = this.record.finish ?? {};
    const stop = (stop_reason: string, stop_sequence: string | null = null) => ({
      stop_reason,
      stop_sequence,
      stop_details: null,
    });
    if (reason !== 'stop') return stop(unfinished[reason]);
    if (this.reader.message(this.record).toolCalls.length > 0) return stop('tool_use');
    return typeof matched === 'string' ? stop('stop_sequence', matched) : stop('end_turn');
  }

  /** Anthropic's three counts of input add up to the prompt. */
  private usage() {
    const { promptTokens, cachedTokens, outputTokens } = countTokens(this.exchange.generation);
    return {
      input_tokens: promptTokens - cachedTokens,
      cache_creation_input_tokens: 0,
      cache_read_input_tokens: cachedTokens,
      output_tokens: outputTokens,
      output_tokens_details: { thinking_tokens: this.reader.reasoningTokens },
    };
  }

  private tokenFields() {
    return soleChoiceFields(this.exchange.generation, this.body, Boolean(this.body.logprobs));
  }
}

function event(type: string, fields: object): string {
  return frame({ type, ...fields }, type);
}
