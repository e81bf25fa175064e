// Messages of content blocks, and the chat messages that they stand for.

import { z } from 'zod';
import { schemaField } from '../../../generation/settings/structured-output.js';
import type { JsonDocument } from '../../../ground/json/document.js';
import type { JsonPath } from '../../../ground/json/source-index.js';
import type { RawJson } from '../../../ground/json/stringify.js';
import { unsupported } from '../../../ground/validation.js';
import { type Message, withAnswer } from '../../../resources/text/conversation.js';
import { imageBlock } from '../../formats/image-fields.js';
import { type ContentPart, joinContent, toContent } from '../../formats/message-fields.js';

type Block = z.ZodObject<{ type: z.ZodLiteral<string> }>;

/** A string stands for one text block. */
function blocksField<const Blocks extends readonly [Block, ...Block[]]>(...blocks: Blocks) {
  const known = blocks.map((block) => block.shape.type.value).join(', ');
  const error = ({ input }: { input?: unknown }) => {
    const type = (input as { type?: unknown } | null)?.type;
    return typeof type === 'string' ? `${type} blocks are not supported here, only ${known}` : 'expected a block';
  };
  return z.preprocess(
    (content) => (typeof content === 'string' ? [{ type: 'text', text: content }] : content),
    z.array(z.discriminatedUnion('type', blocks, { error }), 'expected a string or a list of blocks'),
  );
}

const text = z.object({ type: z.literal('text'), text: z.string() });
export const textField = blocksField(text);

const userContent = blocksField(
  text,
  imageBlock,
  z.object({
    type: z.literal('tool_result'),
    tool_use_id: z.string(),
    content: blocksField(text, imageBlock).nullish(),
  }),
);

const assistantContent = blocksField(
  text,
  z.object({ type: z.literal('thinking'), thinking: z.string() }),
  z.object({ type: z.literal('redacted_thinking') }),
  z.object({ type: z.literal('tool_use'), id: z.string(), name: z.string(), input: schemaField }),
);

export const messageField = z.discriminatedUnion(
  'role',
  [
    z.object({ role: z.literal('user'), content: userContent }),
    z.object({ role: z.literal('assistant'), content: assistantContent }),
    z.object({
      role: z.literal('system'),
      output_config: unsupported(),
      clear_at: unsupported('never'),
      content: textField,
    }),
  ],
  'expected user, assistant or system',
);

/** Claude Code puts this line first. It differs in every request, so no prefix or turn would ever match. */
const billingLine = /^x-anthropic-billing-header:.*(\r?\n)*/;

export function systemMessages(system: z.infer<typeof textField> | undefined): Message[] {
  const content = joinContent(system).replace(billingLine, '');
  return content ? [{ role: 'system', content }] : [];
}

/** As with Anthropic, the user's or the assistant's messages in a row are one turn. */
export function toMessages(given: z.infer<typeof messageField>[], document: JsonDocument): Message[] {
  const messages: Message[] = [];
  const userBlocks = new Map<Message, ContentPart[]>();
  for (const [index, { role, content }] of given.entries()) {
    if (role === 'system') messages.push({ role, content: joinContent(content) });
    else if (role === 'user') addUser(messages, content, userBlocks);
    else {
      const answer = toAnswer(content, document, ['messages', index, 'content']);
      const begun = isOpen(messages.at(-1)) ? messages.splice(-1) : [];
      messages.push(...withAnswer(begun, answer, 'continue'));
    }
  }
  for (const [message, blocks] of userBlocks) Object.assign(message, toContent(blocks));
  return messages;
}

/** Whether the assistant can go on with a message. Its calls come after its text, and so close it. */
export const isOpen = (message: Message | undefined) => message?.role === 'assistant' && !message.toolCalls?.length;

/** `own` has the blocks of each user's message so far. */
function addUser(messages: Message[], blocks: z.infer<typeof userContent>, own: Map<Message, ContentPart[]>): void {
  for (const block of blocks.length > 0 ? blocks : [{ type: 'text', text: '' } as const]) {
    if (block.type === 'tool_result') {
      messages.push({ role: 'tool', ...toContent(block.content), toolCallId: block.tool_use_id });
      continue;
    }
    if (messages.at(-1)?.role !== 'user') messages.push({ role: 'user', content: '' });
    const last = messages.at(-1) as Message;
    if (!own.has(last)) own.set(last, []);
    own.get(last)?.push(block);
  }
}

/** The text blocks are pieces of one output, so nothing goes between them. */
function toAnswer(blocks: z.infer<typeof assistantContent>, document: JsonDocument, path: JsonPath): Message {
  const answer: Message = { role: 'assistant', content: '' };
  for (const [index, block] of blocks.entries()) {
    if (block.type === 'text') answer.content += block.text;
    else if (block.type === 'thinking' && block.thinking) answer.reasoning = (answer.reasoning ?? '') + block.thinking;
    else if (block.type === 'tool_use') {
      const input = document.source([...path, index, 'input']) as RawJson;
      answer.toolCalls ??= [];
      answer.toolCalls.push({ id: block.id, name: block.name, arguments: input.text });
    }
  }
  return answer;
}
