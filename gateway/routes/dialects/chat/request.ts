import { z } from 'zod';
import type { OutputRequest } from '../../../conversations/assistant/output-plan.js';
import {
  choicesField,
  nameField,
  samplingFields,
  tokenIdsField,
  topLogprobsField,
} from '../../../generation/settings/fields.js';
import {
  requestedGrammar,
  schemaField,
  structuredOutputFields,
} from '../../../generation/settings/structured-output.js';
import type { JsonDocument } from '../../../ground/json/document.js';
import type { RawJson } from '../../../ground/json/stringify.js';
import { limits } from '../../../ground/limits.js';
import { unsupported } from '../../../ground/validation.js';
import type { Conversation } from '../../../resources/text/conversation.js';
import { clientFields, streamOptionsField } from '../../formats/envelope.js';
import {
  contentField,
  contentFor,
  functionType,
  templateFields,
  templateOptions,
} from '../../formats/message-fields.js';
import { tokenFlagFields } from '../../formats/token-fields.js';
import { requestFields } from '../../http/caller.js';

const toolCall = z.object({
  id: z.string().nullish(),
  function: z.object({ name: z.string(), arguments: z.union([z.string(), schemaField]).nullish() }),
});

const message = z.object({
  role: z.string().min(1),
  content: contentField.nullish(),
  name: z.string().nullish(),
  reasoning_content: z.string().nullish(),
  reasoning: z.string().nullish(),
  tool_calls: z.array(toolCall).nullish(),
  tool_call_id: z.string().nullish(),
  function_call: unsupported(),
  audio: unsupported(),
  tools: unsupported(),
});

const tool = z.object({
  type: functionType.optional(),
  function: z.object({
    name: nameField.min(1),
    description: z.string().nullish(),
    parameters: schemaField.nullish(),
    defer_loading: unsupported(),
  }),
  defer_loading: unsupported(),
});

const namedTool = z.object({ type: functionType.optional(), function: z.object({ name: z.string() }) });

const toolChoice = z.union(
  [
    z.enum(['none', 'auto', 'required']),
    namedTool,
    z.object({ allowed_tools: z.object({ mode: z.enum(['auto', 'required']), tools: z.array(namedTool) }) }),
  ],
  'expected none, auto, required, a function or allowed_tools',
);

/** What decides a chat prompt. /tokenize takes these too. */
export const conversationRequest = z.object({
  messages: z.array(message).min(1),
  tools: z.array(tool).max(limits.tools).optional(),
  ...templateFields,
});

export const chatRequest = conversationRequest.extend({
  input_ids: tokenIdsField.optional().describe('The prompt, in place of the rendered messages'),
  tool_choice: toolChoice.optional(),
  parallel_tool_calls: z.boolean().optional(),
  separate_reasoning: z.boolean().optional(),
  n: choicesField.optional(),
  logprobs: z.union([z.boolean(), topLogprobsField], 'expected true or false').optional(),
  top_logprobs: topLogprobsField.optional(),
  stream_options: streamOptionsField,
  return_meta_info: z.boolean().optional(),
  return_weight_versions: z.boolean().optional(),
  audio: unsupported(),
  echo: unsupported(),
  functions: unsupported(),
  function_call: unsupported('none', 'auto'),
  moderation: unsupported(),
  return_prompt_text: unsupported(),
  modalities: unsupported(['text']),
  web_search_options: unsupported(),
  ...requestFields,
  ...samplingFields,
  ...structuredOutputFields,
  ...tokenFlagFields,
  ...clientFields,
});

export type ChatRequest = z.infer<typeof chatRequest>;

export function toConversation(body: z.infer<typeof conversationRequest>, document: JsonDocument): Conversation {
  return {
    messages: body.messages.map((message, index) => ({
      role: message.role,
      ...contentFor(message.role, message.content),
      name: message.name ?? undefined,
      reasoning: message.reasoning_content || message.reasoning || undefined,
      toolCallId: message.tool_call_id ?? undefined,
      toolCalls: message.tool_calls?.map(({ id, function: { name, arguments: given } }, call) => {
        const path = ['messages', index, 'tool_calls', call, 'function', 'arguments'];
        return {
          id: id ?? '',
          name,
          arguments: typeof given === 'string' ? given : (document.source(path)?.text ?? ''),
        };
      }),
    })),
    tools: (body.tools ?? []).map((tool, index) => ({
      name: tool.function.name,
      parameters: document.source(['tools', index, 'function', 'parameters']),
      definition: document.source(['tools', index]) as RawJson,
    })),
    ...templateOptions(body, document),
  };
}

export function toOutputRequest(body: ChatRequest, document: JsonDocument): OutputRequest {
  const { tool_choice: choice = 'auto' } = body;
  const common = {
    parallelCalls: body.parallel_tool_calls ?? true,
    separateReasoning: body.separate_reasoning ?? true,
    grammar: requestedGrammar(body, document),
  };
  if (typeof choice === 'string') return { ...common, toolChoice: choice, toolNames: undefined };
  if ('function' in choice)
    return { ...common, toolChoice: 'required', toolNames: [choice.function.name], parallelCalls: false };
  const { mode, tools } = choice.allowed_tools;
  return { ...common, toolChoice: mode, toolNames: tools.map((tool) => tool.function.name) };
}

/** How many alternatives each token's logprob comes with, or undefined for no logprobs. */
export function wantedLogprobs({ logprobs, top_logprobs: top }: ChatRequest): number | undefined {
  if (typeof logprobs === 'number') return top ?? logprobs;
  return logprobs || (logprobs === undefined && top) ? (top ?? 0) : undefined;
}
