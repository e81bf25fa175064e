import { parse } from 'jsonc-parser';
import { type Image, type ImageSource, isRead } from '../../ground/image.js';
import { isObject, JsonDocument } from '../../ground/json/document.js';
import { RawJson, toRawJson } from '../../ground/json/stringify.js';

export interface ToolCall {
  id: string;
  name: string;
  /** JSON text. */
  arguments: string;
}

export type Part = string | ImageSource;

/** A message of either dialect, without the differences that do not reach a template. */
export interface Message {
  role: string;
  content: string;
  /** Only in a message with images: these and its texts, in order. `content` then has the texts alone. */
  parts?: Part[];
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
  /** Arguments that a client may add to a call when it sends it back. */
  defaults?: Map<string, unknown>;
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

/**
 * A call's arguments as a template wants them: parsed. Clients send no text for a call without arguments. What is no
 * JSON object, as when the call was cut off, stays text, or with `mend` becomes as much of an object as it holds.
 */
export function parsedArguments(call: ToolCall, mend = false): RawJson | string {
  const text = call.arguments.trim() || '{}';
  try {
    if (isObject(new JsonDocument(text, 'The arguments').value)) return new RawJson(text);
  } catch {}
  if (!mend) return call.arguments;
  const mended: unknown = parse(text);
  return toRawJson(isObject(mended) ? mended : {});
}

export const imageSources = (messages: Message[]) =>
  messages.flatMap(({ parts = [] }) => parts.filter((part) => typeof part !== 'string'));

function asRead(source: ImageSource): Image {
  if (isRead(source)) return source;
  throw new Error('An image has not been read');
}

/** For messages whose images have been read. */
export const imagesOf = (messages: Message[]) => imageSources(messages).map(asRead);

/** A message's parts, with each image's ID in its place. */
export const namedParts = ({ parts }: Message) =>
  parts?.map((part) => (typeof part === 'string' ? part : { image: asRead(part).id }));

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
