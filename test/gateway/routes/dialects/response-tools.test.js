// Custom tools, namespaces and tool search, as Codex uses them.
import OpenAI from 'openai';
import t from 'tap';
import { idsThrough, RESPONSES, user } from '../../../support/http-client.js';
import { byteIds, EOS, scriptedGateway } from '../../../support/scripted-gateway.js';
import { HERMES_TEMPLATE, hermesCall } from '../../../support/templates.js';

const gateway = await scriptedGateway(t, { chatTemplate: HERMES_TEMPLATE, describe: { maxModelLen: 4096 } });
const apiAt = (base) => new OpenAI({ baseURL: `${gateway.url}${base}/v1`, apiKey: 'none', maxRetries: 0 }).responses;
const say = (output) => gateway.say([...byteIds(output), EOS], { groups: [7] });
const startsWith = (t, reply, earlier) =>
  t.strictSame(reply.sglext.prompt_token_ids.slice(0, idsThrough(earlier).length), idsThrough(earlier));

const format = { type: 'grammar', syntax: 'lark', definition: 'start: "a"' };
const members = [
  { type: 'function', name: 'find', description: 'Finds', parameters: { type: 'object' } },
  { type: 'custom', name: 'run' },
];
const tools = [
  { type: 'custom', name: 'patch', description: 'Edits', format },
  { type: 'namespace', name: 'docs', description: 'The manual', tools: members },
];
const common = { input: [user('Hi')], tools, return_token_ids: true };
const PATCH = '*** "é"\n\\ {}';
const OUTPUT = [
  hermesCall('patch', String.raw`{ "input": "*** \"\u00e9\"\n\\ {}" }`),
  hermesCall('docs__find', '{"q": 1}'),
  hermesCall('docs__run', '{"input": ""}'),
].join('\n');
const outputsOf = ({ output }) =>
  output.flatMap(({ type, call_id }) => (call_id ? { type: `${type}_output`, call_id, output: 'ok' } : []));

async function streamed(responses, body) {
  const stream = responses.stream(body);
  const events = [];
  for await (const event of stream) events.push(structuredClone(event));
  return { events, response: await stream.finalResponse() };
}

t.test('their calls come as the items and events of their kind', async (t) => {
  say(OUTPUT);
  for (const tool_choice of ['auto', 'required']) {
    const { events, response } = await streamed(apiAt(''), { ...common, tool_choice });
    for (const { output } of [response, await apiAt('').create({ ...common, tool_choice })]) {
      t.strictSame(
        output.map((item) => [item.type, item.namespace, item.name, item.input ?? item.arguments, item.status]),
        [
          ['custom_tool_call', undefined, 'patch', PATCH, 'completed'],
          ['function_call', 'docs', 'find', '{"q": 1}', 'completed'],
          ['custom_tool_call', 'docs', 'run', '', 'completed'],
        ],
      );
    }
    const place = { output_index: 0, item_id: response.output[0].id };
    t.hasStrict(events.slice(2, 6), [
      { type: 'response.output_item.added', item: { type: 'custom_tool_call', input: '' } },
      { type: 'response.custom_tool_call_input.delta', ...place, delta: PATCH },
      { type: 'response.custom_tool_call_input.done', ...place, input: PATCH },
      { type: 'response.output_item.done', item: response.output[0] },
    ]);
    t.strictSame(
      events.flatMap((event) => event.token_ids ?? []),
      [...byteIds(OUTPUT), EOS],
    );
    t.strictSame(response.tools, tools);
  }
});

t.test('the model is shown functions', async (t) => {
  const { sglext } = await apiAt('').create(common);
  const shown = JSON.parse(/system\n(.*)<\|im_end/.exec(await gateway.decode(sglext.prompt_token_ids))[1]);
  const input = { type: 'string', description: /lark grammar:\nstart: "a"$/ };
  t.match(
    shown.map((tool) => tool.function),
    [
      { name: 'patch', description: 'Edits', parameters: { properties: { input }, required: ['input'] } },
      { name: 'docs__find', description: 'The manual\n\nFinds', parameters: { type: 'object' } },
      { name: 'docs__run' },
    ],
  );
});

t.test('tool_choice names them', async (t) => {
  for (const [tool_choice, names] of [
    [{ type: 'custom', name: 'patch' }, ['patch']],
    [{ type: 'function', name: 'find' }, ['docs__find']],
    [{ type: 'custom', namespace: 'docs', name: 'run' }, ['docs__run']],
    [
      { type: 'allowed_tools', mode: 'required', tools: [{ type: 'namespace', name: 'docs' }] },
      ['docs__find', 'docs__run'],
    ],
  ]) {
    await apiAt('').create({ ...common, tool_choice });
    const { tags } = JSON.parse(gateway.lastSubmission().grammar.source).format.elements.at(-1);
    t.strictSame(
      tags.map(({ begin }) => /"name": "(\w+)"/.exec(begin)[1]),
      names,
    );
  }
});

t.test('sessions, references and chains keep the sampled IDs, wherever a call was cut', async (t) => {
  say(OUTPUT);
  for (let budget = byteIds(OUTPUT).length + 1; budget > 0; budget -= 13) {
    const body = { ...common, tool_choice: 'required', max_output_tokens: budget };
    const session = apiAt(`/sessions/cut-${budget}`);
    const reply = await session.create(body);
    for (const output of [reply.output, reply.output.map(({ id }) => ({ type: 'item_reference', id }))]) {
      const input = [user('Hi'), ...output, ...outputsOf(reply), user('On')];
      startsWith(t, await session.create({ ...body, input, store: false }), reply);
    }
    const first = await apiAt('').create(body);
    const input = [...outputsOf(first), user('On')];
    startsWith(t, await apiAt('').create({ ...body, input, previous_response_id: first.id }), first);
  }
});

t.test('a custom call with anything but its one text is malformed, and so is text', async (t) => {
  for (const args of ['{"patch": "a"}', '{"input": 1}', '{"input": "a", "more": 1}']) {
    say(hermesCall('patch', args));
    const { output, output_text } = await apiAt('').create(common);
    t.strictSame([output.length, output_text], [1, hermesCall('patch', args)]);
  }
});

t.test('a search brings tools, and the session goes on', async (t) => {
  const session = apiAt('/sessions/search');
  const body = { ...common, tools: [{ type: 'tool_search', execution: 'client', parameters: { type: 'object' } }] };
  say(hermesCall('tool_search', '{"query":  "manual"}'));
  const { events, response } = await streamed(session, body);
  const [search] = response.output;
  t.hasStrict(search, { type: 'tool_search_call', execution: 'client', arguments: { query: 'manual' } });
  t.strictSame([events.flatMap((event) => event.token_ids ?? [])], response.sglext.completion_token_ids);

  say(hermesCall('docs__run', '{"input": "a"}'));
  const found = { type: 'tool_search_output', call_id: search.call_id, execution: 'client', tools: [tools[1]] };
  const next = await session.create({
    ...body,
    input: [user('Hi'), search, found],
    tool_choice: { type: 'custom', name: 'run' },
  });
  startsWith(t, next, response);
  t.match(await gateway.decode(next.sglext.prompt_token_ids), /<\|im_start\|>tool\n.*"docs__find".*"docs__run"/);
  t.hasStrict(next.output, [{ type: 'custom_tool_call', namespace: 'docs', name: 'run', input: 'a' }]);
});

t.test('what cannot be told apart or run is refused', async (t) => {
  const crowd = (name) => ({
    ...tools[1],
    name,
    tools: Array.from({ length: 300 }, (_, at) => ({ type: 'custom', name: `t${at}` })),
  });
  for (const [fields, param, message] of [
    [{ tools: [...tools, { type: 'function', name: 'docs__find' }] }, 'tools', 'both be called "docs__find"'],
    [{ tools: [...tools, { type: 'function', name: 'patch' }] }, 'tools', 'both be called "patch"'],
    [{ tools: [crowd('a'), crowd('b')] }, 'tools', '600 tools exceed the limit of 512'],
    [{ tools: [{ ...tools[1], tools: [tools[1]] }] }, 'tools[0].tools[0].type', 'can be in a namespace'],
    [{ tools: [{ type: 'tool_search' }] }, 'tools[0].execution', 'that the client runs'],
    [{ tool_choice: { type: 'custom', namespace: 'other', name: 'run' } }, 'tool_choice', '"other__run"'],
  ]) {
    t.match(await gateway.call(RESPONSES, { ...common, ...fields }), {
      status: 400,
      body: { error: { param, message } },
    });
  }
});
