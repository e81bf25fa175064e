// The hashes under which a session keeps its turns, and by which a request's messages find them.
import { createHash } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import { isObject, JsonDocument } from '../../ground/json/document.js';
import { forEachInSlices } from '../../ground/time-slices.js';
import { type Conversation, type Message, namedParts, type Tool } from '../../resources/text/conversation.js';

export function digest(value: unknown): string {
  return createHash('sha256').update(JSON.stringify(value)).digest('base64url').slice(0, 22);
}

/** JSON text with its keys sorted and its spacing gone, or other text as it is. Fields that equal `defaults` go too. */
export function canonical(text: string, defaults?: Tool['defaults']): string {
  const sorted = (_key: string, value: unknown) => {
    if (typeof value === 'bigint') return { '': String(value) };
    return isObject(value) ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1))) : value;
  };
  try {
    const { value } = new JsonDocument(text.trim() || '{}', 'It');
    if (!defaults || !isObject(value)) return JSON.stringify(value, sorted);
    const chosen = Object.entries(value).filter(([name, given]) => !isDeepStrictEqual(given, defaults.get(name)));
    return JSON.stringify(Object.fromEntries(chosen), sorted);
  } catch {
    return text;
  }
}

/** Leaves out what clients drop or rewrite when they send a message back: reasoning, call IDs, an assistant's name. */
export function extendHash(hash: string, message: Message, tools: Tool[]): string {
  const { role, content, name, toolCalls = [] } = message;
  const defaultsOf = (called: string) => tools.find((tool) => tool.name === called)?.defaults;
  const calls = toolCalls.map((call) => [call.name, canonical(call.arguments, defaultsOf(call.name))]);
  return digest([hash, role, namedParts(message) ?? content, (role !== 'assistant' && name) || '', calls]);
}

/** Item `i` is the hash of the conversation before message `i`, and the last item that of all of it. */
export async function hashChain(
  template: string,
  { messages, tools, variables, reasoningEffort }: Conversation,
): Promise<string[]> {
  const definitions = tools.map((tool) => canonical(tool.definition.text));
  let hash = digest([template, definitions, canonical(variables?.text ?? ''), reasoningEffort ?? '']);
  const chain = [hash];
  await forEachInSlices(messages, (message) => {
    hash = extendHash(hash, message, tools);
    chain.push(hash);
  });
  return chain;
}

/** An outline leaves out what the assistant said. */
export const extendOutline = (hash: string, message: Message) =>
  extendHash(hash, message.role === 'assistant' ? { role: message.role, content: '' } : message, []);

/** The same as `hashChain` for outlines. `chain` is the whole one, whose start it shares. */
export async function outlineChain(chain: string[], messages: Message[]): Promise<string[]> {
  const first = messages.findIndex(({ role }) => role === 'assistant');
  if (first < 0) return chain;
  const outline = chain.slice(0, first + 1);
  await forEachInSlices(messages.slice(first), (message) =>
    outline.push(extendOutline(outline.at(-1) as string, message)),
  );
  return outline;
}

export const reasoningDigest = (message: Message) => digest(message.reasoning?.trim() ?? '');

export const verbatimDigest = ({ content, reasoning = '', toolCalls = [] }: Message) =>
  digest([content, reasoning, toolCalls.map((call) => [call.id, call.name, call.arguments])]);
