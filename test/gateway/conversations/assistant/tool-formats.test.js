import { ok, deepStrictEqual as same } from 'node:assert';
import fc from 'fast-check';
import t from 'tap';
import { MessageParser } from '#gateway/conversations/assistant/message-parser.js';
import { callsShape } from '#gateway/conversations/assistant/syntax/tool-format.js';
import { toolFormatOf, toolFormats } from '#gateway/conversations/assistant/tool-formats.js';
import { RawJson, stringifyJson } from '#gateway/ground/json/stringify.js';
import { reasoningFormats } from '#gateway/resources/text/reasoning-formats.js';
import { constraintsRig, grammar, randomNumbers, validator } from '../../../support/grammar-walks.js';
import { HERMES_TEMPLATE } from '../../../support/templates.js';
import { PARAMETERS, SAMPLES, VALUES } from '../../../support/tool-samples.js';

const toolWith = (parameters, name = 'edit') => ({ name, parameters: new RawJson(JSON.stringify(parameters)) });
const tools = [toolWith(PARAMETERS), { name: 'ping' }];
const samples = SAMPLES.map(([name, text, template = '']) => ({ name, text, format: toolFormatOf(template, name) }));

function parse(pieces, calls, { ending = 'token', ...options } = {}) {
  const parser = new MessageParser(
    { reasoning: 'possible', tools: { tools, parallel: true, ...calls }, ...options },
    String,
  );
  for (const piece of pieces) parser.push(piece, false);
  parser.push('', ending);
  return { ...parser.message, cut: parser.callCut, reasoningLength: parser.reasoningLength };
}

const brief = ({ content, toolCalls }) => [
  content,
  ...toolCalls.map((call) => [call.name, JSON.parse(call.arguments)]),
];
const required = (format, among = tools) =>
  grammar('STRUCTURAL_TAG', stringifyJson({ type: 'structural_tag', format: callsShape(format, among, true) }));
const rig = await constraintsRig(t);

t.equal(new Set(samples.map(({ format }) => format)).size, toolFormats.length, 'every format has a sample');

for (const { name, text, format } of samples) {
  t.test(name, async (t) => {
    for (const enforced of [false, true]) {
      t.strictSame(brief(parse([...text], { format, enforced })), ['', ['edit', VALUES]]);
    }
    const cut = text.slice(0, text.indexOf('print'));
    t.strictSame(brief(parse([cut], { format }, { ending: 'cut' })), [cut], 'half a call is text');
    t.match(parse([cut], { format, enforced: true }, { ending: 'cut' }), { cut: true, toolCalls: [{ name: 'edit' }] });

    const source = required(format);
    t.ok(await rig.accepts(source, text), 'the grammar allows it');
    t.notOk(await rig.accepts(source, text.replace(/(?<=[">])a(?=["<])/, 'c')));
    const random = randomNumbers(1);
    const fits = { edit: validator(PARAMETERS), ping: validator({ maxProperties: 0 }) };
    const small = [
      toolWith({
        ...PARAMETERS,
        properties: {
          ...PARAMETERS.properties,
          path: { const: '7' },
          code: { type: 'string', maxLength: 3 },
          title: { enum: ['x', null] },
        },
      }),
      tools[1],
    ];
    for (let walk = 0; walk < 2; walk++) {
      const output = await rig.walk(required(format, small), random);
      if (output === undefined) continue;
      const [content, ...calls] = brief(parse([output], { format, enforced: true }));
      t.ok(
        content === '' && calls.length > 0 && calls.every(([tool, values]) => fits[tool](values)),
        JSON.stringify(output),
      );
    }
  });
}

t.test('a template that writes its calls otherwise than it says has no known format', async (t) => {
  t.equal(toolFormatOf(HERMES_TEMPLATE, 'auto')?.names[0], 'hermes');
  // As Apriel 1.5's does.
  const listed = HERMES_TEMPLATE.replace('<tool_call>', '<tool_calls>[').replace('</tool_call>', ']</tool_calls>');
  const template = `Answer within <tool_call></tool_call> tags.${listed}`;
  t.equal(toolFormatOf(template, 'auto'), undefined);
  t.equal(toolFormatOf(template, 'hermes')?.names[0], 'hermes', 'unless the operator names one');
  t.equal(toolFormatOf('</arg_key>\r\n<arg_key>', 'auto')?.names[0], 'glm45', "Windows' line ends change nothing");
});

// vLLM's parsers recover each of these too.
t.test('a call survives the slips that models make', async (t) => {
  const inTags = [
    (text) => text.replace(/(?<=true\n?)<\/parameter>\n/, ''),
    (text) => text.replace(/<\/parameter>(?=\n<\/)/, ''),
    (text) => text.replace('</parameter>', '</parameter>\n</parameter>'),
    (text) => text.replaceAll('</parameter>', '</ parameter >').replaceAll('<parameter=', '< parameter = '),
  ];
  const without = (...markers) => markers.map((marker) => (text) => text.replace(marker, ''));
  const slips = {
    qwen3_coder: [...inTags, ...without('<tool_call>', '</tool_call>', '</function>', /\n<\/function>.*/s)],
    minimax_m2: [...inTags, ...without('<minimax:tool_call>'), (text) => text.replace(/name="(\w+)"/g, 'name=$1')],
    glm47: [...without('</tool_call>', '</arg_value></tool_call>'), (text) => text.replaceAll('><', '>\n<')],
    deepseek_v32: without(/ string="\w+"/g, '</｜DSML｜function_calls>'),
    kimi_k2: without('functions.', '<|tool_call_end|>', '<|tool_calls_section_end|>'),
    mistral: without('[ARGS]'),
    granite: [(text) => text.replace('}}]', '}]'), (text) => text.replace('<|tool_call|>', '<tool_call> ')],
    llama3_json: [(text) => `Sure:\n\`\`\`json\n${text}\n\`\`\``, (text) => `${text}}`],
    pythonic: [(text) => text.replace('["a"]', "['a'],"), (text) => `<|python_start|>${text}<|python_end|>`],
  };
  for (const [name, changes] of Object.entries(slips)) {
    const { text, format } = samples.find((sample) => sample.name === name);
    for (const output of changes.map((change) => change(text))) {
      t.not(output, text);
      t.strictSame(brief(parse([...output], { format })).slice(1), [['edit', VALUES]], JSON.stringify(output));
    }
  }
});

t.test('a model that writes a newline after each call can still end', async (t) => {
  const { text, format } = samples.find(({ name }) => name === 'qwen3_coder');
  t.ok(await rig.accepts(required(format), `${text}\n${text}\n`));
});

t.test('a value between tags gets its type from the schema', async (t) => {
  const format = toolFormatOf('', 'qwen3_coder');
  for (const [schema, text, wanted] of [
    [{ type: 'string' }, 'null', '"null"'],
    [{ type: 'string' }, '\n"a" </tool_call></function>\n', String.raw`"\n\"a\" </tool_call></function>\n"`],
    [{ type: 'string' }, '', '""'],
    [{}, '7', '"7"'],
    [{ type: 'integer' }, '12345678901234567890', '12345678901234567890'],
    [{ type: 'number' }, ' 1.0', '1.0'],
    [{ type: 'integer' }, 'many', '"many"'],
    [{ type: 'boolean' }, 'True', 'true'],
    [{ type: 'boolean' }, '0', 'false'],
    [{ type: ['integer', 'null'] }, 'None', 'null'],
    [{ type: ['string', 'null'] }, 'null', 'null'],
    [{ type: ['string', 'null'] }, '7', '"7"'],
    [{ type: ['string', 'number'] }, '7', '7'],
    [{ enum: [1, 2] }, '2', '2'],
    [{ allOf: [{ $ref: '#/$defs/count' }] }, '2', '2'],
    [{ $ref: '#/properties/x' }, '2', '"2"'],
    [{ type: 'object' }, `{'a': [True, None, 'it\\'s', (1, .5)]}`, `{"a": [true, null, "it's", [1, 0.5]]}`],
  ]) {
    const tool = toolWith({ properties: { x: schema }, $defs: { count: { type: 'integer' } } });
    const call = `<tool_call>\n<function=edit>\n<parameter=x>\n${text}\n</parameter>\n</function>\n</tool_call>`;
    for (const enforced of [false, true]) {
      t.equal(parse([...call], { format, tools: [tool], enforced }).toolCalls[0].arguments, `{"x": ${wanted}}`);
    }
  }
});

t.test('a grammar keeps a value between tags to its schema', async (t) => {
  const format = toolFormatOf('', 'glm47');
  for (const [parameters, good, bad] of [
    [{ properties: { x: { type: 'string' } } }, '<a></b> <', 'a</arg_value>b'],
    [{ properties: { x: { type: 'string', minLength: 2 } } }, 'ab', 'a'],
    [{ properties: { x: { type: 'string', pattern: '^[a-c]+$' } } }, 'ab', 'ad'],
    [
      { properties: { x: { $ref: '#/properties/y' }, y: { type: 'array', items: { $ref: '#/properties/y' } } } },
      '[[]]',
      '[1]',
    ],
    [{ anyOf: [{ properties: { x: { const: 1 } } }, { properties: { x: { const: 'a' } } }] }, 'a', 'b'],
    [{}, 'a', 'a</arg_value>b'],
  ]) {
    const accepts = (text) =>
      rig.accepts(
        required(format, [toolWith(parameters)]),
        `<tool_call>edit<arg_key>x</arg_key><arg_value>${text}</arg_value></tool_call>`,
      );
    t.strictSame([await accepts(good), await accepts(bad)], [true, false], JSON.stringify(parameters));
  }
});

t.test('any cutting of any output gives one message', async (t) => {
  const property = fc.property(
    fc.constantFrom(...samples),
    fc.constantFrom(...reasoningFormats),
    fc.array(fc.tuple(fc.nat(9), fc.nat(400), fc.nat(400)), { maxLength: 6 }),
    fc.array(fc.integer({ min: 1, max: 12 }), { minLength: 1, maxLength: 5 }),
    fc.record({ enforced: fc.boolean(), parallel: fc.boolean() }),
    fc.record({
      reasoning: fc.constantFrom('off', 'possible', 'open'),
      ending: fc.constantFrom('token', 'string', 'cut'),
    }),
    ({ text, format }, reasoningFormat, picks, sizes, calls, options) => {
      const { open, close, framing = [' '] } = reasoningFormat;
      const fragments = picks.map(([kind, a, b]) => {
        const [from, to] = [a % text.length, b % text.length];
        const damaged = [text.slice(0, from), text.slice(from), text.slice(0, from) + text.slice(from + (to % 14))];
        return [text, text, ...damaged, open, close, framing[a % framing.length], '\n', 'a '][kind];
      });
      const output = fragments.join('');
      const pieces = [];
      for (let at = 0; at < output.length; at += pieces.at(-1).length) {
        pieces.push(output.slice(at, at + sizes[pieces.length % sizes.length]));
      }
      const read = (all) => parse(all, { format, ...calls }, { reasoningFormat, ...options });
      const whole = read([output]);
      same(read(pieces), whole);
      if (!calls.enforced) for (const call of whole.toolCalls) ok(JSON.parse(call.arguments).constructor === Object);
      if (options.reasoning === 'off' && whole.toolCalls.length === 0) same(whole.content, output);
    },
  );
  t.doesNotThrow(() => fc.assert(property, { seed: 22, numRuns: Number(process.env.RUNS ?? 4000) }));
});
