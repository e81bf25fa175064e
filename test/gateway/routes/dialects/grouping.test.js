// However a worker groups tokens, and with any parser on, a client gets the same IDs, logprobs, text and usage.
import { deepStrictEqual as same } from 'node:assert';
import fc from 'fast-check';
import t from 'tap';
import { CHAT, COMPLETIONS, foldChunks, RESPONSES, user } from '../../../support/http-client.js';
import { byteIds, EOS, logprobAt, scriptedGateway } from '../../../support/scripted-gateway.js';
import { CHAT_TOOLS, HERMES_TEMPLATE, LLAMA_TEMPLATE, RESPONSE_TOOLS } from '../../../support/templates.js';

const fragments = [
  ...[
    '<think>',
    '</think>',
    '<tool_call>',
    '</tool_call>',
    '<|python_tag|>',
    '<|im_start|>',
    '<tool',
    '\n',
    ' ',
    '"',
    '{',
    '}',
  ],
  ...['{"name": "ping", "arguments": {}}', '{"name": "weather", "parameters": {"city": "é}</tool_call>"}}'],
  '<tool_call>\n{"name": "ping", "arguments": {"a": [1.0]}}\n</tool_call>',
  ...[' the cat', 'ñ🦊', 'ab', 'b', '\ufeff'],
];

/** A fragment is sent in its usual tokens, as single bytes, or as bytes that stop inside it. */
const scripts = fc.record({
  pieces: fc.array(fc.tuple(fc.constantFrom(...fragments), fc.constantFrom('tokens', 'tokens', 'bytes', 'cut')), {
    maxLength: 7,
  }),
  thinks: fc.boolean(),
  groups: fc.array(fc.integer({ min: 1, max: 12 }), { minLength: 1, maxLength: 4 }),
  stop: fc.subarray(['bb', '🦊a', 't\n', ' cat ']),
  max_tokens: fc.integer({ min: 1, max: 120 }),
});

async function idsOf(gateway, { pieces, thinks }) {
  const all = thinks
    ? [['<think>', pieces[0]?.[1]], ...pieces.slice(0, 1), ['</think>', 'tokens'], ...pieces.slice(1)]
    : pieces;
  const spelled = all.map(([text, how]) =>
    how === 'tokens' ? gateway.encode(text) : byteIds(text).slice(0, how === 'cut' ? -1 : undefined),
  );
  return [...(await Promise.all(spelled)).flat(), EOS];
}

/** The IDs and the text that the contract calls for, by decoding ever longer prefixes with the native tokenizer. */
async function expected(gateway, ids, { stop, max_tokens }) {
  for (let length = 1; ; length++) {
    const text = await gateway.decode(ids.slice(0, length), true);
    const [hit] = stop.filter((string) => text.includes(string));
    if (hit) return { ids: ids.slice(0, length), text: text.slice(0, text.indexOf(hit)) };
    if (length === Math.min(ids.length, max_tokens)) return { ids: ids.slice(0, length), text };
  }
}

const withoutRandomIds = (value) => JSON.parse(JSON.stringify(value).replace(/_[\da-f]{20,32}_/g, '_'));
const check = (seed, property) => fc.assert(fc.asyncProperty(scripts, property), { seed, numRuns: 40 });

async function withTemplate(t, chatTemplate) {
  const gateway = await scriptedGateway(t, { checkpoint: { chatTemplate }, describe: { maxModelLen: 2048 } });

  /** Runs one script whole and unstreamed, then grouped and streamed. */
  const run = async (path, input, script) => {
    const ids = await idsOf(gateway, script);
    const body = { ...input, stop: script.stop, max_tokens: script.max_tokens, seed: 1, return_token_ids: true };
    gateway.say(ids, { groups: [1000] });
    const reply = withoutRandomIds(await gateway.ok(path, body));
    gateway.say(ids, { groups: script.groups });
    const events = withoutRandomIds(await gateway.stream(path, { ...body, stream_options: { include_usage: true } }));
    const want = await expected(gateway, ids, script);
    same(reply.sglext.completion_token_ids[0], want.ids);
    return { reply, events, want, logprobs: want.ids.map((_, position) => logprobAt(position)) };
  };

  const sameChunks = ({ reply, events, want }) => {
    same(foldChunks(events), reply.choices);
    same([events.at(-2).sglext, events.at(-1).usage], [reply.sglext, reply.usage]);
    same(reply.usage.completion_tokens, want.ids.length * reply.choices.length);
  };

  await t.test('completions', (t) =>
    t.resolves(
      check(1, async (script) => {
        const result = await run(COMPLETIONS, { prompt: 'x', logprobs: 2, n: 2 }, script);
        sameChunks(result);
        same(result.reply.choices[1].text, result.want.text);
        same(result.reply.choices[1].logprobs.token_logprobs, result.logprobs);
      }),
    ),
  );

  await t.test('chat', (t) =>
    t.resolves(
      check(2, async (script) => {
        const result = await run(
          CHAT,
          { messages: [user('Hi')], tools: CHAT_TOOLS, logprobs: true, top_logprobs: 3, n: 2 },
          script,
        );
        sameChunks(result);
        const { content } = result.reply.choices[0].logprobs;
        same(
          content.map((entry) => entry.logprob),
          result.logprobs,
        );
        same(
          content.map((entry) => entry.top_logprobs[2].logprob),
          result.want.ids.map((_, position) => -position - 3),
        );
      }),
    ),
  );

  await t.test('responses', (t) =>
    t.resolves(
      check(3, async (script) => {
        const input = { input: 'Hi', tools: RESPONSE_TOOLS, include: ['message.output_text.logprobs'], store: false };
        const { reply, events, want, logprobs } = await run(RESPONSES, input, script);
        const { output, usage, sglext, status } = events.at(-1).response;
        same([output, usage, sglext, status], [reply.output, reply.usage, reply.sglext, reply.status]);
        same(sglext.completion_logprobs, [logprobs]);
        const deltas = events.filter((event) => event.type.endsWith('.delta'));
        same(
          deltas.flatMap((event) => event.token_ids),
          want.ids,
        );
        for (const item of output) {
          const text = deltas.flatMap((event) => (event.item_id === item.id ? event.delta : [])).join('');
          same(text, item.arguments ?? item.content[0].text);
        }
      }),
    ),
  );
}

t.test('Hermes calls', (t) => withTemplate(t, HERMES_TEMPLATE));
t.test('Llama calls', (t) => withTemplate(t, LLAMA_TEMPLATE));
