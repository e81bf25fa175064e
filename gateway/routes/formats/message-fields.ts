// The parts of a conversation that every route with messages spells alike.
import { z } from 'zod';
import { invalid } from '../../ground/errors.js';
import type { JsonDocument } from '../../ground/json/document.js';
import { type RawJson, toRawJson } from '../../ground/json/stringify.js';
import { unsupported } from '../../ground/validation.js';
import type { Conversation, Tool } from '../../resources/text/conversation.js';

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
