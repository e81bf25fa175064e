import type { Tool } from '../../resources/text/conversation.js';
import { freeFormInput } from './free-form.js';
import { readJson } from './syntax/json-pieces.js';
import { type Draft, readAll } from './syntax/pieces.js';
import type { Reading, TextCursor } from './syntax/text-cursor.js';
import type { ToolFormat } from './syntax/tool-format.js';

export interface CallOptions {
  format: ToolFormat;
  /** Their schemas give arguments their types. */
  tools?: Tool[];
  /** A call to any other name is text. Undefined takes every name. */
  names: string[] | undefined;
  parallel: boolean;
  /** A grammar makes every call well-formed, so its arguments can go out before it is complete. */
  enforced: boolean;
  /** Calls are held back even so. */
  wholeCalls?: boolean;
  /** The tools that take one text. Their calls are always held back, and are text unless they have just that. */
  freeForm?: string[];
  /** How many calls the conversation has before this message. */
  earlier?: number;
}

export interface CallSink {
  call(name: string, writtenId: string | undefined): void;
  arguments(text: string): void;
  text(text: string): void;
}

class Call implements Draft {
  name = '';
  id: string | undefined;
  arguments = '';
  announced = false;

  constructor(
    private readonly options: CallOptions,
    private readonly sink: CallSink,
  ) {}

  get tool(): Tool | undefined {
    return this.options.tools?.find(({ name }) => name === this.name);
  }

  get enforced(): boolean {
    return this.options.enforced;
  }

  write(text: string): void {
    const { enforced, wholeCalls, freeForm } = this.options;
    if (!this.announced && enforced && !wholeCalls && !freeForm?.includes(this.name)) {
      this.sink.call(this.name, this.id);
      this.announced = true;
    }
    if (this.announced) this.sink.arguments(text);
    else this.arguments += text;
  }
}

/** Reads one message's calls. Each is held back until it is known to be well-formed, since a stream cannot take one back. */
export class CallReader {
  /** Whether the last call went out without the end of its arguments. */
  cut = false;
  private count = 0;

  constructor(
    private readonly input: TextCursor,
    private readonly options: CallOptions,
    private readonly sink: CallSink,
  ) {}

  /** The texts at which another call may begin. */
  get triggers(): string[] {
    return this.options.parallel || this.count === 0 ? this.options.format.triggers : [];
  }

  /** Reads a call, or a list of them. What is none goes out as text. Returns whether it ended with a call. */
  *read(): Reading<boolean> {
    const { input, options, sink } = this;
    const { list, call: syntax, separator, bare = [] } = options.format;
    const marked = !(yield* input.peek(...bare));
    let call = new Call(options, sink);
    let accepted = false;
    let closed = false;
    input.startRecording();
    const opened = yield* readAll(list?.open ?? [], input, call);
    while (opened && !closed && (yield* readAll(syntax, input, call))) {
      accepted = this.settle(call, input.stopRecording(), marked);
      if (!list) return accepted;
      input.startRecording();
      call = new Call(options, sink);
      if (separator.trim()) yield* input.eat(separator.trim());
      const [first] = list.close;
      closed = first !== undefined && (yield* readAll(list.close, input, call));
      closed ||= yield* input.endsWithin(typeof first === 'string' ? first.trim() : '');
    }
    const rest = input.stopRecording();
    this.cut = call.announced;
    if (this.cut) yield* input.until([], () => {});
    if (this.cut || (accepted && (closed || rest === ''))) return true;
    sink.text(rest);
    return false;
  }

  /** With no marker before it, only a known name tells a call from other text. */
  private settle(call: Call, text: string, marked: boolean): boolean {
    const { names, parallel, freeForm } = this.options;
    const accepted =
      call.announced ||
      ((parallel || this.count === 0) &&
        (names ? names.includes(call.name) : marked || call.tool !== undefined) &&
        readJson(call.arguments) !== undefined &&
        (!freeForm?.includes(call.name) || freeFormInput(call.arguments) !== undefined));
    if (!accepted) this.sink.text(text);
    else if (!call.announced) {
      this.sink.call(call.name, call.id);
      this.sink.arguments(call.arguments);
    }
    if (accepted) this.count++;
    return accepted;
  }
}
