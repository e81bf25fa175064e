// `--chat-template tools`.
import { mkdirSync, rmdirSync, writeFileSync } from 'node:fs';
import t from 'tap';
import { gatewayFlags } from '#cli/gateway.js';
import { CHAT, user } from '../support/http-client.js';
import { byteIds, EOS, scriptedGateway } from '../support/scripted-gateway.js';
import { CHAT_TOOLS, hermesCall } from '../support/templates.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { tinyTokenizer } from '../support/tiny-tokenizer.js';

const { parseArg } = gatewayFlags.find((flag) => flag.long === '--chat-template');
const chatTemplate = parseArg('tools');
const start = (t, options) => scriptedGateway(t, { chatTemplate, describe: { maxModelLen: 2048 }, ...options });
const gateway = await start(t);
const promptOf = async (body, { ok, decode } = gateway) => decode((await ok('/tokenize', body)).tokens);
const system = { role: 'system', content: 'Be brief.' };
const result = (content) => ({ role: 'tool', content });

t.test("the refusal of tools names it, and without tools it is the model's own ChatML", async (t) => {
  const plain = await scriptedGateway(t);
  const { body } = await plain.call(CHAT, { messages: [user('Hi')], tools: CHAT_TOOLS });
  t.match(body.error, { param: 'tools', message: '--chat-template tools' });
  const messages = [system, user('Hi'), { role: 'assistant', content: 'Hello' }, system, user('On')];
  t.equal(await promptOf({ messages }), await promptOf({ messages }, plain));
});

t.test('it shows tools, calls and results', async (t) => {
  const tool_calls = [{ name: 'weather', arguments: '{"city":"Oslo"}' }, { name: 'ping' }].map((f) => ({
    function: f,
  }));
  const messages = [system, user('Hi'), { role: 'assistant', content: 'Wait.', tool_calls }, result('a'), result('b')];
  const [head, ...turns] = (await promptOf({ messages, tools: CHAT_TOOLS })).split('<|im_end|>\n');
  t.match(head, /^<\|im_start\|>system\nBe brief\.\n\n.*\n<tools>\n\{"name": "ping"\}\n\{"name": "weather", .*Lima/);
  t.strictSame(turns, [
    '<|im_start|>user\nHi',
    `<|im_start|>assistant\nWait.\n${hermesCall('weather', '{"city": "Oslo"}')}\n${hermesCall('ping')}`,
    '<|im_start|>user\n<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>',
    '<|im_start|>assistant\n',
  ]);
});

t.test('calls are parsed and a session goes on, also on a model with an EOS of its own', async (t) => {
  const files = {
    'tokenizer.json': JSON.stringify(tinyTokenizer({ style: 'sentencepiece' })),
    'tokenizer_config.json': JSON.stringify({ bos_token: '<s>', eos_token: '</s>' }),
  };
  const llama = await start(t, {
    checkpoint: { tokenizer: { style: 'sentencepiece' } },
    describe: { maxModelLen: 2048, eosTokenIds: [EOS], files },
  });
  for (const [model, first, close] of [
    [gateway, '<|im_start|>system', '<|im_end|>'],
    [llama, '<s>', '</s>'],
  ]) {
    const output = [...byteIds(hermesCall('ping')), EOS];
    model.say(output);
    const ask = (...messages) =>
      model.ok(`/sessions/s${CHAT}`, { messages, tools: CHAT_TOOLS, return_token_ids: true });
    const { choices, prompt_token_ids: prompt } = await ask(user('Hi'));
    t.match(choices[0].message.tool_calls, [{ function: { name: 'ping' } }]);
    t.ok((await model.decode(prompt)).startsWith(first));
    const added = await model.encode(
      `${close}\n<|im_start|>user\n<tool_response>\npong\n</tool_response>${close}\n<|im_start|>assistant\n`,
    );
    const next = await ask(user('Hi'), choices[0].message, result('pong'));
    t.strictSame(next.prompt_token_ids, [...prompt, ...output, ...added.slice(1)]);
  }
});

t.test('a file named tools outranks it, and a folder does not', async (t) => {
  t.chdir(temporaryFolder());
  mkdirSync('tools');
  t.equal(parseArg('tools'), chatTemplate);
  rmdirSync('tools');
  writeFileSync('tools', 'Mine');
  t.equal(parseArg('tools'), 'Mine');
});
