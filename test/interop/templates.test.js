// Prompt IDs against transformers' apply_chat_template, on real templates.
import { readFileSync } from 'node:fs';
import t from 'tap';
import { httpClient } from '../support/http-client.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { pythonModule, templateFile } from './python.js';
import { serve } from './server.js';

const tokenizer = pythonModule(t, 'reference_tokenizer');

// JSON is kept as text throughout: JavaScript would turn 1.0 into 1, move the key "2" first and round the long integer.
const WEATHER = String.raw`"name": "weather", "description": "Météo <à> 東京 & \"more\" 🦊\n\u2028", "parameters": {
  "type": "object",
  "properties": {
    "zone": {"type": "number", "minimum": 0.0, "maximum": 1.50, "default": 1.0, "multipleOf": 1e-7},
    "10": {"type": "integer", "maximum": 9007199254740993, "examples": [1e3, 1e16, 1e21, 0.00001, -0.0]},
    "2": {"type": ["string", "null"], "enum": ["é<", "\u00fc", null], "default": null}},
  "required": [], "additionalProperties": false}`;
const PING = '"name": "ping", "parameters": {"type": "object", "properties": {}}';
const CHAT_TOOLS = `[{"type": "function", "function": {${WEATHER}}}, {"type": "function", "function": {${PING}}}]`;
const RESPONSES_TOOLS = `[{"type": "function", ${WEATHER}}, {"type": "function", ${PING}}]`;
const ARGUMENTS = '{"zone":1.0,"10":9007199254740993,"2":"é<"}';

const system = { role: 'system', content: ' Be brief. ' };
const user = { role: 'user', content: '\tWeather in Zürich?\u0085\n' };
const call = (id, name, text) => ({ id, type: 'function', function: { name, arguments: text } });
const calls = (...tool_calls) => ({ role: 'assistant', content: '', tool_calls });
const result = (tool_call_id, content) => ({ role: 'tool', tool_call_id, content });
const toolLoop = [user, calls(call('a', 'weather', ARGUMENTS)), result('a', '{"°C": 21.0}')];

const CONVERSATIONS = {
  'one question': { messages: [user] },
  'several turns': {
    messages: [system, user, { role: 'assistant', content: '<think>\nHm\n</think>\n\n  Fine.' }, user],
  },
  'template variables': { messages: [user], chat_template_kwargs: { enable_thinking: false, date_string: '1 May' } },
  'a continued answer': { messages: [user, { role: 'assistant', content: 'It is ' }], continue_final_message: true },
  tools: { messages: [system, user], tools: CHAT_TOOLS },
  'a tool result': { messages: toolLoop, tools: CHAT_TOOLS },
  'reasoning before a call': {
    messages: [user, { ...calls(call('a', 'ping', '{}')), reasoning_content: '\n Ask first. \n' }, result('a', 'pong')],
    tools: CHAT_TOOLS,
  },
};
const PARALLEL_CALLS = {
  messages: [user, calls(call('a', 'weather', ARGUMENTS), call('b', 'ping', '{}')), result('a', '21'), result('b', '')],
  tools: CHAT_TOOLS,
};
const TOOL_LOOP_ITEMS = [
  user,
  { type: 'function_call', call_id: 'a', name: 'weather', arguments: ARGUMENTS },
  { type: 'function_call_output', call_id: 'a', output: '{"°C": 21.0}' },
];

function bodyOf({ tools, ...fields }) {
  const json = JSON.stringify({ ...fields, return_token_ids: true });
  return tools ? `{"tools": ${tools}, ${json.slice(1)}` : json;
}

for (const template of ['qwen2_5', 'qwen3', 'llama3_1']) {
  t.test(template, async (t) => {
    const model = tinyCheckpoint({
      chatTemplate: readFileSync(templateFile(template), 'utf8'),
      tokenizer: { addBos: template === 'llama3_1' },
      config: { max_position_embeddings: 4096 },
    });
    const { url } = await serve(t, model);
    const post = async (path, request) => (await httpClient(url).call(path, bodyOf(request))).body;
    const samePrompt = async (found, request, message) => {
      const wanted = await tokenizer('chat_prompt', { model, body: bodyOf(request) });
      // The text is compared first because its diff can be read.
      const text = (ids) => tokenizer('decode', { model, ids });
      if (t.equal(await text(found), await text(wanted), message)) t.strictSame(found, wanted, message);
    };

    const parallel = template === 'llama3_1' ? {} : { 'parallel calls': PARALLEL_CALLS };
    for (const [name, request] of Object.entries({ ...CONVERSATIONS, ...parallel })) {
      const chat = await post('/v1/chat/completions', { ...request, max_tokens: 1 });
      t.equal(chat.error, undefined);
      await samePrompt(chat.prompt_token_ids, request, `${name}, on chat`);
      await samePrompt((await post('/tokenize', request)).tokens, request, `${name}, on /tokenize`);
    }

    const response = await post('/v1/responses', {
      input: TOOL_LOOP_ITEMS,
      tools: RESPONSES_TOOLS,
      max_output_tokens: 16,
    });
    await samePrompt(response.sglext.prompt_token_ids, CONVERSATIONS['a tool result'], 'a tool result, on responses');

    if (template === 'llama3_1') {
      const { error } = await post('/v1/chat/completions', PARALLEL_CALLS);
      t.match(error.message, /single tool-call/, "the template's own refusal reaches the client");
    }
  });
}
