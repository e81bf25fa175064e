import { z } from 'zod';
import type { OutputRequest } from '../../../conversations/assistant/output-plan.js';
import { nameField, requestedBudget, samplingFields, topLogprobsField } from '../../../generation/settings/fields.js';
import {
  requestedGrammar,
  schemaField,
  structuredOutputFields,
} from '../../../generation/settings/structured-output.js';
import type { JsonDocument } from '../../../ground/json/document.js';
import { limits } from '../../../ground/limits.js';
import { unsupported } from '../../../ground/validation.js';
import { clientFields, streamOptionsField } from '../../formats/envelope.js';
import { templateFields } from '../../formats/message-fields.js';
import { tokenFlagFields } from '../../formats/token-fields.js';
import { requestFields } from '../../http/caller.js';
import { inputItem } from './items.js';
import { type Callable, chosenNames, echoedTools, toolsField } from './tools.js';

const mode = z.enum(['none', 'auto', 'required']);
const namedTool = z.object({
  type: z.enum(['function', 'custom', 'namespace'], 'only function tools, custom tools and namespaces can be chosen'),
  name: z.string(),
  namespace: z.string().nullish(),
});

const toolChoice = z.union(
  [
    mode,
    namedTool,
    z.object({
      type: z.literal('allowed_tools'),
      mode: mode.default('auto'),
      tools: z.array(namedTool).max(limits.tools),
    }),
  ],
  'expected none, auto, required, a tool or allowed_tools',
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
  tools: toolsField.default([]),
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
  context_management: unsupported(),
  conversation: unsupported(),
  generate: unsupported(true).refine((value) => value !== false, 'can be false only on a WebSocket'),
  moderation: unsupported(),
  multi_agent: unsupported({ enabled: false }),
  n: unsupported(1),
  previous_input_messages: unsupported(),
  prompt: unsupported(),
  truncation: unsupported('disabled'),
  ...templateFields,
  ...requestFields,
  ...samplingFields,
  ...structuredOutputFields,
  ...tokenFlagFields,
  ...clientFields,
});

export const compactRequest = responseRequest.extend({ stream: unsupported(), store: unsupported() });

export type ResponseRequest = Omit<z.infer<typeof responseRequest>, 'generate'>;

export function toOutputRequest(body: ResponseRequest, document: JsonDocument, callables: Callable[]): OutputRequest {
  const { tool_choice: choice } = body;
  const common = {
    parallelCalls: body.parallel_tool_calls,
    callable: callables.map(({ shown }) => shown),
    // A search's arguments are an object, which half a call is not.
    wholeCalls: callables.some(({ type }) => type === 'tool_search'),
    freeForm: callables.flatMap(({ type, shown }) => (type === 'custom' ? shown.name : [])),
    separateReasoning: body.separate_reasoning,
    grammar: requestedGrammar(body, document),
  };
  if (typeof choice === 'string') return { ...common, toolChoice: choice, toolNames: undefined };
  if (choice.type !== 'allowed_tools')
    return { ...common, toolChoice: 'required', toolNames: chosenNames(choice, callables), parallelCalls: false };
  return {
    ...common,
    toolChoice: choice.mode,
    toolNames: choice.tools.flatMap((tool) => chosenNames(tool, callables)),
  };
}

/** How many alternatives each token's logprob comes with, or undefined for no logprobs. */
export function wantedLogprobs({ include, top_logprobs: top }: ResponseRequest): number | undefined {
  return top || (include.includes('message.output_text.logprobs') ? 0 : undefined);
}

/** The request's settings as a response repeats them. */
export function echoedFields(body: ResponseRequest, document: JsonDocument) {
  const format = body.text?.format ?? { type: 'text' };
  return {
    previous_response_id: body.previous_response_id ?? null,
    instructions: body.instructions ?? null,
    tools: echoedTools(body.tools, document),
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
