// The parts of a conversation that every route with messages spells alike.
import { z } from 'zod';
import { thinkingBudgetField } from '../../generation/settings/fields.js';
import { invalid } from '../../ground/errors.js';
import type { JsonDocument } from '../../ground/json/document.js';
import { type RawJson, toRawJson } from '../../ground/json/stringify.js';
import { unsupported } from '../../ground/validation.js';
import type { Conversation, Message, Part, Tool } from '../../resources/text/conversation.js';
import { type ImagePart, imagePart, sourceOfPart } from './image-fields.js';

export const functionType = z.literal('function', 'only function tools are supported');

/** Templates are written for chat's nested form of a tool. */
export function functionTool(fields: {
  name: string;
  description: string | null | undefined;
  parameters: RawJson | undefined;
  input_examples?: RawJson;
}): Tool {
  const definition = { type: 'function', function: { ...fields, description: fields.description ?? undefined } };
  return { name: fields.name, parameters: fields.parameters, definition: toRawJson(definition) };
}

/** The template's options, as every route that takes messages spells them. */
export const templateFields = {
  chat_template_kwargs: z.record(z.string(), z.unknown()).optional(),
  add_generation_prompt: z.boolean().optional(),
  continue_final_message: z.boolean().optional(),
  add_special_tokens: z.boolean().optional(),
  reasoning_effort: z.string().optional(),
  reasoning: z
    .object({ effort: z.string().nullish(), max_tokens: thinkingBudgetField.nullish(), mode: unsupported('standard') })
    .optional(),
  thinking: z
    .object({
      type: z.enum(['enabled', 'adaptive', 'disabled', 'between_tools']).nullish(),
      effort: z.string().nullish(),
      budget_tokens: thinkingBudgetField.nullish(),
    })
    .optional(),
  include_reasoning: z.literal(true, 'is not supported').optional(),
  task: unsupported(),
  chat_template: unsupported(),
  documents: unsupported(),
};

type TemplateFields = z.infer<z.ZodObject<typeof templateFields>> & { output_config?: { effort?: string | null } };

/** `high` is Anthropic's default for thinking that is on. With none of these fields, the template decides. */
function effortOf({ thinking, reasoning, reasoning_effort: effort, output_config: config }: TemplateFields) {
  const given = thinking?.effort ?? effort ?? reasoning?.effort;
  // No template can think between calls alone, so that is off, as in vLLM.
  const off = thinking?.type === 'disabled' || thinking?.type === 'between_tools';
  return given ?? (off ? 'none' : (config?.effort ?? (thinking?.type ? 'high' : undefined)));
}

export function templateOptions(
  fields: TemplateFields,
  document: JsonDocument,
): Omit<Conversation, 'messages' | 'tools'> {
  if (fields.continue_final_message && fields.add_generation_prompt) {
    throw invalid('continue_final_message', 'cannot be combined with add_generation_prompt');
  }
  return {
    variables: fields.chat_template_kwargs && document.source(['chat_template_kwargs']),
    reasoningEffort: effortOf(fields),
    ending: fields.continue_final_message ? 'continue' : fields.add_generation_prompt === false ? 'none' : 'generate',
  };
}

const textPart = z.object({
  type: z.enum(['text', 'input_text', 'output_text', 'refusal']),
  text: z.string().optional(),
  refusal: z.string().nullish(),
});

const contentPart = z.discriminatedUnion('type', [textPart, imagePart], {
  error: ({ input }) => `${String(Object(input).type)} content is not supported, only text and images`,
});

export const contentField = z.union([z.string(), z.array(contentPart)], 'expected a string or a list of parts');

export type ContentPart = z.infer<typeof textPart> | ImagePart;

type Content = string | ContentPart[] | null | undefined;

const isText = (part: ContentPart): part is z.infer<typeof textPart> => !part.type.includes('image');

/** Texts are joined by newlines. In a message with images, the template gets the parts as they are. */
export function toContent(content: Content): Pick<Message, 'content' | 'parts'> {
  if (!Array.isArray(content)) return { content: content ?? '' };
  const parts = content.map((part): Part => (isText(part) ? (part.text ?? part.refusal ?? '') : sourceOfPart(part)));
  const text = parts.filter((part) => typeof part === 'string').join('\n');
  return content.every(isText) ? { content: text } : { content: text, parts };
}

/** For content that is all text, as an assistant's is. */
export function joinContent(given: Content): string {
  const { content, parts } = toContent(given);
  if (parts) throw invalid('messages', "an assistant's message cannot have an image");
  return content;
}

export const contentFor = (role: string, content: Content) =>
  role === 'assistant' ? { content: joinContent(content) } : toContent(content);
