import { LRUCache } from 'lru-cache';
import { imageSources, type Message } from '../../../resources/text/conversation.js';
import type { History } from './create.js';

/** A connection remembers this many lanes, and forgets the one that it used longest ago. */
const mostLanes = 64;

/** One connection's last response in each lane, if the store does not have it. */
export interface Memory {
  get(id: string): History | undefined;
  /** Without a history, the lane is only cleared. */
  set(lane: string | undefined, id: string, history: History | undefined): void;
  delete(id: string): void;
  close(): void;
}

function bytesOf(messages: Message[]): number {
  const texts = messages.flatMap(({ content, reasoning = '', toolCalls = [] }) => [
    content,
    reasoning,
    ...toolCalls.map((call) => call.arguments),
  ]);
  const all = [...texts, ...imageSources(messages).map(({ url }) => url)];
  return all.reduce((sum, text) => sum + 2 * text.length + 64, 64);
}

/** A request puts what it fetches in its images' sources, which would grow a history past its counted size. */
const withOwnSources = ({ place, messages }: History): History => ({
  place,
  messages: messages.map((message) =>
    message.parts
      ? { ...message, parts: message.parts.map((part) => (typeof part === 'string' ? part : { ...part })) }
      : message,
  ),
});

/** What sockets remember of responses with `store: false`. They share a bound, past which the oldest are forgotten. */
export class UnkeptResponses {
  private readonly histories: LRUCache<string, History>;

  constructor(bytes: number) {
    this.histories = new LRUCache({ maxSize: Math.ceil(bytes), sizeCalculation: ({ messages }) => bytesOf(messages) });
  }

  open(): Memory {
    const { histories } = this;
    const lanes = new LRUCache<string, string>({ max: mostLanes, dispose: (id) => histories.delete(id) });
    const isOwn = (id: string) => lanes.find((each) => each === id) !== undefined;
    let closed = false;
    return {
      get(id) {
        const history = isOwn(id) ? histories.get(id) : undefined;
        return history && withOwnSources(history);
      },
      set(lane, id, history) {
        if (closed) return;
        lanes.set(lane ?? '', id);
        if (history) histories.set(id, history);
      },
      delete: (id) => isOwn(id) && histories.delete(id),
      close() {
        closed = true;
        lanes.clear();
      },
    };
  }
}
