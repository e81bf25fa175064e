// Puts together the replies that an agent has split: into messages in a row, or into one for each call, with the
// results in between.
import { forEachInSlices } from '../../ground/time-slices.js';
import type { Conversation, Message, Tool, ToolCall } from '../../resources/text/conversation.js';
import { extendOutline } from './history.js';
import { callsDigest } from './likeness.js';
import type { OutlinedHead } from './session-format.js';

/** The outline of a conversation before its first message, and the stored replies to any outline. */
interface Replies {
  start: string;
  to(outline: string): Promise<OutlinedHead[]>;
}

/** Our usual IDs for the calls of one reply differ only in their last number. */
const replyOf = ({ toolCalls }: Message) => toolCalls?.[0]?.id.match(/^(call_\w+_\d+)_\d+$/)?.[1];

/** Undefined if no reply was split. */
export async function rejoin({ messages, tools }: Conversation, replies: Replies): Promise<Message[] | undefined> {
  const joined: Message[] = [];
  /** The last assistant's message, while only results have followed it, and the replies that it could be. */
  let open: Message | undefined;
  let stored: OutlinedHead[] | undefined;
  let outline = replies.start;
  let outlined = 0;

  /** Where IDs do not tell, the session does. If it also has a reply that ended here, nothing is guessed. */
  async function isPartOf(begun: Message, message: Message, at: number): Promise<boolean> {
    if (!begun.toolCalls?.length || !message.toolCalls?.length) return false;
    if (replyOf(begun) && replyOf(message)) return replyOf(begun) === replyOf(message);
    const before = joined.slice(outlined, joined.lastIndexOf(begun));
    outlined += before.length;
    await forEachInSlices(before, (each) => (outline = extendOutline(outline, each)));
    stored ??= await replies.to(outline);
    const counts = fittingCounts(stored, begun.toolCalls, callsFrom(messages, at), tools);
    return counts.length > 0 && !counts.includes(begun.toolCalls.length);
  }

  for (const [at, message] of messages.entries()) {
    if (message.role !== 'assistant') {
      joined.push(message);
      if (message.role !== 'tool') open = undefined;
    } else if (open && (open === joined.at(-1) || (await isPartOf(open, message, at)))) {
      // Some agents repeat the text and the reasoning with each call.
      if (message.content !== open.content || !message.toolCalls?.length) open.content += message.content;
      if (message.reasoning && message.reasoning !== open.reasoning) {
        open.reasoning = (open.reasoning ?? '') + message.reasoning;
      }
      for (const call of message.toolCalls ?? []) open.toolCalls?.push(call);
    } else {
      open = { ...message, toolCalls: [...(message.toolCalls ?? [])] };
      stored = undefined;
      joined.push(open);
    }
  }
  return joined.length < messages.length ? joined : undefined;
}

/** The calls from the message at `start` on, for as long as only results come between them. */
function* callsFrom(messages: Message[], start: number): Generator<ToolCall> {
  for (let at = start; messages[at]?.role === 'assistant' || messages[at]?.role === 'tool'; at++) {
    yield* messages[at]?.toolCalls ?? [];
  }
}

/** How many calls those of the replies have, whose calls are `begun` and then the first of `later`, if any. */
function fittingCounts(replies: OutlinedHead[], begun: ToolCall[], later: Iterator<ToolCall>, tools: Tool[]): number[] {
  const calls = [...begun];
  const counts = new Set(replies.map(({ callIds }) => callIds.length).filter((count) => count >= begun.length));
  return [...counts].filter((count) => {
    while (calls.length < count) {
      const next = later.next();
      if (next.done) return false;
      calls.push(next.value);
    }
    const sent = callsDigest(calls.slice(0, count), tools);
    return replies.some(({ likeness }) => likeness.calls === sent);
  });
}
