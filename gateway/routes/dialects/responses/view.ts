import type { MessageReader } from '../../../conversations/assistant/message-reader.js';
import type { Exchange } from '../../../conversations/exchange.js';
import { type Delta, wholeDelta } from '../../../generation/cursor.js';
import type { TokenRecord } from '../../../generation/token-record.js';
import { countTokens } from '../../../generation/usage.js';
import type { ApiError } from '../../../ground/errors.js';
import { type RawJson, toRawJson } from '../../../ground/json/stringify.js';
import type { Message } from '../../../resources/text/conversation.js';
import { LogprobsFormat } from '../../formats/logprobs.js';
import { soleChoiceFields } from '../../formats/sole-choice.js';
import type { View } from '../../http/delivery.js';
import { frame } from '../../http/event-stream.js';
import { packSummary, retainedItem } from './compaction.js';
import { OutputItems, type Tokens } from './output-items.js';
import { type echoedFields, type ResponseRequest, wantedLogprobs } from './request.js';
import type { Callable } from './tools.js';

export interface ResponseOptions {
  echoed: ReturnType<typeof echoedFields>;
  callables: Callable[];
  /** The answer is a summary, which goes out as one compaction. */
  summarizes: boolean;
  /** Replaces the framing of server-sent events. */
  frame?(event: { type: string }): string;
}

const now = () => Math.floor(Date.now() / 1000);

function usageOf({ promptTokens = 0, cachedTokens = 0, outputTokens = 0 }, reasoningTokens = 0) {
  return {
    input_tokens: promptTokens,
    output_tokens: outputTokens,
    total_tokens: promptTokens + outputTokens,
    input_tokens_details: { cached_tokens: cachedTokens, cache_write_tokens: 0 },
    output_tokens_details: { reasoning_tokens: reasoningTokens },
  };
}

/** A response for which nothing has been sampled. */
export function blankResponse(
  { id, model, echoed }: { id: string; model: string } & Pick<ResponseOptions, 'echoed'>,
  status: string,
) {
  return {
    id,
    object: 'response',
    created_at: now(),
    completed_at: status === 'completed' ? now() : null,
    status,
    incomplete_details: null,
    error: null,
    model,
    output: [],
    usage: status === 'completed' ? usageOf({}) : null,
    store: false,
    ...{ temperature: 1, top_p: 1, presence_penalty: 0, frequency_penalty: 0 },
    ...echoed,
  };
}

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

  /** The reply of /compact. `retained` are the messages that stay beside the summary. */
  foldCompaction(retained: Message[]): RawJson {
    this.frames(wholeDelta(this.record));
    const { id, created_at, status, incomplete_details, model, output } = this.response(this.status);
    const items = retained.map((message, at) => retainedItem(message, `${this.exchange.id}_${output.length + at}`));
    return toRawJson({
      ...{ id, object: 'response.compaction', created_at, status, incomplete_details, model },
      output: [...items, ...output],
      ...this.results(),
    });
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
  frames(delta: Delta): string {
    if (this.options.summarizes) return this.summaryFrames(delta);
    const { record, start, end, finish } = delta;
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
  fail(cause: ApiError): string {
    const response = this.failed(cause);
    const { error } = cause.body;
    this.emit('error', { ...response.error, param: error.param, error });
    this.emit('response.failed', { response });
    return this.takeEvents();
  }

  failed({ body: { error } }: ApiError) {
    const details = { code: error.code ?? error.type, message: error.message };
    return { ...this.response('failed'), ...this.results(), error: details, store: false };
  }

  private summaryFrames(delta: Delta): string {
    this.reader.parse(delta);
    if (!delta.finish) return '';
    const encrypted_content = packSummary(this.reader.message(this.record).content);
    this.items.addWhole('compaction', 'cmp', { encrypted_content }, this.takeTokens(delta.end));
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
    if (!this.body.stream) return;
    const event = { type, sequence_number: this.sequenceNumber++, ...fields };
    this.events += this.options.frame?.(event) ?? frame(event, type);
  }

  private takeEvents(): string {
    const { events } = this;
    this.events = '';
    return events;
  }

  private response(status: string) {
    const { temperature, top_p, presence_penalty, frequency_penalty } = this.record.prompt.settings;
    const reason = this.record.finish?.reason === 'length' ? 'max_output_tokens' : this.record.finish?.reason;
    const { id, model, createdAt } = this.exchange;
    return {
      ...blankResponse({ id: `resp_${id}`, model, echoed: this.options.echoed }, status),
      created_at: createdAt,
      incomplete_details: status === 'incomplete' ? { reason } : null,
      output: this.items.done,
      store: this.body.store !== false,
      ...{ temperature, top_p, presence_penalty, frequency_penalty },
    };
  }

  /** The fields that a response has once it has ended. */
  private results() {
    const { record, body, exchange } = this;
    const rawMessages = (tokens: number[]) => {
      if (!body.enable_response_messages) return undefined;
      return [
        { type: 'raw_message_tokens', message: exchange.generation.model.tokenizer.vocabulary.text(tokens), tokens },
      ];
    };
    return {
      usage: usageOf(countTokens(exchange.generation), this.reader.reasoningTokens),
      ...soleChoiceFields(exchange.generation, body, wantedLogprobs(body) !== undefined),
      input_messages: rawMessages(record.prompt.ids),
      output_messages: rawMessages(record.ids),
      session: exchange.session,
    };
  }
}
