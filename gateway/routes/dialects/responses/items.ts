// Input items, and the chat messages that they stand for.

import { z } from 'zod';
import { freeFormArguments } from '../../../conversations/assistant/free-form.js';
import type { StoredResponses } from '../../../conversations/stored-responses.js';
import { schemaField } from '../../../generation/settings/structured-output.js';
import { ApiError, invalid } from '../../../ground/errors.js';
import { isObject, type JsonDocument } from '../../../ground/json/document.js';
import { stringifyJson } from '../../../ground/json/stringify.js';
import type { Message, ToolCall } from '../../../resources/text/conversation.js';
import { contentField, joinContent, toContent } from '../../formats/message-fields.js';
import { summaryMessage, unpackSummary } from './compaction.js';
import { locateItem } from './output-items.js';
import { roles, toolsMessage } from './thread.js';
import { flatName, toCallables, toolsField } from './tools.js';

const call = { call_id: z.string(), name: z.string(), namespace: z.string().nullish() };

const typedItem = z.discriminatedUnion(
  'type',
  [
    z.object({ type: z.literal('message'), role: z.string().min(1), content: contentField.nullish() }),
    z.object({ type: z.literal('function_call'), ...call, arguments: z.string() }),
    z.object({ type: z.literal('custom_tool_call'), ...call, input: z.string() }),
    z.object({
      type: z.enum(['function_call_output', 'custom_tool_call_output']),
      call_id: z.string(),
      output: contentField,
    }),
    z.object({ type: z.literal('tool_search_call'), call_id: z.string(), arguments: schemaField }),
    z.object({ type: z.literal('tool_search_output'), call_id: z.string(), tools: toolsField }),
    z.object({ type: z.literal('reasoning'), content: z.array(z.object({ text: z.string() })).nullish() }),
    z.object({ type: z.literal('additional_tools'), tools: toolsField }),
    z.object({ type: z.literal('compaction'), encrypted_content: z.string() }),
    z.object({ type: z.literal('compaction_trigger') }),
    z.object({ type: z.literal('item_reference'), id: z.string() }),
  ],
  'only messages, reasoning, references, compactions, additional tools, and the calls and outputs of functions, custom tools and tool_search are supported',
);

/** A message or a reference may leave out its type. */
export const inputItem = z.preprocess(
  (item) => (isObject(item) && !item.type ? { ...item, type: 'role' in item ? 'message' : 'item_reference' } : item),
  typedItem,
);

export type InputItem = z.infer<typeof inputItem>;

/** An item that is not a reference. A response's own output items are of this shape too. */
export type Item = Exclude<InputItem, { type: 'item_reference' }>;

/** Replaces each reference by the output item that it names. */
export function resolveItems(items: InputItem[], responses: StoredResponses): Promise<Item[]> {
  const outputs = new Map<string, Promise<unknown[]>>();
  const resolved = items.map(async (item) => {
    if (item.type !== 'item_reference') return item;
    const { responseId, index } = locateItem(item.id);
    const output = outputs.get(responseId) ?? responses.output(responseId);
    outputs.set(responseId, output);
    const found = (await output)[index] as Item | undefined;
    if (!found) throw new ApiError('notFound', `There is no stored item "${item.id}"`, 'input');
    return found;
  });
  return Promise.all(resolved);
}

/** The reasoning, text and calls of one assistant turn are several items here, and one message to a template. */
export function toMessages(items: Item[], document: JsonDocument): Message[] {
  const messages: Message[] = [];
  let previous: Item['type'] | undefined;
  const assistant = (goesOn: boolean): Message => {
    if (!goesOn || messages.at(-1)?.role !== 'assistant') messages.push({ role: 'assistant', content: '' });
    return messages.at(-1) as Message;
  };
  for (const [index, item] of items.entries()) {
    if (item.type === 'reasoning') {
      assistant(false).reasoning = item.content?.map((part) => part.text).join('') || undefined;
    } else if (item.type === 'function_call' || item.type === 'custom_tool_call' || item.type === 'tool_search_call') {
      const message = assistant(true);
      message.toolCalls ??= [];
      message.toolCalls.push(toCall(item, index, document));
    } else if (item.type === 'tool_search_output') {
      // The tools are shown where they were found, so that the prompt's start stays as it was.
      const path = ['input', index, 'tools'];
      const definitions = toCallables(item.tools, document, path).map(({ shown }) => shown.definition);
      messages.push({ role: 'tool', content: stringifyJson(definitions), toolCallId: item.call_id });
      messages.push(toolsMessage(roles.foundTools, document.source(path)));
    } else if (item.type === 'additional_tools') {
      messages.push(toolsMessage(roles.addedTools, document.source(['input', index, 'tools'])));
    } else if (item.type === 'compaction') {
      messages.push(summaryMessage(unpackSummary(item.encrypted_content)));
    } else if (item.type === 'compaction_trigger') {
      if (index < items.length - 1) throw invalid('input', 'a compaction_trigger must be the last item');
    } else if (item.type !== 'message') {
      messages.push({ role: 'tool', ...toContent(item.output), toolCallId: item.call_id });
    } else if (item.role === 'assistant') {
      assistant(previous !== 'message').content += joinContent(item.content);
    } else messages.push({ role: item.role, ...toContent(item.content) });
    previous = item.type;
  }
  return messages;
}

function toCall(item: Extract<Item, { type: `${string}_call` }>, index: number, document: JsonDocument): ToolCall {
  const id = item.call_id;
  if (item.type === 'function_call') return { id, name: flatName(item), arguments: item.arguments };
  if (item.type === 'custom_tool_call') return { id, name: flatName(item), arguments: freeFormArguments(item.input) };
  // An item that came by reference is not in the document.
  const written = document.source(['input', index, 'arguments']) ?? item.arguments;
  return { id, name: 'tool_search', arguments: stringifyJson(written) };
}
