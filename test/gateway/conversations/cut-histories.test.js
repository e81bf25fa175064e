import t from 'tap';
import { CHAT, RESPONSES, user } from '../../support/http-client.js';
import { byteIds, scriptedGateway } from '../../support/scripted-gateway.js';
import { CHAT_TOOLS, HERMES_TEMPLATE, hermesCall, RESPONSE_TOOLS } from '../../support/templates.js';

const OUTPUT = byteIds(`<think>é</think>\n\n${hermesCall('weather', '{"city": "Oslo", "n": [1]}')}`);
/** As Qwen3-Coder's does, it takes the arguments apart. */
const ITEMS_TEMPLATE = HERMES_TEMPLATE.replace(
  '(call.function.arguments | tojson)',
  '(call.function.arguments | items | list | string)',
);
const start = (chatTemplate) =>
  scriptedGateway(t, { chatTemplate, toolCallParser: 'hermes', describe: { maxModelLen: 4096 } });
const gateways = await Promise.all([HERMES_TEMPLATE, ITEMS_TEMPLATE].map(start));

t.test('an answer is accepted back on every dialect, wherever it was cut off', async (t) => {
  for (const gateway of gateways) {
    gateway.say(OUTPUT, { groups: [200] });
    const refused = [];
    const send = async (path, body) => {
      const reply = await gateway.call(path, body);
      if (reply.status !== 200) refused.push([path, body.max_tokens, reply.text]);
      return reply.body;
    };
    for (let max_tokens = 0; max_tokens <= OUTPUT.length; max_tokens += 3) {
      const base = max_tokens % 2 ? `/sessions/s${max_tokens}` : '';
      const chat = { tools: CHAT_TOOLS, tool_choice: 'required', max_tokens };
      const [{ message }] = (await send(base + CHAT, { ...chat, messages: [user('Hi')] })).choices;
      await send(base + CHAT, { ...chat, messages: [user('Hi'), message, user('On')] });
      const responses = { ...chat, tools: RESPONSE_TOOLS };
      const { id, output } = await send(base + RESPONSES, { ...responses, input: 'Hi' });
      await send(base + RESPONSES, { ...responses, input: [user('Hi'), ...output, user('On')] });
      await send(base + RESPONSES, { ...responses, input: 'On', previous_response_id: id, instructions: 'Other' });
    }
    t.same(refused, []);
  }
});

t.test('the template gets cut arguments as text, or as what they hold if it needs an object', async (t) => {
  const tool_calls = [{ function: { name: 'f', arguments: '{"host": "a' } }];
  const body = { messages: [user('Hi'), { role: 'assistant', tool_calls }] };
  const prompts = await Promise.all(
    gateways.map(async ({ ok, decode }) => decode((await ok('/tokenize', body)).tokens)),
  );
  t.match(prompts, [String.raw`"arguments": "{\"host\": \"a"}`, `"arguments": [('host', 'a')]}`]);
});
