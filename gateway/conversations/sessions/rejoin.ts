import type { Message } from '../../resources/text/conversation.js';

/** The calls of one reply have IDs that differ only in their last number. */
const replyOf = ({ toolCalls }: Message) => toolCalls?.[0]?.id.match(/^(call_\w+_\d+)_\d+$/)?.[1];

/**
 * Puts together the replies that an agent has split: into messages in a row, or into one for each call, with the
 * results in between. Undefined if there are none.
 */
export function rejoin(messages: Message[]): Message[] | undefined {
  const joined: Message[] = [];
  /** The last assistant's message, while only results have followed it. */
  let open: Message | undefined;
  for (const message of messages) {
    if (message.role !== 'assistant') {
      joined.push(message);
      if (message.role !== 'tool') open = undefined;
    } else if (open && (open === joined.at(-1) || (replyOf(message) && replyOf(message) === replyOf(open)))) {
      // Some agents repeat the text and the reasoning with each call.
      if (message.content !== open.content || !message.toolCalls?.length) open.content += message.content;
      if (message.reasoning && message.reasoning !== open.reasoning) {
        open.reasoning = (open.reasoning ?? '') + message.reasoning;
      }
      for (const call of message.toolCalls ?? []) open.toolCalls?.push(call);
    } else {
      open = { ...message, toolCalls: [...(message.toolCalls ?? [])] };
      joined.push(open);
    }
  }
  return joined.length < messages.length ? joined : undefined;
}
