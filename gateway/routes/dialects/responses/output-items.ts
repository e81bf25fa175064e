import type { Part } from '../../../conversations/assistant/message-parser.js';

export type Emit = (type: string, fields: object) => void;

/** The tokens that a delta event accounts for. */
export interface Tokens {
  ids: number[] | undefined;
  logprobs: unknown[];
}

type Status = 'in_progress' | 'completed' | 'incomplete';

interface OpenItem {
  kind: 'reasoning' | 'text' | 'arguments';
  id: string;
  text: string;
  logprobs: unknown[];
  call?: { id: string; name: string };
}

const spellings = {
  reasoning: { prefix: 'rs', event: 'reasoning_text' },
  text: { prefix: 'msg', event: 'output_text' },
  arguments: { prefix: 'fc', event: 'function_call_arguments' },
};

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
    private readonly emit: Emit,
  ) {}

  add(part: Part, takeTokens: () => Tokens): void {
    if (part.kind === 'call') this.begin('arguments', part);
    else this.extend(this.open?.kind === part.kind ? this.open : this.begin(part.kind), part.text, takeTokens());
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
    this.emit(`${spellings[item.kind].event}.delta`, fields);
  }

  end(status: Status): void {
    const item = this.open;
    if (!item) return;
    const { kind, text, logprobs, call } = item;
    const result = call
      ? { name: call.name, arguments: text }
      : { text, logprobs: kind === 'text' ? logprobs : undefined };
    this.emit(`${spellings[kind].event}.done`, { ...this.place(item), ...result });
    if (!call) this.emit('content_part.done', { ...this.place(item), part: contentPart(item) });
    this.emit('output_item.done', { output_index: this.done.length, item: spell(item, status) });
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
  if (call) return { type: 'function_call', id, status, call_id: call.id, name: call.name, arguments: text };
  const content = status === 'in_progress' ? [] : [contentPart(item)];
  if (kind === 'text') return { type: 'message', id, status, role: 'assistant', content };
  return { type: 'reasoning', id, status, summary: [], content };
}
