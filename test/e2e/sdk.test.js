// The official JavaScript SDK against a real worker, whose grammar makes a random model call tools and write JSON.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import OpenAI from 'openai';
import { zodResponseFormat, zodTextFormat } from 'openai/helpers/zod';
import t from 'tap';
import { z } from 'zod';
import { user } from '../support/http-client.js';
import { startGateway, startWorker } from '../support/processes.js';
import { CHAT_TOOLS, HERMES_TEMPLATE, LLAMA_TEMPLATE, RESPONSE_TOOLS } from '../support/templates.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';

const folder = tinyCheckpoint({ chatTemplate: HERMES_TEMPLATE, config: { max_position_embeddings: 2048 } });
const template = join(folder, 'llama.jinja');
writeFileSync(template, `\ufeff${LLAMA_TEMPLATE.replaceAll('\n', '\r\n')}`);
const worker = await startWorker(['--model', folder, '--threads', 1]);
const gateways = await Promise.all(
  [[], ['--chat-template', template]].map((flags) => startGateway(['--worker', worker.address, ...flags])),
);
const [hermes, llama] = gateways.map(({ url }) => new OpenAI({ baseURL: `${url}/v1`, apiKey: 'none' }));
t.teardown(() => Promise.all([worker, ...gateways].map((process) => process.stop())));

const messages = [user('Good day')];
const idOf = async (text) => (await hermes.post(`${gateways[0].url}/tokenize`, { body: { prompt: text } })).tokens[0];
const [think, thought] = await Promise.all(['<think>', '</think>'].map(idOf));
/** The template lets the model reason first, which a random one would never stop doing. */
const direct = { seed: 1, logit_bias: { [think]: -100, [await idOf('<')]: -100 } };
const answer = z.object({
  fruit: z.enum(['pear', 'fig']),
  ripe: z.boolean(),
  seeds: z.array(z.enum(['a', 'b'])).max(3),
});

t.test('parse() gives a valid object on both routes', async (t) => {
  const chat = await hermes.chat.completions.parse({
    messages,
    response_format: zodResponseFormat(answer, 'answer'),
    ...direct,
  });
  const response = await hermes.responses.parse({
    input: messages,
    text: { format: zodTextFormat(answer, 'answer') },
    ...direct,
  });
  t.ok(answer.safeParse(chat.choices[0].message.parsed).success);
  t.strictSame(response.output_parsed, chat.choices[0].message.parsed);
});

t.test('a model may reason before its structured output', async (t) => {
  const forced_token_ids = [think, await idOf(' cat'), thought];
  const { choices } = await hermes.chat.completions.parse({
    messages,
    response_format: zodResponseFormat(answer, 'a'),
    seed: 1,
    forced_token_ids,
  });
  t.equal(choices[0].message.reasoning_content, ' cat');
  t.ok(answer.safeParse(choices[0].message.parsed).success);
});

for (const [format, client] of Object.entries({ hermes, llama })) {
  t.test(`${format}: a named tool, streamed, and its result`, async (t) => {
    const tool_choice = { type: 'function', function: { name: 'weather' } };
    const deltas = [];
    const stream = client.chat.completions.stream({
      messages,
      tools: CHAT_TOOLS,
      tool_choice,
      return_token_ids: true,
      ...direct,
    });
    stream.on('tool_calls.function.arguments.delta', ({ arguments_delta }) => deltas.push(arguments_delta));
    const {
      choices: [{ message, finish_reason }],
      sglext,
    } = await stream.finalChatCompletion();
    const [call] = message.tool_calls;
    t.strictSame([finish_reason, message.tool_calls.length, call.function.name], ['tool_calls', 1, 'weather']);
    t.match(JSON.parse(call.function.arguments), { city: /^(Oslo|Lima)$/ });
    t.equal(deltas.join(''), call.function.arguments);
    t.strictSame([sglext.prompt_token_ids[0], sglext.completion_token_ids[0].at(-1)], [1, 2]);

    const result = { role: 'tool', tool_call_id: call.id, content: 'rain' };
    const next = await client.chat.completions.create({
      messages: [...messages, message, result],
      tools: CHAT_TOOLS,
      max_tokens: 2,
    });
    t.ok(next.usage.prompt_tokens > sglext.prompt_token_ids.length);
  });

  t.test(`${format}: a required call`, async (t) => {
    const names = new Set();
    for (let seed = 0; seed < 12; seed++) {
      const { output } = await client.responses.create({
        input: 'Hi',
        tools: RESPONSE_TOOLS,
        tool_choice: 'required',
        temperature: 50,
        ...direct,
        seed,
        logit_bias: { [think]: -100 },
        forced_token_ids: format === 'hermes' ? [await idOf('<tool_call>')] : undefined,
      });
      t.ok(output.every((item) => item.type === 'function_call' && JSON.parse(item.arguments)));
      for (const { name } of output) names.add(name);
    }
    t.strictSame([...names].sort(), ['ping', 'weather']);
  });
}

t.test('an unsupported schema is a 400, also for a stream', async (t) => {
  const schema = { type: 'array', items: { type: 'integer' }, uniqueItems: true };
  const call = hermes.chat.completions.create({
    messages,
    stream: true,
    response_format: { type: 'json_schema', json_schema: { name: 'a', schema } },
  });
  await t.rejects(call, { status: 400, message: /uniqueItems/ });
});
