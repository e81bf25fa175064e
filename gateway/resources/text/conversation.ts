import { ApiError } from '../../ground/errors.js';
import { isObject, JsonDocument } from '../../ground/json/document.js';
import { RawJson } from '../../ground/json/stringify.js';

export interface ToolCall {
  id: string;
  name: string;
  /** JSON text. */
  arguments: string;
}

/** A message of either dialect, without the differences that do not reach a template. */
export interface Message {
  role: string;
  content: string;
  name?: string;
  reasoning?: string;
  toolCalls?: ToolCall[];
  toolCallId?: string;
}

export interface Tool {
  name: string;
  /** The schema of its arguments. */
  parameters: RawJson | undefined;
  /** What the template is given. */
  definition: RawJson;
}

/** Everything that decides the text of a chat prompt. */
export interface Conversation {
  messages: Message[];
  tools: Tool[];
  /** `chat_template_kwargs`. */
  variables: RawJson | undefined;
  reasoningEffort: string | undefined;
  /** Whether the prompt opens a new assistant turn, stays inside the last message, or ends after it. */
  ending: 'generate' | 'continue' | 'none';
}

/** A call's arguments as a template wants them: parsed. Clients send no text for a call without arguments. */
export function parsedArguments(call: ToolCall): RawJson {
  const text = call.arguments.trim() || '{}';
  if (!isObject(new JsonDocument(text, `The arguments text of the call to ${call.name}`).value)) {
    throw new ApiError('invalid', `The arguments of the call to ${call.name} are not a JSON object`);
  }
  return new RawJson(text);
}

/** The messages with the assistant's answer added, or joined to the last one if that was being continued. */
export function withAnswer(messages: Message[], answer: Message, ending: Conversation['ending']): Message[] {
  const begun = ending === 'continue' ? messages.at(-1) : undefined;
  if (!begun) return [...messages, answer];
  return messages.with(-1, {
    ...answer,
    content: begun.content + answer.content,
    reasoning: begun.reasoning ?? answer.reasoning,
  });
}
