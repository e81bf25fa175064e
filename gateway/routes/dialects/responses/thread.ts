// A thread is what one response hands on to the next: messages, and among them the items that no template knows.
// Those are kept as messages with roles of their own, so that whatever stores a thread keeps them too.
import { z } from 'zod';
import { JsonDocument } from '../../../ground/json/document.js';
import { type RawJson, stringifyJson } from '../../../ground/json/stringify.js';
import { forEachInSlices } from '../../../ground/time-slices.js';
import { validate } from '../../../ground/validation.js';
import type { Message } from '../../../resources/text/conversation.js';
import { type Callable, distinct, toCallables, toolsField } from './tools.js';

export const roles = {
  /** Tools that the model is yet to be shown, and those that a search's result has shown it. */
  addedTools: 'item:additional_tools',
  foundTools: 'item:found_tools',
  /** Words of ours in the user's name. They join the user's messages around them, as some templates want turns to alternate. */
  note: 'item:note',
} as const;

export const toolsMessage = (role: string, tools: RawJson | undefined): Message => ({
  role,
  content: stringifyJson({ tools: tools ?? [] }),
});

export const hasTools = ({ role }: Message) => role === roles.addedTools || role === roles.foundTools;

function toolsIn({ content }: Message): Callable[] {
  const document = new JsonDocument(content, 'An item of tools');
  return toCallables(validate(z.object({ tools: toolsField }), document.value).tools, document, ['tools']);
}

/** A tool that is defined again keeps its place. */
function merged(tools: Callable[], added: Callable[]): Callable[] {
  return [
    ...new Map([...tools, ...added].map((tool) => [`${tool.type} ${tool.namespace} ${tool.name}`, tool])).values(),
  ];
}

/** Each run of the user's messages that has a note in it becomes one message. */
function joinNotes(messages: Message[]): Message[] {
  const runs: Message[][] = [];
  const isUsers = (message: Message | undefined) => message?.role === 'user' || message?.role === roles.note;
  for (const message of messages) {
    if (isUsers(message) && isUsers(runs.at(-1)?.[0])) runs.at(-1)?.push(message);
    else runs.push([message]);
  }
  return runs.flatMap((run) => {
    if (!run.some(({ role }) => role === roles.note)) return run;
    const joined = { role: 'user', content: run.map(({ content }) => content).join('\n\n') };
    if (!run.some(({ parts }) => parts)) return joined;
    return { ...joined, parts: run.flatMap(({ parts, content }) => parts ?? content) };
  });
}

/**
 * The messages and tools for the template, and all tools that can be called. Tools that are added after the assistant
 * has spoken are shown at that place, so that the prompt's start stays as it was.
 */
export async function unfold(thread: Message[], declared: Callable[]) {
  const messages: Message[] = [];
  const early: Callable[] = [];
  const late: Callable[] = [];
  let spoken = false;
  await forEachInSlices(thread, (message) => {
    spoken ||= message.role === 'assistant';
    if (!hasTools(message)) return void messages.push(message);
    const tools = toolsIn(message);
    const added = message.role === roles.addedTools && tools.length > 0;
    // Only a template that lists some tool says how to write a call.
    const listable = added && (!spoken || declared.length + early.length === 0);
    for (const tool of tools) (listable ? early : late).push(tool);
    if (!added || listable) return;
    const definitions = stringifyJson(tools.map(({ shown }) => shown.definition));
    messages.push({ role: roles.note, content: `You can now also call these tools:\n${definitions}` });
  });
  const listed = early.length > 0 ? merged(declared, early) : declared;
  return {
    messages: joinNotes(messages),
    tools: listed.map(({ shown }) => shown),
    callables: distinct(merged(listed, late)),
  };
}
