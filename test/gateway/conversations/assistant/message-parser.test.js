import { deepStrictEqual as same } from 'node:assert';
import fc from 'fast-check';
import t from 'tap';
import { MessageParser } from '#gateway/conversations/assistant/message-parser.js';
import { toolFormatOf } from '#gateway/conversations/assistant/tool-formats.js';
import { hermesCall } from '../../../support/templates.js';

const hermes = { format: toolFormatOf('', 'hermes'), parallel: true };
const llama = { format: toolFormatOf('', 'llama3_json'), names: ['f'] };

function parse(pieces, tools, reasoning = 'possible') {
  const parser = new MessageParser({ reasoning, tools }, String);
  for (const piece of pieces) parser.push(piece, false);
  parser.push('', true);
  const { content, reasoning: thought = '', toolCalls } = parser.message;
  return [thought, content, ...toolCalls.map((call) => `${call.name} ${call.arguments}`)];
}

const asText = (text, tools = hermes) => [text, tools, ['', text]];
const cases = {
  'reasoning, then an answer': ['<think>\na\n\nb\n</think>\n\nc\n', hermes, ['a\n\nb', 'c\n']],
  'reasoning that never ends': [' <think>a</thi', hermes, ['a</thi', '']],
  'a later <think>': asText('a <think>b</think>'),
  'a call inside reasoning': [`<think>${hermesCall('f')}</think>`, hermes, [hermesCall('f'), '']],
  'a call in reasoning that never closes': [`<think>a\n${hermesCall('f')}`, hermes, ['a', '', 'f {}']],
  'a mention before such a call': [`<think><tool_call> a\n${hermesCall('f')}b`, hermes, ['<tool_call> a', 'b', 'f {}']],
  'a bad call in reasoning that never closes': ['<think>a\n<tool_call>{', hermes, ['a\n<tool_call>{', '']],
  'arguments in a string': [hermesCall('f', '"{\\"x\\": 1.0}"'), hermes, ['', '', 'f {"x": 1.0}']],
  'a string that holds no arguments': asText(hermesCall('f', '"x"')),
  'text around parallel calls': [
    `a\n${hermesCall('f', '{"x": 1.0}')}\n${hermesCall('g')}\nb`,
    hermes,
    ['', 'ab', 'f {"x": 1.0}', 'g {}'],
  ],
  'a marker inside an argument': [
    hermesCall('f', '{"x": "\\"}</tool_call>"}'),
    hermes,
    ['', '', 'f {"x": "\\"}</tool_call>"}'],
  ],
  'arguments before the name': [
    '<tool_call>{"arguments":{"a":1},"name":"f"}</tool_call>',
    hermes,
    ['', '', 'f {"a":1}'],
  ],
  'no arguments': ['<tool_call>{"name": "f"}</tool_call>', hermes, ['', '', 'f {}']],
  'a close that a stop string took': ['<tool_call>{"name": "f", "arguments": {}}\n', hermes, ['', '', 'f {}']],
  'a good call after a bad one': [
    `<tool_call>{"name": "f"</tool_call>${hermesCall('g')}`,
    hermes,
    ['', '<tool_call>{"name": "f"</tool_call>', 'g {}'],
  ],
  'a second call where one is allowed': [
    hermesCall('f') + hermesCall('g'),
    { ...hermes, parallel: false },
    ['', hermesCall('g'), 'f {}'],
  ],
  'bad JSON': asText(`a\n${hermesCall('f', "{'x': 1}")}\nb`),
  'arguments that are no object': asText(hermesCall('f', '[1]')),
  'a call that is cut short': asText('<tool_call>\n{"name": "f", "arguments": {"x'),
  'text before the close': asText('<tool_call>{"name": "f"} and</tool_call>'),
  'a tool that is not allowed': asText(hermesCall('g'), { ...hermes, names: ['f'] }),
  'a bare call': ['{"name": "f", "parameters": {"x": 1}}\n', llama, ['', '', 'f {"x": 1}']],
  'a tagged bare call': ['<|python_tag|>{"name": "f", "parameters": {}}', llama, ['', '', 'f {}']],
  'other JSON': asText('{"name": "Bob"}', llama),
  'a bare call with text after it': ['{"name": "f", "parameters": {}} done', llama, ['', ' done', 'f {}']],
  'plain text for a bare format': asText('\n Hello {', llama),
};

for (const [name, [text, tools, expected]] of Object.entries(cases)) {
  t.strictSame([parse([text], tools), parse([...text], tools)], [expected, expected], name);
}
t.strictSame(parse(['a</think>b'], undefined, 'open'), ['a', 'b'], 'reasoning that the prompt opened');

t.test('a call in reasoning that is cut short is a draft', async (t) => {
  const parser = new MessageParser({ reasoning: 'open', tools: hermes }, String);
  parser.push(hermesCall('f'), 'cut');
  t.hasStrict(parser.message, { reasoning: hermesCall('f'), content: '' });
});

t.test('the arguments of an enforced call go out as they come', async (t) => {
  const parser = new MessageParser({ reasoning: 'off', tools: { ...hermes, enforced: true } }, String);
  t.strictSame(parser.push('<tool_call>\n{"name": "f", "arguments": {"x', false), [
    { kind: 'call', id: '0', name: 'f' },
    { kind: 'arguments', text: '{"x' },
  ]);
  t.strictSame(parser.push('": {}}}\n</tool_call>', true), [{ kind: 'arguments', text: '": {}}' }]);
});

t.test('any cutting gives one message, and text without a call or reasoning is kept whole', async (t) => {
  const fragment = fc.constantFrom(
    ...[
      '<think>',
      '</think>',
      '<tool_call>',
      '</tool_call>',
      '<|python_tag|>',
      '<',
      '\n',
      ' ',
      'a',
      '"',
      '\\',
      '{',
      '}',
      ']',
    ],
    ...['{"name": "f", "arguments": ', '{}', '{"name": "f"}', hermesCall('f')],
  );
  const tools = fc.constantFrom(hermes, llama, { ...hermes, enforced: true }, { ...llama, enforced: true }, undefined);
  const property = fc.property(
    fc.array(fragment, { maxLength: 10 }),
    tools,
    fc.integer({ min: 1, max: 9 }),
    (pieces, tools, size) => {
      const text = pieces.join('');
      const whole = parse([text], tools);
      same(parse(text.match(new RegExp(`.{1,${size}}`, 'gs')) ?? [], tools), whole);
      if (whole.length === 2 && !text.trimStart().startsWith('<think>')) same(whole, ['', text]);
    },
  );
  t.doesNotThrow(() => fc.assert(property, { seed: 4, numRuns: 5000 }));
});
