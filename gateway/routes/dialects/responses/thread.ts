// A thread is what one response hands on to the next: messages, and among them the items that no template knows.
// Those are kept as messages with roles of their own, so that whatever stores a thread keeps them too.
import { z } from 'zod';
import { JsonDocument } from '../../../ground/json/document.js';
import { type RawJson, stringifyJson } from '../../../ground/json/stringify.js';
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

function joinUsers(first: Message, second: Message): Message {
  const partsOf = ({ parts, content }: Message) => parts ?? [content];
  const parts = (first.parts || second.parts) && [...partsOf(first), ...partsOf(second)];
  return { role: 'user', content: `${first.content}\n\n${second.content}`, parts };
}

/**
 * The messages and tools for the template, and all tools that can be called. Tools that are added after the assistant
 * has spoken are shown at that place, so that the prompt's start stays as it was.
 */
export function unfold(thread: Message[], declared: Callable[]) {
  const messages: Message[] = [];
  let listed = declared;
  let later: Callable[] = [];
  let spoken = false;
  let afterNote = false;
  const note = (content: string) => {
    let joined: Message = { role: 'user', content };
    while (messages.at(-1)?.role === 'user') joined = joinUsers(messages.pop() as Message, joined);
    messages.push(joined);
    afterNote = true;
  };
  for (const message of thread) {
    spoken ||= message.role === 'assistant';
    if (hasTools(message)) {
      const tools = toolsIn(message);
      // Only a template that lists some tool says how to write a call.
      if (message.role === roles.addedTools && (!spoken || listed.length === 0))
        listed = distinct(merged(listed, tools));
      else {
        later = distinct(merged(later, tools));
        if (message.role === roles.foundTools || tools.length === 0) continue;
        note(`You can now also call these tools:\n${stringifyJson(tools.map(({ shown }) => shown.definition))}`);
      }
    } else if (message.role === roles.note) note(message.content);
    else {
      afterNote &&= message.role === 'user';
      messages.push(afterNote ? joinUsers(messages.pop() as Message, message) : message);
    }
  }
  return { messages, tools: listed.map(({ shown }) => shown), callables: distinct(merged(listed, later)) };
}
