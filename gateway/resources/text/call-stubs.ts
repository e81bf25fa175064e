// Most templates write what follows a turn in the same way whether or not it has calls. Some do not: they head a
// result with its call's name, put results in the calls' order, or end a turn of calls with a token of its own.
import { RawJson } from '../../ground/json/stringify.js';
import type { Conversation, Message, Tool, ToolCall } from './conversation.js';

/** A turn that has nothing but its calls' names and IDs, and `marker` in their arguments. */
export function callsStub(calls: ToolCall[], marker: string): Message {
  const toolCalls = calls.map((call) => ({ ...call, arguments: JSON.stringify({ input: marker }) }));
  return { role: 'assistant', content: '', toolCalls };
}

const parameters = '{"type": "object", "properties": {"input": {"type": "string", "description": "A text"}}}';
const definition = `{"type": "function", "function": {"name": "probe", "description": "A tool", "parameters": ${parameters}}}`;
export const probeTool: Tool = {
  name: 'probe',
  parameters: new RawJson(parameters),
  definition: new RawJson(definition),
};
const calls = ['aaaaaaaaa', 'bbbbbbbbb'].map((id) => ({ id, name: 'probe', arguments: '' }));
const marker = 'the-marker';
const result = 'the-result';

/**
 * For a template that needs the calls, the one of `ends` with which it closes a turn of calls. Undefined for any other.
 * The results come in the other order than the calls.
 */
export async function findEndOfCalls(render: (conversation: Conversation) => Promise<string>, ends: string[]) {
  const after = async (turn: Message) => {
    const results = calls.map(({ id }) => ({ role: 'tool', content: `${result} ${id}`, toolCallId: id }));
    const text = await render({
      messages: [{ role: 'user', content: 'Hi' }, turn, ...results.toReversed()],
      tools: [probeTool],
      variables: undefined,
      reasoningEffort: undefined,
      ending: 'generate',
    }).catch(() => '');
    return text.includes(marker) ? text.split(marker).at(-1) : undefined;
  };
  const withCalls = await after(callsStub(calls, marker));
  const without = await after({ role: 'assistant', content: marker });
  if (withCalls === undefined || (without?.includes(result) && withCalls.endsWith(without.trimStart())))
    return undefined;
  const closing = withCalls.slice(0, Math.max(withCalls.indexOf(result), 0));
  return ends.filter((end) => end && closing.includes(end)).sort((a, b) => closing.indexOf(a) - closing.indexOf(b))[0];
}
