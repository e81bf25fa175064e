import { z } from 'zod';
import type { OutputRequest } from '../../../conversations/assistant/output-plan.js';
import { nameField, samplingFields } from '../../../generation/settings/fields.js';
import {
  requestedGrammar,
  schemaField,
  structuredOutputFields,
} from '../../../generation/settings/structured-output.js';
import { invalid } from '../../../ground/errors.js';
import { isObject, type JsonDocument } from '../../../ground/json/document.js';
import { limits } from '../../../ground/limits.js';
import { unsupported } from '../../../ground/validation.js';
import type { Conversation } from '../../../resources/text/conversation.js';
import { clientFields } from '../../formats/envelope.js';
import { functionTool, templateFields, templateOptions } from '../../formats/message-fields.js';
import { tokenFlagFields } from '../../formats/token-fields.js';
import { requestFields } from '../../http/caller.js';
import { isOpen, messageField, systemMessages, textField, toMessages } from './blocks.js';

const tool = z.object({
  type: z
    .literal('custom', { error: ({ input }) => `${String(input)} is not supported, only tools with an input_schema` })
    .nullish(),
  name: nameField.min(1),
  description: z.string().nullish(),
  input_schema: schemaField,
  input_examples: z.array(schemaField).nullish(),
  defer_loading: unsupported(),
});

const single = { disable_parallel_tool_use: z.boolean().nullish() };

const toolChoice = z.discriminatedUnion(
  'type',
  [
    z.object({ type: z.enum(['auto', 'any', 'none']), ...single }),
    z.object({ type: z.literal('tool'), name: z.string(), ...single }),
  ],
  'expected auto, any, tool or none',
);

const format = z.object({ type: z.literal('json_schema'), schema: schemaField });

/** Claude Code sends this edit, which clears nothing. */
const keepThinking = z.object({
  type: z.literal('clear_thinking_20251015', 'is not supported'),
  keep: z.union(
    [z.literal('all'), z.object({ type: z.literal('all', 'only "all" is supported') })],
    'only "all" is supported',
  ),
});

/** What decides a prompt, and so its count of tokens. */
export const countRequest = z.object({
  model: requestFields.model,
  system: textField.optional(),
  messages: z.array(messageField).min(1),
  tools: z.array(tool).max(limits.tools).default([]),
  tool_choice: toolChoice.default({ type: 'auto' }),
  output_config: z
    .object({ effort: z.string().nullish(), format: format.nullish(), task_budget: unsupported() })
    .optional(),
  output_format: format.optional(),
  cache_control: z.unknown().optional(),
  context_management: z.object({ edits: z.array(keepThinking).nullish() }).optional(),
  compaction: unsupported(),
  container: unsupported(),
  mcp_servers: unsupported(),
  thread: unsupported(),
  ...templateFields,
});

export const messageRequest = countRequest.extend({
  stop_sequences: samplingFields.stop,
  separate_reasoning: z.boolean().default(true),
  logprobs: z.boolean().optional().describe('Adds `completion_logprobs` to `sglext`'),
  metadata: z.unknown().optional(),
  input_ids: unsupported(),
  n: unsupported(1),
  resumption: unsupported({ type: 'disabled' }),
  ...requestFields,
  ...samplingFields,
  ...structuredOutputFields,
  ...tokenFlagFields,
  ...clientFields,
});

type CountRequest = z.infer<typeof countRequest>;
export type MessageRequest = z.infer<typeof messageRequest>;

export function toConversation(body: CountRequest, document: JsonDocument): Conversation {
  const options = templateOptions(body, document);
  const messages = [...systemMessages(body.system), ...toMessages(body.messages, document)];
  const last = messages.at(-1);
  // The assistant's message at the end is a prefill, unless the request says how the prompt ends.
  if (isOpen(last) && body.continue_final_message === undefined && body.add_generation_prompt === undefined) {
    if (last?.content || last?.reasoning) options.ending = 'continue';
    else messages.pop();
  }
  if (messages.length === 0) throw invalid('messages', 'has no content');
  return {
    messages,
    tools: body.tools.map(({ name, description, input_schema: schema }, index) => ({
      ...functionTool({
        name,
        description,
        parameters: document.source(['tools', index, 'input_schema']),
        input_examples: document.source(['tools', index, 'input_examples']),
      }),
      defaults: defaultsOf(schema),
    })),
    ...options,
  };
}

/** Claude Code fills these in, as `replace_all` in every edit. The call is the same, and must still find its turn. */
function defaultsOf({ properties }: Record<string, unknown>): Map<string, unknown> {
  const schemas = Object.entries(isObject(properties) ? properties : {});
  return new Map(schemas.map(([name, schema]) => [name, isObject(schema) ? schema.default : undefined]));
}

export function toSamplingFields({ input_ids: _, ...body }: MessageRequest) {
  if (body.stop && body.stop_sequences) throw invalid('stop_sequences', 'cannot be combined with stop');
  return { ...body, stop: body.stop_sequences ?? body.stop };
}

export function toOutputRequest(body: MessageRequest, document: JsonDocument): OutputRequest {
  const { tool_choice: choice } = body;
  return {
    toolChoice: choice.type === 'any' || choice.type === 'tool' ? 'required' : choice.type,
    toolNames: choice.type === 'tool' ? [choice.name] : undefined,
    parallelCalls: choice.type !== 'tool' && !choice.disable_parallel_tool_use,
    // A block's input is an object, which half a call is not. As text, it comes back just as it was sampled.
    wholeCalls: true,
    separateReasoning: body.separate_reasoning,
    grammar: requestedGrammar(body, document),
  };
}
