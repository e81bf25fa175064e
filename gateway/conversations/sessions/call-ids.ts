import type { Conversation } from '../../resources/text/conversation.js';
import type { Link } from './lineage.js';

/**
 * Gives the parent's calls and their results the IDs that they first had. Some models write a call's ID, and know its
 * result by that. The prompt has the model's own tokens, so an agent's new IDs would name calls that are not there.
 */
export function withSampledCallIds(conversation: Conversation, { index, head }: Link): Conversation {
  const { messages } = conversation;
  const calls = messages[index]?.toolCalls ?? [];
  const sampled = new Map(calls.map(({ id }, at) => [id, head.callIds[at] as string]));
  if (sampled.size !== head.callIds.length || [...sampled].every(([sent, own]) => sent === own)) return conversation;
  const next = messages.findIndex(({ role }, at) => at > index && role === 'assistant');
  const restored = messages.map((message, at) => {
    if (at === index)
      return { ...message, toolCalls: calls.map((call) => ({ ...call, id: sampled.get(call.id) as string })) };
    const toolCallId = at > index && (next < 0 || at < next) && sampled.get(message.toolCallId ?? '');
    return toolCallId ? { ...message, toolCallId } : message;
  });
  return { ...conversation, messages: restored };
}
