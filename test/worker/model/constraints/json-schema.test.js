import fc from 'fast-check';
import t from 'tap';
import { constraintsRig, grammar, randomNumbers, validator } from '../../../support/grammar-walks.js';

const rig = await constraintsRig(t);
const json = (schema, fields) => grammar('JSON_SCHEMA', schema, fields);
const object = (properties, fields) => ({ type: 'object', properties, required: Object.keys(properties), ...fields });
const pet = (kind) => object({ kind: { const: kind }, age: { type: 'integer' } });
const formatted = (format, example) => [{ type: 'string', format }, example];

/** A schema, then valid values that its grammar must allow. */
const SUPPORTED = [
  [{}, null, 'é', -1.5e-7, [{ a: [true] }]],
  [{ type: 'object' }, {}, { '"': { b: [] } }],
  [{ type: ['string', 'null'], minLength: 2, maxLength: 3 }, null, '🦊\n', 'a"c'],
  [{ type: 'string', minLength: 33, maxLength: 100 }, 'a'.repeat(33), 'é'.repeat(65), 'a'.repeat(100)],
  [{ type: 'string', pattern: '^(a.|[^x]+\\d)$' }, 'a"', 'a中', '\\\n7'],
  [{ pattern: 'cat|[一-鿿]{2}', maxLength: 3 }, 'cat', '中文'],
  [{ type: 'string', format: 'password' }, 'any'],
  formatted('date', '2024-02-29'),
  formatted('time', '23:59:01.5+02:00'),
  formatted('date-time', '2000-02-29T00:00:00Z'),
  formatted('duration', 'P1Y2M3DT4H'),
  formatted('email', 'first.last+tag@mail.example.org'),
  formatted('hostname', 'my-host.example.org'),
  formatted('ipv4', '192.0.2.255'),
  formatted('ipv6', '2001:db8::1'),
  formatted('uri', 'https://example.org:8443/a%20b?c=d'),
  formatted('uuid', '123e4567-e89b-12d3-a456-426614174000'),
  [{ type: 'integer', minimum: -5, maximum: 123 }, -5, 0, 99, 123],
  [{ type: 'integer', minimum: -Number.MAX_SAFE_INTEGER, maximum: Number.MAX_SAFE_INTEGER }, 2 ** 53 - 1, -40_000],
  [{ type: 'number', minimum: 0, maximum: 1 }, 0, 0.25, 1],
  [{ type: 'number', exclusiveMinimum: 0 }, 0.000001, 12_345.5],
  [{ type: 'string', enum: ['a"b\\', 'é\u0001', 1] }, 'a"b\\', 'é\u0001'],
  [{ const: null }, null],
  [{ pattern: '^a' }, 'a', 'ab\n\u0001🦊'],
  [{ pattern: '[a-z]+', maxLength: 5 }, '1a"', 'abcde'],
  [{ format: 'email', pattern: '@corp\\.com$' }, 'a.b@corp.com'],
  [{ enum: ['abc', 'de', 7, 2], maxLength: 2, pattern: 'e', minimum: 3 }, 'de', 7],
  [
    {
      allOf: [
        { type: 'number', minimum: 1, maximum: 9 },
        { type: ['integer', 'null'], minimum: 2, maximum: 30 },
      ],
    },
    2,
    9,
  ],
  [{ type: 'boolean', nullable: true }, null],
  [{ items: { const: 1 }, maxItems: 2 ** 32 + 2 }, [1, 1, 1]],
  [{ type: 'array', items: { type: 'boolean' }, minItems: 2, maxItems: 3 }, [true, false], [true, true, true]],
  [{ prefixItems: [{ const: 1 }, { const: 2 }], items: false, minItems: 1 }, [1], [1, 2]],
  [{ prefixItems: [{ const: 1 }], items: { type: 'null' }, minItems: 3 }, [1, null, null, null]],
  [
    object({ a: { const: 1 }, 'b"\\é': { const: 2 }, c: false }, { required: [] }),
    {},
    { 'b"\\é': 2 },
    { a: 1, 'b"\\é': 2 },
  ],
  [object({ a: { const: 1 } }, { required: ['a', 'b'] }), { a: 1, b: [] }],
  [object({ '': { const: 1 }, a: { const: 1 } }, { additionalProperties: { const: 2 } }), { '': 1, a: 1, ab: 2 }],
  [{ type: 'object', propertyNames: { pattern: '^[a-c]$' }, additionalProperties: { type: 'null' } }, { b: null }],
  [
    object({ a: { const: 1 }, b: { const: 2 } }, { required: [], anyOf: [{ required: ['a'] }, { required: ['b'] }] }),
    { b: 2 },
  ],
  [{ oneOf: [pet('cat'), pet('dog'), { type: 'null' }] }, { kind: 'dog', age: 3 }, null],
  [{ allOf: [object({ a: { type: 'integer' } }), object({ a: { minimum: 7 }, b: { const: 0 } })] }, { a: 7, b: 0 }],
  [{ $ref: '#/$defs/a~1b', maxLength: 1, $defs: { 'a/b': { type: 'string' } } }, 'x'],
  [object({ next: { anyOf: [{ $ref: '#' }, { type: 'null' }] } }), { next: { next: null } }],
  [object({ not: { const: 1, title: 'x', 'x-note': { not: {} } } }), { not: 1 }],
];

t.test('a schema allows valid values, and every text that it allows is valid', async (t) => {
  const random = randomNumbers(1);
  for (const [schema, ...examples] of SUPPORTED) {
    const isValid = validator(schema);
    const name = JSON.stringify(schema);
    for (const example of examples) {
      const texts = [JSON.stringify(example), JSON.stringify(example, null, 2)];
      for (const text of texts)
        t.ok(isValid(example) && (await rig.accepts(json(schema), text)), `${name} allows ${text}`);
    }
    const texts = [];
    for (let round = 0; round < 12; round++) texts.push((await rig.walk(json(schema), random)) ?? []);
    t.ok(texts.flat().length > 0, `${name} ends`);
    t.same(
      texts.flat().filter((text) => !isValid(JSON.parse(text))),
      [],
      `${name} holds`,
    );
  }
});

t.test('near misses are not allowed', async (t) => {
  for (const [schema, text] of [
    [{ type: 'string', maxLength: 3 }, '"a\tb"'],
    [{ type: 'string', maxLength: 100 }, `"${'a'.repeat(101)}"`],
    [{ type: 'string', minLength: 65 }, `"${'a'.repeat(64)}"`],
    [{ type: 'string', minLength: 2 }, '"\\ud83e\\udd8a"'],
    [{ type: 'string', format: 'date' }, '"1900-02-29"'],
    [{ type: 'string' }, Buffer.from([0x22, 0xc0, 0x80, 0x22])],
    [object({ a: { const: 1 } }, { additionalProperties: true }), '{"a":1,"a":2}'],
    [object({ a: { const: 1 } }, { additionalProperties: true }), '{"a":1,"\\u0061":2}'],
    [{ type: 'object' }, `{${' '.repeat(2)}"a":1}`],
    [{ type: 'array' }, `[\n${' '.repeat(33)}1]`],
    [{ type: 'array' }, '[1,\n\n2]'],
  ]) {
    t.notOk(await rig.accepts(json(schema), text), `${text}`);
  }
  t.ok(await rig.accepts(json({}, { compact: true }), '{"a": [1, 2,3]}'));
  t.notOk(await rig.accepts(json({}, { compact: true }), '{\n"a":1}'));
});

t.test('large integers and the order of integer-like keys count as they were written', async (t) => {
  const members = (...names) => `{"properties": {${names.map((name) => `"${name}": {"const": 0}`)}}}`;
  const int64 = '{"type": "integer", "minimum": -9223372036854775807, "maximum": 9223372036854775807}';
  for (const [schema, allowed, forbidden] of [
    ['{"const": 9007199254740993}', '9007199254740993', '9007199254740992'],
    ['{"type": "integer", "enum": [-18446744073709551615]}', '-18446744073709551615', '-18446744073709552000'],
    ['{"oneOf": [{"const": 9007199254740993}, {"const": 9007199254740992}]}', '9007199254740993', '9007199254740994'],
    [int64, '9223372036854775807', '9223372036854775808'],
    [int64, '-9223372036854775807', '-9223372036854775808'],
    ['{"type": "integer", "maximum": 1e19}', '10000000000000000000', '10000000000000000001'],
    [
      '{"const": {"b": 1, "2": [9007199254740993]}}',
      '{"b":1,"2":[9007199254740993]}',
      '{"2":[9007199254740993],"b":1}',
    ],
    [members('b', 10, 2), '{"b":0,"10":0,"2":0}', '{"2":0,"10":0,"b":0}'],
    [`{"allOf": [${members('b', 10)}, ${members(2, 10)}]}`, '{"b":0,"10":0,"2":0}', '{"2":0,"10":0,"b":0}'],
    [`{"prefixItems": [${members(2, 1)}, ${members(1, 2)}]}`, '[{"2":0,"1":0},{"1":0,"2":0}]', '[{"1":0,"2":0}]'],
  ]) {
    const tag = `{"type": "structural_tag", "format": {"type": "json_schema", "json_schema": ${schema}}}`;
    for (const source of [json(schema), grammar('STRUCTURAL_TAG', tag)]) {
      t.same([await rig.accepts(source, allowed), await rig.accepts(source, forbidden)], [true, false], schema);
    }
  }
});

t.test('a number is allowed exactly when it is within the bounds', async (t) => {
  const hundredths = fc.oneof(fc.integer({ min: -300, max: 300 }), fc.integer({ min: -2e6, max: 2e6 }));
  const property = fc.asyncProperty(hundredths, hundredths, fc.boolean(), fc.boolean(), async (a, b, whole, open) => {
    const [low, high] = [Math.min(a, b), Math.max(a, b) + 200];
    const bounds = open
      ? { exclusiveMinimum: low / 100, exclusiveMaximum: high / 100 }
      : { minimum: low / 100, maximum: high / 100 };
    const schema = { type: whole ? 'integer' : 'number', ...bounds };
    const isValid = validator(schema);
    const near = [low, high, 0, (low + high) >> 1].flatMap((value) =>
      [-100, -1, 0, 1, 100].map((step) => (value + step) / 100),
    );
    for (const value of whole ? near.map(Math.round) : near) {
      if ((await rig.accepts(json(schema), String(value))) !== isValid(value)) throw new Error(`Wrong about ${value}`);
    }
  });
  await t.resolves(fc.assert(property, { seed: 1, numRuns: 30 }));
});

t.test('what cannot be enforced is refused by name', async (t) => {
  for (const [keyword, schema] of [
    ['not', { not: { type: 'null' } }],
    ['if', { if: { type: 'null' }, else: false }],
    ['multipleOf', object({ a: { type: 'integer', multipleOf: 2 } })],
    ['uniqueItems', { type: 'array', uniqueItems: true }],
    ['contains', { type: 'array', contains: { type: 'null' } }],
    ['patternProperties', { patternProperties: { '^x': true } }],
    ['minProperties', { type: 'object', minProperties: 2 }],
    ['dependentRequired', { dependentRequired: { a: ['b'] } }],
    ['propertyNames', object({ abc: true }, { propertyNames: { maxLength: 2 } })],
    ['oneOf', { oneOf: [{ type: 'integer' }, { type: 'number' }] }],
    ['minimum', { type: 'integer', minimum: 1.2, maximum: 1.8 }],
    ['additionalProperties', { allOf: [object({ a: true }, { additionalProperties: false }), object({ b: true })] }],
    ['maxLength', { pattern: 'abc', maxLength: 5000 }],
    ['maxItems', { enum: [[]], maxItems: 2 }],
    ['pattern', { pattern: '(?<!a).' }],
    ['pattern', { pattern: 'abc', maxLength: 2 }],
    ['format', { type: 'string', format: 'iri' }],
    ['$ref', { $ref: 'other.json#/a' }],
    ['$ref', { $ref: '#/$defs/missing' }],
    ['type', { type: 'text' }],
    ['required', { required: true }],
  ]) {
    await t.rejects(rig.prepare({ grammar: json(schema) }), { message: `"${keyword}"`, param: 'grammar', code: 1 });
  }
  for (const source of ['{', '3', 'false', '{"$ref": "#"}']) {
    await t.rejects(rig.prepare({ grammar: json(source) }), { param: 'grammar', code: 1 }, source);
  }
});
