// Tells which stored turn a request's messages go on from.
import { createHash } from 'node:crypto';
import { isDeepStrictEqual } from 'node:util';
import { isObject, JsonDocument } from '../../ground/json/document.js';
import { forEachInSlices } from '../../ground/time-slices.js';
import type { Conversation, Message, Tool } from '../../resources/text/conversation.js';
import type { TurnHead } from './session-format.js';

export function digest(value: unknown): string {
  return createHash('sha256').update(JSON.stringify(value)).digest('base64url').slice(0, 22);
}

/** JSON text with its keys sorted and its spacing gone, or other text as it is. Fields that equal `defaults` go too. */
function canonical(text: string, defaults?: Tool['defaults']): string {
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
export function extendHash(hash: string, { role, content, name, toolCalls = [] }: Message, tools: Tool[]): string {
  const defaultsOf = (called: string) => tools.find((tool) => tool.name === called)?.defaults;
  const calls = toolCalls.map((call) => [call.name, canonical(call.arguments, defaultsOf(call.name))]);
  return digest([hash, role, content, (role !== 'assistant' && name) || '', calls]);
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

export const reasoningDigest = (message: Message) => digest(message.reasoning?.trim() ?? '');

/** An assistant message, and the turns that have its text after the same history, oldest first. */
export interface Candidates {
  index: number;
  message: Message;
  heads: TurnHead[];
}

export interface Lineage {
  /** The parent's place among the messages. */
  index: number;
  parent: TurnHead;
  /** The IDs of the turns from the root through the parent. */
  path: string[];
  ambiguous: boolean;
}

/**
 * Chooses the deepest turn that matches. Among several, it prefers the one that the client named, then the one whose
 * line of ancestors agrees on most tool-call IDs, then the newest. Reasoning may be left out, but not changed.
 */
export function findLineage(levels: Candidates[], named: string | undefined): Lineage | undefined {
  const viable = new Map<string | null, { head: TurnHead; score: number }>();
  let deepest: Omit<Lineage, 'path'> | undefined;
  const given = levels.map(({ message }) => message.reasoning?.trim() && reasoningDigest(message));
  for (const [depth, { index, message, heads }] of levels.entries()) {
    const changed = (stored: string[]) =>
      given.slice(depth + 1 - stored.length, depth + 1).some((sent, at) => sent && sent !== stored[at]);
    const scored = heads.flatMap((head) => {
      const inherited = head.parent === null ? 0 : viable.get(head.parent)?.score;
      if (inherited === undefined || changed(head.reasoning)) return [];
      const sameCalls = message.toolCalls?.filter((call) => head.callIds.includes(call.id)).length ?? 0;
      return [{ head, score: head.id === named ? Number.POSITIVE_INFINITY : inherited + sameCalls }];
    });
    for (const candidate of scored) viable.set(candidate.head.id, candidate);
    const top = scored.reduce((most, { score }) => Math.max(most, score), 0);
    const best = scored.filter(({ score }) => score === top).map(({ head }) => head);
    const head = best.at(-1);
    if (head) deepest = { index, parent: head, ambiguous: best.some(({ tokens }) => tokens !== head.tokens) };
  }
  if (!deepest) return undefined;
  const path: string[] = [];
  for (let head: TurnHead | undefined = deepest.parent; head; head = viable.get(head.parent)?.head) {
    path.unshift(...head.begunBy, head.id);
  }
  return { ...deepest, path };
}
