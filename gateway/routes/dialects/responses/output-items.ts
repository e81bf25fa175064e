import { freeFormInput } from '../../../conversations/assistant/free-form.js';
import type { Part } from '../../../conversations/assistant/message-parser.js';
import { RawJson } from '../../../ground/json/stringify.js';
import type { Callable, ToolName } from './tools.js';

export type Emit = (type: string, fields: object) => void;

/** The tokens that a delta event accounts for. */
export interface Tokens {
  ids: number[] | undefined;
  logprobs: unknown[];
}

type Status = 'in_progress' | 'completed' | 'incomplete';

interface OpenItem {
  kind: 'reasoning' | 'text' | 'arguments' | 'input' | 'search';
  id: string;
  text: string;
  logprobs: unknown[];
  /** A search has no delta events, so its tokens wait for its end. */
  heldIds?: number[];
  call?: ToolName & { id: string };
}

const spellings = {
  reasoning: { prefix: 'rs', event: 'reasoning_text' },
  text: { prefix: 'msg', event: 'output_text' },
  arguments: { prefix: 'fc', event: 'function_call_arguments' },
  input: { prefix: 'ctc', event: 'custom_tool_call_input' },
  search: { prefix: 'tsc', event: undefined },
};

const callKinds = { function: 'arguments', custom: 'input', tool_search: 'search' } as const;

/** An item's ID holds its response's, so that a reference to it can be looked up. */
export function locateItem(id: string): { responseId: string; index: number } {
  const [, exchange, index] = id.split('_');
  return { responseId: `resp_${exchange}`, index: Number(index) };
}

/** Builds a response's output from a message's parts, and announces each step. One item is open at a time. */
export class OutputItems {
  readonly done: object[] = [];
  private open: OpenItem | undefined;

  constructor(
    private readonly exchangeId: string,
    private readonly callables: Callable[],
    private readonly emit: Emit,
  ) {}

  add(part: Part, takeTokens: () => Tokens): void {
    if (part.kind === 'call') {
      const tool = this.callables.find(({ shown }) => shown.name === part.name);
      const call = { id: part.id, name: tool?.name ?? part.name, namespace: tool?.namespace };
      this.begin(callKinds[tool?.type ?? 'function'], call);
    } else if (part.kind === 'arguments' && this.open) {
      // The parser gives a custom tool's arguments in one piece, and has checked them.
      this.extend(
        this.open,
        this.open.kind === 'input' ? (freeFormInput(part.text) as string) : part.text,
        takeTokens(),
      );
    } else this.extend(this.open?.kind === part.kind ? this.open : this.begin(part.kind), part.text, takeTokens());
  }

  /** An item that has no deltas. Its tokens are on its end. */
  addWhole(type: string, prefix: string, fields: object, { ids }: Tokens): void {
    const output_index = this.done.length;
    const item = { type, id: `${prefix}_${this.exchangeId}_${output_index}`, ...fields };
    this.emit('output_item.added', { output_index, item });
    this.emit('output_item.done', { output_index, item, token_ids: ids });
    this.done.push(item);
  }

  get inCall(): boolean {
    return this.open?.call !== undefined;
  }

  get openKind(): OpenItem['kind'] | undefined {
    return this.open?.kind;
  }

  /** Tokens that brought no text, such as a marker or the EOS, still need an event. */
  account(tokens: Tokens): void {
    const item = this.open ?? this.begin('text');
    if (tokens.ids?.length || tokens.logprobs.length > 0) this.extend(item, '', tokens);
  }

  private begin(kind: OpenItem['kind'], call?: OpenItem['call']): OpenItem {
    this.end('completed');
    const item = {
      kind,
      id: `${spellings[kind].prefix}_${this.exchangeId}_${this.done.length}`,
      text: '',
      logprobs: [],
      call,
    };
    this.open = item;
    this.emit('output_item.added', { output_index: this.done.length, item: spell(item, 'in_progress') });
    if (!call) this.emit('content_part.added', { ...this.place(item), part: contentPart(item) });
    return item;
  }

  private extend(item: OpenItem, delta: string, { ids, logprobs }: Tokens): void {
    item.text += delta;
    for (const entry of logprobs) item.logprobs.push(entry);
    const fields = {
      ...this.place(item),
      delta,
      logprobs: item.kind === 'text' ? logprobs : undefined,
      token_ids: ids,
    };
    const { event } = spellings[item.kind];
    if (event) this.emit(`${event}.delta`, fields);
    else item.heldIds = ids && [...(item.heldIds ?? []), ...ids];
  }

  end(status: Status): void {
    const item = this.open;
    if (!item) return;
    const { kind, text, logprobs, call } = item;
    const result = call
      ? { name: kind === 'arguments' ? call.name : undefined, [kind]: text }
      : { text, logprobs: kind === 'text' ? logprobs : undefined };
    const { event } = spellings[kind];
    if (event) this.emit(`${event}.done`, { ...this.place(item), ...result });
    if (!call) this.emit('content_part.done', { ...this.place(item), part: contentPart(item) });
    this.emit('output_item.done', {
      output_index: this.done.length,
      item: spell(item, status),
      token_ids: item.heldIds,
    });
    this.done.push(spell(item, status));
    this.open = undefined;
  }

  private place({ id, call }: OpenItem) {
    return { item_id: id, output_index: this.done.length, content_index: call ? undefined : 0 };
  }
}

function contentPart({ kind, text, logprobs }: OpenItem) {
  return kind === 'text' ? { type: 'output_text', text, annotations: [], logprobs } : { type: 'reasoning_text', text };
}

function spell(item: OpenItem, status: Status) {
  const { id, kind, call, text } = item;
  if (call && kind === 'search') {
    const search = { execution: 'client', arguments: new RawJson(text.replace(/[\r\n]/g, '') || '{}') };
    return { type: 'tool_search_call', id, status, call_id: call.id, ...search };
  }
  if (call) {
    const type = kind === 'input' ? 'custom_tool_call' : 'function_call';
    return { type, id, status, call_id: call.id, name: call.name, namespace: call.namespace, [kind]: text };
  }
  const content = status === 'in_progress' ? [] : [contentPart(item)];
  if (kind === 'text') return { type: 'message', id, status, role: 'assistant', content };
  return { type: 'reasoning', id, status, summary: [], content };
}
