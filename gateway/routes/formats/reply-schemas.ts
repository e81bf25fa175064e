// Replies as /openapi.json describes them: the fields that are ours, and the main ones that are OpenAI's.
import { z } from 'zod';

const ids = z.array(z.int());
const spans = z.array(
  z.object({
    version: z.string(),
    start: z.int(),
    end: z.int(),
    model: z.string().optional(),
    adapter: z.string().optional(),
    base_version: z.string().optional(),
    context_version: z.string().optional(),
    base_context_version: z.string().optional(),
  }),
);
const stop = z.union([z.int(), z.string()]).nullable();
const open = z.looseObject({});

const sglext = z
  .looseObject({
    prompt_token_ids: ids.optional(),
    completion_token_ids: z.array(ids).optional(),
    weight_versions: z.array(spans).optional(),
    sampling: open.optional().describe('The resolved settings, which reproduce the sample when sent back'),
  })
  .optional();

const session = z
  .object({
    turns: z.array(z.string()),
    parent: z.string().nullable(),
    match: z.enum(['new', 'continued', 'partial', 'unknown']),
    ambiguous: z.boolean(),
    loose: z.boolean().optional(),
  })
  .optional();

const choice = z.looseObject({
  index: z.int(),
  logprobs: open.nullable(),
  finish_reason: z.enum(['stop', 'length', 'tool_calls', 'abort']),
  matched_stop: stop,
  stop_reason: stop,
  response_token_ids: ids.optional(),
  token_ids: ids.optional(),
  loss_mask: ids.optional(),
  sampling_mask: z.array(ids).optional(),
  routed_experts: z.string().optional().describe('A .npy file in base64'),
  weight_versions: spans.optional(),
  prompt_token_ids: ids.optional(),
});

const envelope = z.looseObject({
  id: z.string(),
  object: z.string(),
  created: z.int(),
  model: z.string(),
  usage: z.looseObject({ prompt_tokens: z.int(), completion_tokens: z.int(), total_tokens: z.int() }),
  metadata: z.object({ weight_version: z.string(), weight_versions: spans.optional() }),
  sglext,
});

/** Routes write their replies without checking them against these, so a route's own types stand. */
const documented = (schema: z.ZodType): z.ZodType => schema;

export const completionReply = documented(envelope.extend({ choices: z.array(choice.extend({ text: z.string() })) }));

export const chatReply = documented(
  envelope.extend({
    choices: z.array(choice.extend({ message: z.looseObject({ role: z.string(), content: z.string().nullable() }) })),
    prompt_token_ids: ids.optional(),
    session,
  }),
);

export const responseReply = documented(
  z.looseObject({
    id: z.string(),
    object: z.literal('response'),
    status: z.enum(['completed', 'incomplete']),
    output: z.array(
      z.looseObject({
        type: z.enum(['reasoning', 'message', 'function_call', 'custom_tool_call', 'tool_search_call', 'compaction']),
        id: z.string(),
      }),
    ),
    usage: z.looseObject({ input_tokens: z.int(), output_tokens: z.int(), total_tokens: z.int() }),
    sglext,
    session,
  }),
);

export const compactionReply = documented(
  z.looseObject({
    id: z.string(),
    object: z.literal('response.compaction'),
    status: z.enum(['completed', 'incomplete']),
    output: z.array(z.looseObject({ type: z.enum(['message', 'additional_tools', 'compaction']), id: z.string() })),
    usage: z.looseObject({ input_tokens: z.int(), output_tokens: z.int(), total_tokens: z.int() }),
    sglext,
    session,
  }),
);

export const messageReply = documented(
  z.looseObject({
    id: z.string(),
    type: z.literal('message'),
    content: z.array(z.looseObject({ type: z.enum(['thinking', 'text', 'tool_use']) })),
    stop_reason: z.enum(['end_turn', 'stop_sequence', 'tool_use', 'max_tokens', 'pause_turn']),
    usage: z.looseObject({ input_tokens: z.int(), cache_read_input_tokens: z.int(), output_tokens: z.int() }),
    sglext,
    session,
  }),
);
