import type { Part } from '../../../conversations/assistant/message-parser.js';
import type { MessageReader } from '../../../conversations/assistant/message-reader.js';
import type { Exchange } from '../../../conversations/exchange.js';
import type { Delta } from '../../../generation/cursor.js';
import type { PromptRecord } from '../../../generation/prompt-record.js';
import { Envelope, usageOf } from '../../formats/envelope.js';
import { LogprobsFormat } from '../../formats/logprobs.js';
import { metaInfo } from '../../formats/meta-info.js';
import { type Spelling, stopFields, TokenFields } from '../../formats/token-fields.js';
import { type View, wholeChoices } from '../../http/delivery.js';
import { type ChatRequest, wantedLogprobs } from './request.js';

interface CallDelta {
  index: number;
  id?: string;
  type?: 'function';
  function: { name?: string; arguments: string };
}

export class ChatView implements View {
  private readonly tokens: TokenFields;
  private readonly envelope: Envelope;
  private readonly format: LogprobsFormat;
  private readonly withLogprobs: boolean;
  /** Whether a chunk before the last has nothing but text and IDs. */
  private readonly plain: boolean;
  private reader: MessageReader;
  private opened = false;
  /** In a session, finish chunks wait until the turn is stored. */
  private heldFinishes = '';

  constructor(
    private readonly exchange: Exchange,
    private readonly body: ChatRequest,
    options: { model: string; spellings: readonly Spelling[]; namesIds: boolean },
  ) {
    const { generation } = exchange;
    this.reader = exchange.reader();
    this.tokens = new TokenFields(generation, body, options.spellings);
    this.format = new LogprobsFormat(generation.model.tokenizer.vocabulary, body.return_tokens_as_token_ids);
    this.withLogprobs = wantedLogprobs(body) !== undefined;
    this.plain =
      !this.withLogprobs && !body.stream_options?.continuous_usage_stats && !this.input.prompt.replay.returnsMask;
    this.envelope = new Envelope({
      id: body.rid || `chatcmpl-${this.input.prompt.requestId}`,
      object: body.stream ? 'chat.completion.chunk' : 'chat.completion',
      model: options.model,
      streamOptions: body.stream_options,
      tokens: this.tokens,
      namesIds: options.namesIds,
      usage: () => usageOf(generation, this.reader.reasoningTokens),
    });
  }

  whole() {
    this.reader = this.exchange.whole;
    const choices = wholeChoices(this.exchange.generation, (delta) => {
      const { content, reasoning, toolCalls } = this.reader.message(delta.record);
      const message = {
        role: 'assistant',
        content: content || toolCalls.length === 0 || this.body.return_meta_info ? content : null,
        reasoning_content: reasoning,
        reasoning,
        tool_calls:
          toolCalls.length > 0
            ? toolCalls.map(({ id, ...call }) => ({ id, type: 'function', function: call }))
            : undefined,
      };
      return { ...this.choice(delta), message, prompt_token_ids: this.tokens.choicePrompt(delta.record) };
    });
    return this.envelope.whole(choices, this.aboutPrompt());
  }

  frames(delta: Delta): string {
    const opening = delta.start === 0 ? this.roleChunk(delta) : '';
    const parts = this.reader.parse(delta);
    const only = parts.length === 1 ? parts[0] : undefined;
    if (this.plain && !delta.finish && only?.kind === 'text') return opening + this.textChunk(delta, only.text);
    const fields = deltaFields(parts, this.reader.message(delta.record).toolCalls.length);
    if (!delta.finish || !this.exchange.session) return opening + this.chunk(delta, fields);
    this.heldFinishes += this.chunk({ ...delta, start: delta.end }, {});
    return opening + this.chunk({ ...delta, finish: undefined }, fields);
  }

  close(): string {
    return this.heldFinishes + this.envelope.closing();
  }

  private get input(): PromptRecord {
    return this.exchange.generation.inputs[0] as PromptRecord;
  }

  private aboutPrompt() {
    return {
      prompt_token_ids: this.tokens.rootPrompt(),
      prompt_logprobs: this.format.prompt(this.input, this.body.prompt_logprobs),
      session: this.exchange.session,
    };
  }

  private roleChunk({ record }: Delta): string {
    const choice = {
      ...this.choice({ record, start: 0, end: 0, finish: undefined }),
      delta: { role: 'assistant', content: '' },
      prompt_token_ids: this.tokens.choicePrompt(record),
    };
    const extra = this.opened ? undefined : this.aboutPrompt();
    this.opened = true;
    return this.envelope.chunk(choice, extra);
  }

  private chunk(delta: Delta, fields: object): string {
    return this.envelope.chunk(Object.assign(this.choice(delta), { delta: fields }));
  }

  /** What `chunk` gives for nearly every token, without building and serializing its objects. */
  private textChunk(delta: Delta, text: string): string {
    const head = `{"index":${delta.record.index},"logprobs":null,"finish_reason":null${this.tokens.outputJson(delta)}`;
    return this.envelope.bareChunk(`${head},"delta":{"content":${JSON.stringify(text)}}}`);
  }

  private choice(delta: Delta) {
    const { record, finish, start, end } = delta;
    const called =
      finish?.reason === 'stop' && this.reader.message(record).toolCalls.length > 0 && !this.reader.isCallCut(record);
    return {
      index: record.index,
      logprobs:
        this.withLogprobs && (start < end || !this.body.stream) ? { content: this.format.content(delta) } : null,
      finish_reason: called ? 'tool_calls' : (finish?.reason ?? null),
      ...stopFields(delta, this.exchange.generation),
      ...this.tokens.output(delta),
      meta_info: finish && this.body.return_meta_info ? metaInfo({ ...delta, start: 0 }) : undefined,
    };
  }
}

/** `callCount` counts the calls so far, those in `parts` included. */
function deltaFields(parts: Part[], callCount: number) {
  let content: string | undefined;
  let reasoning: string | undefined;
  const calls: CallDelta[] = [];
  let index = callCount - parts.filter((part) => part.kind === 'call').length - 1;
  for (const part of parts) {
    if (part.kind === 'call') {
      calls.push({ index: ++index, id: part.id, type: 'function', function: { name: part.name, arguments: '' } });
    } else if (part.kind === 'arguments') {
      if (calls.length === 0) calls.push({ index, function: { arguments: '' } });
      (calls.at(-1) as CallDelta).function.arguments += part.text;
    } else if (part.kind === 'text') content = (content ?? '') + part.text;
    else reasoning = (reasoning ?? '') + part.text;
  }
  if (parts.length === 0) content = '';
  return { content, reasoning_content: reasoning, reasoning, tool_calls: calls.length > 0 ? calls : undefined };
}
