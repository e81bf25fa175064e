/** What the tests of Anthropic's dialect share. */
import { CHAT_TOOLS } from './templates.js';

export const MESSAGES = '/v1/messages';

export const MESSAGE_TOOLS = CHAT_TOOLS.map(({ function: { name, parameters = { type: 'object' } } }) => ({
  name,
  input_schema: parameters,
}));

export const assistant = (content) => ({ role: 'assistant', content });

/** The user's message that answers every call in a reply. */
export function resultsOf({ content }) {
  const calls = content.filter((block) => block.type === 'tool_use');
  const results = calls.map(({ id }) => ({ type: 'tool_result', tool_use_id: id, content: 'rain' }));
  return { role: 'user', content: results.length > 0 ? results : 'On' };
}
