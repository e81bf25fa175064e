/** Chat requests for templates. Tools stay text: JavaScript would turn 1.0 into 1, move "2" first and round the integer. */
const WEATHER = String.raw`"name": "weather", "description": "Météo <à> 東京 & \"more\" 🦊\n\u2028", "parameters": {
  "type": "object",
  "properties": {
    "zone": {"type": "number", "minimum": 0.0, "maximum": 1.50, "default": 1.0, "multipleOf": 1e-7},
    "10": {"type": "integer", "maximum": 9007199254740993, "examples": [1e3, 1e16, 1e21, 0.00001, -0.0]},
    "2": {"type": ["string", "null"], "enum": ["é<", "\u00fc", null], "default": null}},
  "required": [], "additionalProperties": false}`;
const PING = '"name": "ping", "parameters": {"type": "object", "properties": {}}';
const SEARCH = `"name": "search", "description": "Looks it up.", "strict": true, "parameters": {"type": "object", "properties": {
  "query": {"type": "string", "description": "What's wanted"},
  "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": null, "description": "How many", "title": "Limit"},
  "items": {"type": "array", "description": "Where", "items": {"type": "object", "properties": {"a": {"type": "boolean", "description": "A"}}, "required": ["a"]}},
  "mode": {"type": "string", "enum": ["fast", "deep"], "default": "fast", "description": "How"}}, "required": ["query"]}`;
const chatTools = (...tools) => `[${tools.map((tool) => `{"type": "function", "function": {${tool}}}`)}]`;
const [ODD, USUAL] = [chatTools(WEATHER, PING), chatTools(SEARCH)];
export const RESPONSES_TOOLS = `[{"type": "function", ${WEATHER}}, {"type": "function", ${PING}}]`;
const ARGUMENTS = '{"zone":1.0,"10":9007199254740993,"2":"é<"}';
const NESTED =
  '{"query": "it\'s \\"<x>\\"\\n", "limit": null, "items": [{"a": true}, {"a": false}], "more": {"k": [1, 2.5]}}';

const system = { role: 'system', content: ' Be brief. ' };
const user = { role: 'user', content: '\tWeather in Zürich?\u0085\n' };
const said = (content, fields) => ({ role: 'assistant', content, ...fields });
const reasoned = (text) => ({ reasoning_content: text, reasoning: text });
const [a, b] = ['call00001', 'call00002'];
const call = (id, name, text) => ({ id, type: 'function', function: { name, arguments: text } });
const calls = (...tool_calls) => said('', { tool_calls });
const result = (tool_call_id, content) => ({ role: 'tool', tool_call_id, content });
const searching = [user, calls(call(a, 'search', NESTED)), result(a, '[1, 2]')];

export const CONVERSATIONS = {
  'one question': { messages: [user] },
  'several turns': { messages: [system, user, said('<think>\nHm\n</think>\n\n  Fine.'), user] },
  'template variables': { messages: [user], chat_template_kwargs: { enable_thinking: false, date_string: '1 May' } },
  'a continued answer': { messages: [user, said('It is ')], continue_final_message: true },
  tools: { messages: [system, user], tools: ODD },
  'a tool result': { messages: [user, calls(call(a, 'weather', ARGUMENTS)), result(a, '{"°C": 21.0}')], tools: ODD },
  'reasoning before a call': {
    messages: [user, { ...calls(call(a, 'ping', '{}')), ...reasoned('\n Ask first. \n') }, result(a, 'pong')],
    tools: ODD,
  },
};

export const PARALLEL_CALLS = {
  messages: [user, calls(call(a, 'weather', ARGUMENTS), call(b, 'ping', '{}')), result(a, '21'), result(b, '')],
  tools: ODD,
};

/** Not every template takes these. */
export const MORE_CONVERSATIONS = {
  'parallel calls': PARALLEL_CALLS,
  "pydantic's tool": { messages: [user], tools: USUAL },
  'nested arguments': { messages: searching, tools: USUAL },
  'a finished tool loop': { messages: [system, ...searching, said('Found.'), user], tools: USUAL },
  'text beside a call': { messages: searching.with(1, { ...searching[1], content: 'Let me look.\n' }), tools: USUAL },
  'null content': { messages: searching.with(1, { ...searching[1], content: null }), tools: USUAL },
  'a named result': { messages: searching.with(2, { ...searching[2], name: 'search' }), tools: USUAL },
  'calls without tools': { messages: searching },
  'earlier reasoning': { messages: [user, said('One', reasoned('Why')), user, said('Two', reasoned('Because')), user] },
  'no generation prompt': { messages: [system, user, said('Done', reasoned('So'))], add_generation_prompt: false },
  thinking: {
    messages: [system, user],
    chat_template_kwargs: { enable_thinking: true, thinking: true, reasoning_effort: 'high' },
  },
  'empty messages': { messages: [{ ...system, content: '' }, { ...user, content: '' }, said(''), user] },
  'a late system message': { messages: [user, said('Yes'), system, user] },
  'two users in a row': { messages: [user, { ...user, name: 'Ann', content: "{{ 1 }} <b> & 'q' 🦊\r\n" }] },
};

export const TOOL_LOOP_ITEMS = [
  user,
  { type: 'function_call', call_id: a, name: 'weather', arguments: ARGUMENTS },
  { type: 'function_call_output', call_id: a, output: '{"°C": 21.0}' },
];

export function bodyOf({ tools, ...fields }) {
  const json = JSON.stringify({ ...fields, return_token_ids: true });
  return tools ? `{"tools": ${tools}, ${json.slice(1)}` : json;
}
