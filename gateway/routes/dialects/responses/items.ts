// Input items, and the chat messages that they stand for.

import { z } from 'zod';
import type { StoredResponses } from '../../../conversations/stored-responses.js';
import { ApiError } from '../../../ground/errors.js';
import { isObject } from '../../../ground/json/document.js';
import type { Message } from '../../../resources/text/conversation.js';
import { contentField, joinContent } from '../../formats/message-fields.js';
import { locateItem } from './output-items.js';

const typedItem = z.discriminatedUnion(
  'type',
  [
    z.object({ type: z.literal('message'), role: z.string().min(1), content: contentField.nullish() }),
    z.object({ type: z.literal('function_call'), call_id: z.string(), name: z.string(), arguments: z.string() }),
    z.object({ type: z.literal('function_call_output'), call_id: z.string(), output: contentField }),
    z.object({ type: z.literal('reasoning'), content: z.array(z.object({ text: z.string() })).nullish() }),
    z.object({ type: z.literal('item_reference'), id: z.string() }),
  ],
  'only message, function_call, function_call_output, reasoning and item_reference items are supported',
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
export function toMessages(items: Item[]): Message[] {
  const messages: Message[] = [];
  let previous: Item['type'] | undefined;
  const assistant = (goesOn: boolean): Message => {
    if (!goesOn || messages.at(-1)?.role !== 'assistant') messages.push({ role: 'assistant', content: '' });
    return messages.at(-1) as Message;
  };
  for (const item of items) {
    if (item.type === 'reasoning') {
      assistant(false).reasoning = item.content?.map((part) => part.text).join('') || undefined;
    } else if (item.type === 'function_call') {
      const message = assistant(true);
      message.toolCalls ??= [];
      message.toolCalls.push({ id: item.call_id, name: item.name, arguments: item.arguments });
    } else if (item.type === 'function_call_output') {
      messages.push({ role: 'tool', content: joinContent(item.output), toolCallId: item.call_id });
    } else if (item.role === 'assistant') {
      assistant(previous !== 'message').content += joinContent(item.content);
    } else messages.push({ role: item.role, content: joinContent(item.content) });
    previous = item.type;
  }
  return messages;
}
