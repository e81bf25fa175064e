import { countCodePoints } from '../../generation/code-points.js';
import type { Message, ToolCall } from '../../resources/text/conversation.js';
import { type ReasoningFormat, think } from '../../resources/text/reasoning-formats.js';
import { type CallOptions, CallReader } from './call-reader.js';
import { type Ending, type Reading, TextCursor } from './syntax/text-cursor.js';

export interface ParserOptions {
  /** Whether the output may open with a reasoning span, or is inside one that the prompt opened. */
  reasoning: 'off' | 'possible' | 'open';
  /** By default `<think>`. */
  reasoningFormat?: ReasoningFormat;
  tools?: CallOptions;
}

/** A piece of a message. `arguments` go on with the last call. */
export type Part =
  { kind: 'reasoning' | 'text' | 'arguments'; text: string } | { kind: 'call'; id: string; name: string };

/**
 * Splits an assistant's text into reasoning, content and tool calls. The result does not depend on how the text is cut
 * into pieces, and `message` is the fold of the parts given out. Newlines next to a marker belong to the marker.
 */
export class MessageParser {
  readonly message: Message & { toolCalls: ToolCall[] } = { role: 'assistant', content: '', toolCalls: [] };
  /** How many code points are reasoning, with its markers. Infinite while the span is open. */
  reasoningLength = 0;
  private readonly input = new TextCursor();
  private readonly span: ReasoningFormat;
  private readonly calls: CallReader | undefined;
  private readonly reading = this.read();
  private length = 0;
  private parts: Part[] = [];

  constructor(
    private readonly options: ParserOptions,
    private readonly callId: (index: number) => string,
  ) {
    this.span = options.reasoningFormat ?? think;
    this.calls =
      options.tools &&
      new CallReader(this.input, options.tools, {
        call: (name, id) => this.emitCall(name, id),
        arguments: (text) => this.emit('arguments', text),
        text: (text) => this.emit('text', text),
      });
  }

  /** Whether the last call went out without the end of its arguments. */
  get callCut(): boolean {
    return this.calls?.cut ?? false;
  }

  /** `final` is true for an output that the model has ended. */
  push(text: string, final: boolean | Ending): Part[] {
    this.input.rest += text;
    this.input.ending = final === true ? 'token' : final || undefined;
    this.length += countCodePoints(text);
    this.parts = [];
    this.reading.next();
    return this.parts;
  }

  private *read(): Reading<void> {
    const { input, span, calls } = this;
    const { reasoning, tools } = this.options;
    const opened = reasoning === 'possible' && (yield* this.eatMarker(span.open));
    const reasons = opened || reasoning === 'open';
    if (reasons) yield* this.readReasoning();
    const framing = reasons || (reasoning !== 'off' && span.answer) ? (span.framing ?? []) : [];
    const markers = span.answer && reasoning !== 'off' ? [span.open, ...framing] : framing;

    const bare = tools?.format.bare;
    if (bare && (yield* input.peek(...bare))) yield* calls?.read() ?? [];
    for (;;) {
      const marker = yield* input.until(
        [...(calls?.triggers ?? []), ...markers],
        (text) => this.emit('text', text),
        true,
      );
      if (marker === undefined) return;
      if (markers.includes(marker)) {
        yield* this.eatMarker(marker);
        if (marker === span.open) yield* this.readReasoning();
        continue;
      }
      const before = input.taken;
      if (yield* (calls as CallReader).read()) yield* input.span(/^\n+/);
      else if (input.taken === before) this.emit('text', input.take(input.rest.indexOf(marker) + marker.length));
    }
  }

  /** A call counts in a span that the model never closes. So what follows a trigger waits for the span's end. */
  private *readReasoning(): Reading<void> {
    const { input, span, options } = this;
    const triggers = options.tools?.enforced ? [] : (this.calls?.triggers ?? []);
    this.reasoningLength = Number.POSITIVE_INFINITY;
    let marker = yield* input.until([span.close, ...triggers], (text) => this.emit('reasoning', text), true);
    let held = '';
    if (marker !== span.close) marker = yield* input.until([span.close], (text) => (held += text), true);
    const call = marker || input.ending === 'cut' ? -1 : this.startOfCalls(held);
    this.emit('reasoning', call < 0 ? held : held.slice(0, call));
    if (call >= 0) input.giveBack(held.slice(call));
    else if (!marker) return;
    else yield* input.eat(marker);
    this.reasoningLength = this.length - countCodePoints(input.rest);
    yield* input.span(/^\n+/);
  }

  /** Where the first well-formed call in the output's last text begins, or -1. */
  private startOfCalls(text: string): number {
    if (!text) return -1;
    const parser = new MessageParser({ reasoning: 'off', tools: this.options.tools }, String);
    const parts = parser.push(text, this.input.ending as Ending);
    const first = parts.findIndex(({ kind }) => kind === 'call');
    return first < 0
      ? -1
      : parts.slice(0, first).reduce((sum, part) => sum + ('text' in part ? part.text.length : 0), 0);
  }

  private *eatMarker(marker: string): Reading<boolean> {
    if (!(yield* this.input.eat(marker))) return false;
    yield* this.input.span(/^\n+/);
    return true;
  }

  private emitCall(name: string, written: string | undefined): void {
    const { toolCalls } = this.message;
    const { format, earlier = 0 } = this.options.tools as CallOptions;
    const usual = this.callId(toolCalls.length);
    const made = format.callId?.({ usual, name, index: earlier + toolCalls.length });
    const id = [written, made].find((each) => each && !toolCalls.some((call) => call.id === each)) ?? usual;
    toolCalls.push({ id, name, arguments: '' });
    this.parts.push({ kind: 'call', id, name });
  }

  private emit(kind: 'reasoning' | 'text' | 'arguments', text: string): void {
    if (!text) return;
    const { message } = this;
    if (kind === 'text') message.content += text;
    else if (kind === 'reasoning') message.reasoning = (message.reasoning ?? '') + text;
    else (message.toolCalls.at(-1) as ToolCall).arguments += text;
    this.parts.push({ kind, text });
  }
}
