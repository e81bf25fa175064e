import { z } from 'zod';
import type { OutputRequest } from '../../../conversations/assistant/output-plan.js';
import { nameField, requestedBudget, samplingFields, topLogprobsField } from '../../../generation/settings/fields.js';
import {
  requestedGrammar,
  schemaField,
  structuredOutputFields,
} from '../../../generation/settings/structured-output.js';
import type { JsonDocument } from '../../../ground/json/document.js';
import { toRawJson } from '../../../ground/json/stringify.js';
import { limits } from '../../../ground/limits.js';
import { unsupported } from '../../../ground/validation.js';
import type { Tool } from '../../../resources/text/conversation.js';
import { clientFields, streamOptionsField } from '../../formats/envelope.js';
import { functionType, templateFields } from '../../formats/message-fields.js';
import { tokenFlagFields } from '../../formats/token-fields.js';
import { requestFields } from '../../http/caller.js';
import { inputItem } from './items.js';

const tool = z.object({
  type: functionType,
  name: nameField.min(1),
  description: z.string().nullish(),
  parameters: schemaField.nullish(),
  strict: z.boolean().nullish(),
});

const mode = z.enum(['none', 'auto', 'required']);
const namedTool = z.object({ type: functionType, name: z.string() });

const toolChoice = z.union(
  [
    mode,
    namedTool,
    z.object({ type: z.literal('allowed_tools'), mode: mode.default('auto'), tools: z.array(namedTool) }),
  ],
  'expected none, auto, required, a function or allowed_tools',
);

const textFormat = z.discriminatedUnion('type', [
  z.object({ type: z.enum(['text', 'json_object']) }),
  z.object({
    type: z.literal('json_schema'),
    schema: schemaField,
    name: z.string().nullish(),
    description: z.string().nullish(),
    strict: z.boolean().nullish(),
  }),
]);

export const responseRequest = z.object({
  input: z.union([z.string(), z.array(inputItem)], 'expected a string or a list of items').default([]),
  instructions: z.string().optional(),
  previous_response_id: nameField.optional(),
  store: z.boolean().optional(),
  tools: z.array(tool).max(limits.tools).default([]),
  tool_choice: toolChoice.default('auto'),
  parallel_tool_calls: z.boolean().default(true),
  separate_reasoning: z.boolean().default(true),
  text: z.object({ format: textFormat.nullish() }).optional(),
  include: z.array(z.string()).default([]),
  top_logprobs: topLogprobsField.optional(),
  metadata: z.record(z.string(), z.string()).optional(),
  stream_options: streamOptionsField,
  enable_response_messages: z.boolean().optional(),
  background: unsupported(),
  conversation: unsupported(),
  n: unsupported(1),
  prompt: unsupported(),
  truncation: unsupported('disabled'),
  ...templateFields,
  ...requestFields,
  ...samplingFields,
  ...structuredOutputFields,
  ...tokenFlagFields,
  ...clientFields,
});

export type ResponseRequest = z.infer<typeof responseRequest>;

/** Templates are written for chat's nested form of a tool. */
export function toTools(body: ResponseRequest, document: JsonDocument): Tool[] {
  return body.tools.map(({ name, description }, index) => {
    const parameters = document.source(['tools', index, 'parameters']);
    const definition = { type: 'function', function: { name, description: description ?? undefined, parameters } };
    return { name, parameters, definition: toRawJson(definition) };
  });
}

export function toOutputRequest(body: ResponseRequest, document: JsonDocument): OutputRequest {
  const { tool_choice: choice } = body;
  const common = {
    parallelCalls: body.parallel_tool_calls,
    separateReasoning: body.separate_reasoning,
    grammar: requestedGrammar(body, document),
  };
  if (typeof choice === 'string') return { ...common, toolChoice: choice, toolNames: undefined };
  if (choice.type === 'function')
    return { ...common, toolChoice: 'required', toolNames: [choice.name], parallelCalls: false };
  return { ...common, toolChoice: choice.mode, toolNames: choice.tools.map((tool) => tool.name) };
}

/** How many alternatives each token's logprob comes with, or undefined for no logprobs. */
export function wantedLogprobs({ include, top_logprobs: top }: ResponseRequest): number | undefined {
  return top || (include.includes('message.output_text.logprobs') ? 0 : undefined);
}

/** The request's settings as a response repeats them. */
export function echoedFields(body: ResponseRequest, tools: Tool[]) {
  const format = body.text?.format ?? { type: 'text' };
  return {
    previous_response_id: body.previous_response_id ?? null,
    instructions: body.instructions ?? null,
    tools: body.tools.map(({ type, name, description = null, strict = null }, index) => {
      return { type, name, description, parameters: tools[index]?.parameters ?? null, strict };
    }),
    tool_choice: body.tool_choice,
    parallel_tool_calls: body.parallel_tool_calls,
    text: {
      // Open Responses has a response leave the schema itself out.
      format:
        format.type === 'json_schema'
          ? {
              type: format.type,
              name: format.name ?? '',
              description: format.description ?? null,
              schema: null,
              strict: true,
            }
          : format,
    },
    reasoning: { effort: body.reasoning_effort ?? body.reasoning?.effort ?? null, summary: null },
    top_logprobs: body.top_logprobs ?? 0,
    max_output_tokens: requestedBudget(body) ?? null,
    max_tool_calls: null,
    truncation: 'disabled',
    background: false,
    service_tier: 'default',
    metadata: body.metadata ?? {},
    safety_identifier: body.safety_identifier ?? null,
    prompt_cache_key: body.prompt_cache_key ?? null,
  };
}
