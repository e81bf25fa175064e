import { countCodePoints } from '../../generation/code-points.js';
import { startOfPartial } from '../../generation/stop-strings.js';
import type { Message, ToolCall } from '../../resources/text/conversation.js';
import { CallScanner } from './call-scanner.js';
import { freeFormInput } from './free-form.js';
import type { ToolFormat } from './tool-formats.js';

export const think = { open: '<think>', close: '</think>' };

export interface ParserOptions {
  /** Whether the output may open with a reasoning span, or is inside one that the prompt opened. */
  reasoning: 'off' | 'possible' | 'open';
  tools?: {
    format: ToolFormat;
    /** A call to any other name is text. Undefined takes every name. */
    names: string[] | undefined;
    parallel: boolean;
    /** A grammar makes every call well-formed, so its arguments can go out before it is complete. */
    enforced: boolean;
    /** The tools that take one text. Their calls are always held back, and are text unless they have just that. */
    freeForm?: string[];
  };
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
  /** Whether the last call went out without the end of its arguments. */
  callCut = false;
  /** Handles what it can of the buffer, and returns whether there is more to do. */
  private state: () => boolean;
  private buffer = '';
  private length = 0;
  private final = false;
  private afterMarker = false;
  private parts: Part[] = [];

  constructor(
    private readonly options: ParserOptions,
    private readonly callId: (index: number) => string,
  ) {
    this.state = { off: this.atContent, possible: this.atStart, open: this.inReasoning }[options.reasoning];
  }

  push(text: string, final: boolean): Part[] {
    this.buffer += text;
    this.length += countCodePoints(text);
    this.final = final;
    this.parts = [];
    while (this.state());
    return this.parts;
  }

  private atStart(): boolean {
    const opened = this.takeLeading(think.open);
    if (opened === undefined) return false;
    this.afterMarker = Boolean(opened);
    return this.enter(opened ? this.inReasoning : this.atContent);
  }

  private inReasoning(): boolean {
    this.reasoningLength = Number.POSITIVE_INFINITY;
    if (!this.emitUntil('reasoning', think.close)) return false;
    this.reasoningLength = this.length - countCodePoints(this.buffer);
    this.afterMarker = true;
    return this.enter(this.atContent);
  }

  private atContent(): boolean {
    const format = this.options.tools?.format;
    if (!format?.bare) return this.enter(this.inText);
    this.skipMarkerNewlines();
    const opened = this.takeLeading(format.open);
    return opened !== undefined && this.enterCall(opened);
  }

  private inText(): boolean {
    const { tools } = this.options;
    const wanted = tools && !tools.format.bare && (tools.parallel || this.message.toolCalls.length === 0);
    const opened = this.emitUntil('text', wanted ? tools.format.open : '');
    return opened !== '' && this.enterCall(opened);
  }

  /** A call is held back until it is known to be well-formed, since a stream cannot take one back. */
  private enterCall(opened: string): boolean {
    const { format, names, enforced, freeForm = [] } = this.options.tools as Required<ParserOptions>['tools'];
    const scanner = new CallScanner();
    let announced = false;
    return this.enter(() => {
      this.buffer = scanner.scan(this.buffer);
      if (enforced && scanner.name !== undefined && !freeForm.includes(scanner.name)) {
        if (!announced) this.emitCall(scanner.name);
        announced = true;
        this.callCut = scanner.state !== 'closed';
        this.emit('arguments', scanner.takeArguments());
      }
      if (scanner.state === 'open' && !this.final) return false;
      const closed = scanner.state === 'closed' ? this.takeClose(format.close) : false;
      if (closed === undefined) return false;

      const call = closed !== false && !announced ? scanner.parse() : undefined;
      const accepted =
        call !== undefined &&
        (!names || names.includes(call.name)) &&
        (!freeForm.includes(call.name) || freeFormInput(call.arguments) !== undefined);
      if (accepted) {
        this.emitCall(call.name);
        this.emit('arguments', call.arguments);
      } else if (!announced) this.emit('text', opened + scanner.text + (closed || ''));
      this.afterMarker = accepted || announced;
      return this.enter(this.inText);
    });
  }

  /** Takes the end of a call: its marker, or the end of the output. False if other text follows, undefined to wait. */
  private takeClose(marker: string): string | false | undefined {
    const taken = marker && this.takeLeading(marker);
    if (taken !== '') return taken;
    const rest = this.buffer.trimStart();
    if (!marker.startsWith(rest)) return false;
    return this.final ? this.take(this.buffer.length) : undefined;
  }

  /** Takes `marker` and the white space before it from the buffer's start. Empty if it is not there, undefined to wait. */
  private takeLeading(marker: string): string | undefined {
    const rest = this.buffer.trimStart();
    if (rest.startsWith(marker)) return this.take(this.buffer.length - rest.length + marker.length);
    return marker.startsWith(rest) && !this.final ? undefined : '';
  }

  /** Emits the text before `marker`. Takes and returns the marker with the newlines before it, if it has come. */
  private emitUntil(kind: 'text' | 'reasoning', marker: string): string {
    this.skipMarkerNewlines();
    const found = marker ? this.buffer.indexOf(marker) : -1;
    let end = this.buffer.length;
    if (found >= 0 || (marker && !this.final)) {
      end = found >= 0 ? found : startOfPartial(this.buffer, marker);
      while (this.buffer[end - 1] === '\n') end--;
    }
    this.emit(kind, this.take(end));
    return found >= 0 ? this.take(found - end + marker.length) : '';
  }

  private skipMarkerNewlines(): void {
    if (!this.afterMarker) return;
    this.buffer = this.buffer.replace(/^\n+/, '');
    this.afterMarker = this.buffer === '';
  }

  private take(length: number): string {
    const taken = this.buffer.slice(0, length);
    this.buffer = this.buffer.slice(length);
    return taken;
  }

  private enter(state: () => boolean): true {
    this.state = state;
    return true;
  }

  private emitCall(name: string): void {
    const id = this.callId(this.message.toolCalls.length);
    this.message.toolCalls.push({ id, name, arguments: '' });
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
