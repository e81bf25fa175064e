// A compaction is the policy's own summary of its thread. The item carries that text, so any gateway can go on from it.
import { invalid } from '../../../ground/errors.js';
import { JsonDocument } from '../../../ground/json/document.js';
import type { Message } from '../../../resources/text/conversation.js';
import { hasTools, roles } from './thread.js';

/** The format's version. */
const prefix = 'twc1.';

/** What the policy is asked. */
export const summaryRequest: Message = {
  role: roles.note,
  content:
    'This conversation is about to be replaced by a summary. Write that summary now, so that you can carry on from it ' +
    'alone: the task, what has been done and found, and what is left to do. Keep exact names, paths and values. Do not ' +
    'call a tool.',
};

export const summaryMessage = (summary: string): Message => ({
  role: roles.note,
  content: `Your summary of the conversation so far, from which to carry on:\n\n${summary}`,
});

export const packSummary = (summary: string) => prefix + Buffer.from(summary).toString('base64url');

export function unpackSummary(packed: string): string {
  const summary = Buffer.from(packed.slice(prefix.length), 'base64url').toString();
  if (packSummary(summary) === packed) return summary;
  throw invalid('input', 'has a compaction that is damaged, or that another server made');
}

/**
 * What stays beside the summary: tools, system messages, the task before the assistant's first word, and the user's
 * latest messages up to `characters`. Some agents send every observation as the user's, so not all of those can stay.
 */
export function retained(thread: Message[], characters: number): Message[] {
  const first = thread.findIndex(({ role }) => role === 'assistant' || role === roles.note);
  let room = characters;
  const kept = thread.toReversed().filter((message, back) => {
    if (message.role !== 'user') return hasTools(message) || message.role === 'system' || message.role === 'developer';
    if (first < 0 || thread.length - 1 - back < first) return true;
    room -= message.parts ? Math.max(message.content.length, characters / 4) : message.content.length;
    return room >= 0;
  });
  // The results that showed the found tools are gone.
  return kept.reverse().map((message) => (hasTools(message) ? { ...message, role: roles.addedTools } : message));
}

/** A retained message as an item that can be sent back. */
export function retainedItem(message: Message, id: string) {
  const { role, content, parts = [content] } = message;
  if (hasTools(message)) {
    const tools = new JsonDocument(content, 'An item of tools').source(['tools']);
    return { type: 'additional_tools', id: `at_${id}`, role: 'developer', tools };
  }
  const spelled = parts.map((part) =>
    typeof part === 'string'
      ? { type: 'input_text', text: part }
      : { type: 'input_image', image_url: part.url, detail: 'auto' },
  );
  return { type: 'message', id: `msg_${id}`, status: 'completed', role, content: spelled };
}
