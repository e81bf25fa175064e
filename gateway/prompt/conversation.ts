import { z } from 'zod';
import { ApiError, invalid } from '../errors.js';
import { unsupported } from '../http/validation.js';
import { isObject, JsonDocument } from '../json/document.js';
import { RawJson } from '../json/stringify.js';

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

/** The template's options, as every route that takes messages spells them. */
export const templateFields = {
  chat_template_kwargs: z.record(z.string(), z.unknown()).optional(),
  add_generation_prompt: z.boolean().optional(),
  continue_final_message: z.boolean().optional(),
  add_special_tokens: z.boolean().optional(),
  reasoning_effort: z.string().optional(),
  reasoning: z.object({ effort: z.string().nullish() }).optional(),
  chat_template: unsupported(),
  documents: unsupported(),
};

export function templateOptions(
  fields: z.infer<z.ZodObject<typeof templateFields>>,
  document: JsonDocument,
): Omit<Conversation, 'messages' | 'tools'> {
  if (fields.continue_final_message && fields.add_generation_prompt) {
    throw invalid('continue_final_message', 'cannot be combined with add_generation_prompt');
  }
  return {
    variables: fields.chat_template_kwargs && document.source(['chat_template_kwargs']),
    reasoningEffort: fields.reasoning_effort ?? fields.reasoning?.effort ?? undefined,
    ending: fields.continue_final_message ? 'continue' : fields.add_generation_prompt === false ? 'none' : 'generate',
  };
}

const textPart = z.object({
  type: z.enum(['text', 'input_text', 'output_text', 'refusal'], {
    error: (issue) => `${String(issue.input)} content is not supported, only text`,
  }),
  text: z.string().optional(),
  refusal: z.string().nullish(),
});

export const contentField = z.union([z.string(), z.array(textPart)], 'expected a string or a list of text parts');

export function joinContent(content: z.infer<typeof contentField> | null | undefined): string {
  return Array.isArray(content) ? content.map((part) => part.text ?? part.refusal ?? '').join('\n') : (content ?? '');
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
