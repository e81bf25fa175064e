import type { Part } from '../../../conversations/assistant/message-parser.js';
import { RawJson } from '../../../ground/json/stringify.js';

interface OpenBlock {
  kind: 'reasoning' | 'text' | 'arguments';
  text: string;
  call?: { id: string; name: string };
}

const deltas = {
  reasoning: (thinking: string) => ({ type: 'thinking_delta', thinking }),
  text: (text: string) => ({ type: 'text_delta', text }),
  arguments: (partial_json: string) => ({ type: 'input_json_delta', partial_json }),
};

/** Builds a message's content from its parts, and announces each step. One block is open at a time. */
export class ContentBlocks {
  readonly done: object[] = [];
  private open: OpenBlock | undefined;

  /** Nothing checks the `signature`, but some clients drop a thinking block that has none. */
  constructor(
    private readonly signature: string,
    private readonly emit: (type: string, fields: object) => void,
  ) {}

  add(part: Part): void {
    if (part.kind === 'call') {
      this.begin('arguments', part);
      return;
    }
    const block = this.open?.kind === part.kind ? this.open : this.begin(part.kind);
    block.text += part.text;
    this.announce('delta', { delta: deltas[part.kind](part.text) });
  }

  end(): void {
    const { open, signature } = this;
    if (!open) return;
    if (open.kind === 'reasoning') this.announce('delta', { delta: { type: 'signature_delta', signature } });
    this.announce('stop', {});
    this.done.push(spell(open, signature));
    this.open = undefined;
  }

  private begin(kind: OpenBlock['kind'], call?: OpenBlock['call']): OpenBlock {
    this.end();
    this.open = { kind, text: '', call };
    this.announce('start', { content_block: spell(this.open, '') });
    return this.open;
  }

  private announce(step: string, fields: object): void {
    this.emit(`content_block_${step}`, { index: this.done.length, ...fields });
  }
}

function spell({ kind, text, call }: OpenBlock, signature: string) {
  if (kind === 'reasoning') return { type: 'thinking', thinking: text, signature };
  if (!call) return { type: 'text', text, citations: null };
  return {
    type: 'tool_use',
    id: call.id,
    name: call.name,
    input: new RawJson(text || '{}'),
    caller: { type: 'direct' },
  };
}
