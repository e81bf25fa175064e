// The Python SDK's helpers, the Agents SDK and the Open Responses schema, with tools, reasoning and structured output.
import t from 'tap';
import { httpClient, idsThrough } from '../support/http-client.js';
import { pythonModule, templateFile } from './python.js';
import { SMOLLM2 as model, serve } from './server.js';

// SmolLM2's own template has no tools.
const { url, client } = await serve(t, model, '--chat-template', templateFile('qwen2_5'));

const input = 'What is the capital of France?';
const messages = [{ role: 'user', content: input }];
const weather = {
  name: 'weather',
  strict: true,
  parameters: {
    type: 'object',
    properties: { city: { enum: ['Paris', 'Zürich'] } },
    required: ['city'],
    additionalProperties: false,
  },
};
const greedy = { model, temperature: 0 };
const answer = { ...greedy, input, max_output_tokens: 32 };
const call = {
  ...answer,
  tools: [{ type: 'function', ...weather }],
  tool_choice: { type: 'function', name: 'weather' },
};

t.test("the Python SDK's stream() and parse()", async (t) => {
  const sdk = pythonModule(t, 'openai_sdk');

  for (const [request, type] of [
    [answer, 'message'],
    [call, 'function_call'],
  ]) {
    // get_final_response() raises on a response that is cut short.
    const stop = ['.'];
    const { sglext, output_text } = await client.responses.create({ ...request, stop, return_token_ids: true });
    const { ids, text, response } = await sdk('response_stream', { url, stop, ...request });
    t.match(response, { status: 'completed', output: [{ type }] });
    t.equal(text, output_text);
    t.strictSame(response.sglext.completion_token_ids, sglext.completion_token_ids, `${type}: final IDs`);
    t.strictSame([ids], sglext.completion_token_ids, `${type}: event IDs`);
  }

  const chatCall = { ...greedy, messages, tools: [{ type: 'function', function: weather }], tool_choice: 'required' };
  const request = { ...chatCall, parallel_tool_calls: false, max_tokens: 64 };
  const { choices } = await client.chat.completions.create({ ...request, return_token_ids: true });
  const { ids, message } = await sdk('chat_stream', { url, ...request });
  t.strictSame(ids, choices[0].token_ids, 'chat: event IDs');
  t.match(message.tool_calls, [{ function: { name: 'weather', parsed_arguments: { city: /^(Paris|Zürich)$/ } } }]);

  const verdict = { fruit: /^(apple|pear)$/, ripe: Boolean };
  t.match(await sdk('response_parse', { url, ...answer }), verdict);
  t.match(await sdk('chat_parse', { url, ...greedy, messages, max_tokens: 64 }), verdict);
});

t.test("the Python SDK's socket and compaction, in a session", async (t) => {
  const base = `${url}/sessions/socket`;
  const ends = await pythonModule(t, 'openai_sdk')('socket_episode', { url: base, model, max_output_tokens: 8 });
  const { trajectories } = await httpClient(base).ok('/trajectories');
  t.strictSame(
    trajectories.map(({ token_ids, turns }) => [token_ids, turns.length]),
    [
      [idsThrough(ends[0]), 3],
      [idsThrough(ends[1]), 1],
    ],
  );
});

t.test('a two-turn tool loop in the Agents SDK', async (t) => {
  const agents = pythonModule(t, 'agents_sdk');
  for (const api of ['responses', 'chat']) {
    for (const streamed of [false, true]) {
      const { cities, items, answer } = await agents('tool_loop', { url, model, api, streamed });
      t.equal(cities.length, 1, `${api}, streamed ${streamed}: the tool ran once`);
      t.strictSame(items, ['tool_call_item', 'tool_call_output_item', 'message_output_item']);
      t.match(answer, /\w/);
    }
  }
});

t.test('responses and their events fit the Open Responses schema', async (t) => {
  const schema = pythonModule(t, 'open_responses');
  const stored = await client.responses.create({ ...answer, store: true });
  const requests = {
    text: { ...answer, instructions: 'Be brief.', metadata: { run: '7' }, return_token_ids: true },
    logprobs: { ...answer, include: ['message.output_text.logprobs'], top_logprobs: 2 },
    incomplete: { ...answer, max_output_tokens: 16, ignore_eos: true },
    'a tool call': call,
    'a chained turn': { ...answer, previous_response_id: stored.id },
    'a JSON object': { ...answer, max_output_tokens: 16, text: { format: { type: 'json_object' } } },
  };
  const validate = async (name, events) => t.strictSame(await schema('violations', { events }), [], name);
  const wrap = (response) => ({ type: 'response.completed', sequence_number: 0, response });

  await validate('a stored response', [wrap(await client.responses.retrieve(stored.id))]);
  for (const [name, request] of Object.entries(requests)) {
    const events = [wrap(await client.responses.create(request))];
    for await (const event of await client.responses.create({ ...request, stream: true })) events.push(event);
    await validate(name, events);
  }
  for (const fault of [{ usage: {} }, { created_at: '1' }, { completed_at: undefined }, { truncation: 'some' }]) {
    const found = await schema('violations', { events: [wrap({ ...stored, ...fault })] });
    t.match(found, [Object.keys(fault)[0]], 'the validator does find faults');
  }
});
