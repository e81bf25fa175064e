// A template may mention one family's markers and write its calls in another way. What it writes decides.
import { tryRender } from '../../../jinja/render.js';
import { stringifyJson } from '../../ground/json/stringify.js';
import { probeTool } from '../../resources/text/call-stubs.js';
import { MessageParser } from './message-parser.js';
import type { ToolFormat } from './syntax/tool-format.js';

const question = 'the-question';
/** A number, since some templates leave out the quotes that their models write around a string. */
const value = '918273645';
const call = {
  id: 'aaaaaaaaa',
  type: 'function',
  function: { name: probeTool.name, arguments: { input: Number(value) } },
};
const variables = stringifyJson({
  messages: [
    { role: 'user', content: question },
    { role: 'assistant', content: '', tool_calls: [call] },
  ],
  tools: [probeTool.definition],
  bos_token: '',
  eos_token: '',
});

/** What a template writes after the user's message, for a turn with one call. Undefined if it does not write the call. */
export function templateCall(source: string): string | undefined {
  const text = tryRender({ source, variables: [variables] });
  return typeof text === 'string' && text.includes(value) ? text.split(question).at(-1) : undefined;
}

/** Whether `format` finds the call in that text, wherever in it the turn begins. */
export function readsCall(format: ToolFormat, text: string): boolean {
  const openings = [...format.triggers, ...(format.bare ?? [])];
  const tools = { format, tools: [probeTool], names: undefined, parallel: true, enforced: false };
  for (let at = text.lastIndexOf(value); at >= 0; at--) {
    if (!openings.some((opening) => text.startsWith(opening, at))) continue;
    const parser = new MessageParser({ reasoning: 'off', tools }, String);
    parser.push(text.slice(at), true);
    if (parser.message.toolCalls.some((found) => found.arguments.includes(value))) return true;
  }
  return false;
}
