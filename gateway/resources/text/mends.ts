// Some templates refuse calls as agents send them. Where one has, the messages are given to it once more, mended.
import { createHash } from 'node:crypto';
import type { Message } from './conversation.js';

/** Nine letters and digits, as Mistral's templates demand. */
export function shortCallId(id: string): string {
  if (/^[a-zA-Z0-9]{9}$/.test(id)) return id;
  return createHash('sha256').update(id).digest('base64').replace(/\W/g, '').slice(0, 9);
}

/** DeepSeek's templates join a call's arguments to other text, so they need them as text. */
export const joinsArguments = (source: string) => /\+ *tool\['function']\['arguments'] *\+/.test(source);

export function mendMessage(message: Message, source: string): Message {
  let { content, reasoning, toolCalls, toolCallId } = message;
  if (/id *\| *length *(!=|<) *9/.test(source)) {
    toolCalls = toolCalls?.map((call) => ({ ...call, id: shortCallId(call.id) }));
    toolCallId &&= shortCallId(toolCallId);
  }
  // gpt-oss's template has one place for both.
  if (toolCalls?.length && content && reasoning && source.includes('message.content and message.thinking')) {
    reasoning = `${reasoning}\n\n${content}`;
    content = '';
  }
  return { ...message, content, reasoning, toolCalls, toolCallId };
}
