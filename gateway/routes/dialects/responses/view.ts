import type { MessageReader } from '../../../conversations/assistant/message-reader.js';
import type { Exchange } from '../../../conversations/exchange.js';
import { type Delta, wholeDelta } from '../../../generation/cursor.js';
import type { TokenRecord } from '../../../generation/token-record.js';
import { countTokens } from '../../../generation/usage.js';
import type { ApiError } from '../../../ground/errors.js';
import { type RawJson, toRawJson } from '../../../ground/json/stringify.js';
import { LogprobsFormat } from '../../formats/logprobs.js';
import { soleChoiceFields } from '../../formats/sole-choice.js';
import type { View } from '../../http/delivery.js';
import { frame } from '../../http/event-stream.js';
import { OutputItems, type Tokens } from './output-items.js';
import { type echoedFields, type ResponseRequest, wantedLogprobs } from './request.js';
import type { Callable } from './tools.js';

export interface ResponseOptions {
  echoed: ReturnType<typeof echoedFields>;
  callables: Callable[];
}

const now = () => Math.floor(Date.now() / 1000);

/** A response is the fold of its events: the same code runs without streaming, and the events are dropped. */
export class ResponseView implements View {
  private readonly record: TokenRecord;
  private readonly items: OutputItems;
  private readonly format: LogprobsFormat;
  private readonly reader: MessageReader;
  private events = '';
  private sequenceNumber = 0;
  /** The first output position that no event has accounted for. */
  private accounted = 0;

  constructor(
    private readonly exchange: Exchange,
    private readonly body: ResponseRequest,
    private readonly options: ResponseOptions,
  ) {
    this.record = exchange.generation.records[0] as TokenRecord;
    this.reader = exchange.reader();
    this.items = new OutputItems(exchange.id, options.callables, (type, fields) =>
      this.emit(`response.${type}`, fields),
    );
    this.format = new LogprobsFormat(exchange.generation.model.tokenizer.vocabulary, body.return_tokens_as_token_ids);
  }

  /** The response object of a finished exchange. */
  fold(): RawJson {
    this.frames(wholeDelta(this.record));
    return toRawJson({ ...this.response(this.status), ...this.results() });
  }

  whole() {
    return this.exchange.response;
  }

  open(): string {
    for (const type of ['response.created', 'response.in_progress'])
      this.emit(type, { response: this.response('in_progress') });
    return this.takeEvents();
  }

  /** Tokens are parsed one by one, so that each lands in the same item however they were grouped. */
  frames({ record, start, end, finish }: Delta): string {
    const parse = (delta: Delta) => {
      for (const part of this.reader.parse(delta)) {
        const leavesReasoning = this.items.openKind === 'reasoning' && part.kind !== 'reasoning';
        if (leavesReasoning) this.items.account(this.takeTokens(this.reader.reasoningTokens));
        this.items.add(part, () => this.takeTokens(delta.end));
      }
    };
    for (let position = start; position < end; position++)
      parse({ record, start: position, end: position + 1, finish: undefined });
    if (finish) {
      parse({ record, start: end, end, finish });
      this.items.account(this.takeTokens(end));
      const wholeCall = this.items.inCall && !this.reader.isCallCut(record);
      this.items.end(wholeCall ? 'completed' : this.status);
    }
    return this.takeEvents();
  }

  close(): string {
    this.emit(`response.${this.status}`, { response: this.whole() });
    return this.takeEvents();
  }

  /** Open Responses nests the error, and the official SDK's types have it flat. */
  fail({ body: { error } }: ApiError): string {
    const details = { code: error.code ?? error.type, message: error.message };
    this.emit('error', { ...details, param: error.param, error });
    this.emit('response.failed', {
      response: { ...this.response('failed'), ...this.results(), error: details, store: false },
    });
    return this.takeEvents();
  }

  private get status() {
    return this.record.finish?.reason === 'stop' && !this.reader.isCallCut(this.record) ? 'completed' : 'incomplete';
  }

  private takeTokens(end: number): Tokens {
    const { record, accounted: start } = this;
    this.accounted = Math.max(start, end);
    const ids = record.ids.slice(start, end);
    return {
      ids: this.body.return_token_ids ? ids : undefined,
      logprobs:
        wantedLogprobs(this.body) === undefined ? [] : ids.map((_, at) => this.format.entry(record, start + at)),
    };
  }

  private emit(type: string, fields: object): void {
    if (this.body.stream) this.events += frame({ type, sequence_number: this.sequenceNumber++, ...fields }, type);
  }

  private takeEvents(): string {
    const { events } = this;
    this.events = '';
    return events;
  }

  private response(status: string) {
    const { temperature, top_p, presence_penalty, frequency_penalty } = this.record.prompt.settings;
    const reason = this.record.finish?.reason === 'length' ? 'max_output_tokens' : this.record.finish?.reason;
    return {
      id: `resp_${this.exchange.id}`,
      object: 'response',
      created_at: this.exchange.createdAt,
      completed_at: status === 'completed' ? now() : null,
      status,
      incomplete_details: status === 'incomplete' ? { reason } : null,
      error: null,
      model: this.exchange.model,
      output: this.items.done,
      usage: null,
      store: this.body.store !== false,
      ...{ temperature, top_p, presence_penalty, frequency_penalty },
      ...this.options.echoed,
    };
  }

  /** The fields that a response has once it has ended. */
  private results() {
    const { record, body, exchange } = this;
    const { promptTokens, cachedTokens, outputTokens } = countTokens(exchange.generation);
    const rawMessages = (tokens: number[]) => {
      if (!body.enable_response_messages) return undefined;
      return [
        { type: 'raw_message_tokens', message: exchange.generation.model.tokenizer.vocabulary.text(tokens), tokens },
      ];
    };
    return {
      usage: {
        input_tokens: promptTokens,
        output_tokens: outputTokens,
        total_tokens: promptTokens + outputTokens,
        input_tokens_details: { cached_tokens: cachedTokens, cache_write_tokens: 0 },
        output_tokens_details: { reasoning_tokens: this.reader.reasoningTokens },
      },
      ...soleChoiceFields(exchange.generation, body, wantedLogprobs(body) !== undefined),
      input_messages: rawMessages(record.prompt.ids),
      output_messages: rawMessages(record.ids),
      session: exchange.session,
    };
  }
}
