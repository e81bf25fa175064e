import fc from 'fast-check';
import t from 'tap';
import { z } from 'zod';
import { matcherOf } from '#worker/model/constraints/grammar/regex-language.js';
import { constraintsRig, grammar } from '../../../support/grammar-walks.js';
import { checkSchema } from '../../../support/schema-checks.js';

const rig = await constraintsRig(t);
const pet = (kind) => z.object({ kind: z.literal(kind), age: z.int().optional() });

/** A type, then values that its grammar must allow. One without any has to be refused. */
const TYPES = {
  email: [z.email(), "first.o'last+tag@mail.example.org"],
  'short email': [z.email().max(40), 'a@b.co'],
  url: [z.url(), 'https://example.org/a/b?c=d#e', 'mailto:a@example.org'],
  uuid: [z.uuid(), '123e4567-e89b-12d3-a456-426614174000'],
  moment: [z.iso.datetime(), '2024-02-29T10:20:30.5Z'],
  time: [z.iso.time(), '23:59'],
  ipv4: [z.ipv4(), '192.0.2.1'],
  base64: [z.base64(), '', 'YQ=='],
  affixes: [z.string().startsWith('a').endsWith('z').includes('m'), 'amz', 'a 🦊m"z'],
  'pattern and length': [z.string().regex(/^\w+$/).min(2).max(1000), 'a_', 'a'.repeat(1000)],
  'tagged union': [z.discriminatedUnion('kind', [pet('cat'), pet('dog')]), { kind: 'dog', age: -3 }],
  'nested tagged union': [
    z.discriminatedUnion('kind', [z.discriminatedUnion('kind', [pet('cat'), pet('dog')]), pet('eel')]),
    { kind: 'cat' },
  ],
  record: [z.record(z.enum(['a', 'b']), z.boolean()), { a: true, b: false }],
  'partial record': [z.partialRecord(z.enum(['a', 'b']), z.boolean()), {}, { b: true }],
  'record by a pattern': [z.record(z.string().regex(/^x/), z.null()), { xy: null }],
  tuple: [z.tuple([z.string().nullable()], z.int().positive()), [null, 1, 2]],
  template: [z.templateLiteral([z.int(), 'px']), '-12px'],
  never: [z.object({ a: z.never().optional(), b: z.number().nonnegative() }), { b: 1.5e300 / 1e250 }, { b: 1 / 3 }],
  steps: [z.int().min(0).max(60).multipleOf(15), 45],
  'fine steps': [z.number().multipleOf(0.1)],
  emoji: [z.emoji()],
};

t.test("zod's schemas allow their values and no others, or have a way round", async (t) => {
  for (const [name, [type, ...values]] of Object.entries(TYPES)) {
    await checkSchema(
      t,
      rig,
      name,
      z.toJSONSchema(type),
      values.map((value) => JSON.stringify(value)),
    );
  }
});

t.test("a pattern and a length allow exactly the strings that JavaScript's own matching does", async (t) => {
  const { pattern } = fc.letrec((tie) => ({
    atom: fc.oneof(
      { depthSize: 'small' },
      fc.constantFrom('a', 'b', '.', '[^a]', '"'),
      tie('pattern').map((inner) => `(${inner})`),
    ),
    piece: fc.oneof(
      {
        weight: 5,
        arbitrary: fc
          .tuple(tie('atom'), fc.constantFrom('', '', '*', '+', '?', '{2}', '{1,2}'))
          .map((parts) => parts.join('')),
      },
      fc.constantFrom('^', '$', '(?=a)', '(?!.b)', '|'),
    ),
    pattern: fc.array(tie('piece'), { minLength: 1, maxLength: 3 }).map((pieces) => pieces.join('')),
  }));
  const texts = fc.array(fc.string({ unit: fc.constantFrom('a', 'b', '"', '\n', 'é'), maxLength: 5 }), {
    minLength: 8,
    maxLength: 8,
  });
  let matched = 0;
  const property = fc.asyncProperty(
    pattern,
    fc.nat(2),
    fc.option(fc.integer({ min: 2, max: 4 }), { nil: undefined, freq: 2 }),
    texts,
    async (source, minLength, maxLength, strings) => {
      const schema = grammar('JSON_SCHEMA', { type: 'string', pattern: source, minLength, maxLength });
      const refusal = await rig.prepare({ grammar: schema }).then(
        ([constraint]) => constraint.dispose(),
        (error) => error.message,
      );
      fc.pre(!/repeats an anchor/.test(refusal));
      for (const text of strings) {
        const matches = new RegExp(source, 'u').test(text);
        const valid = matches && text.length >= minLength && !(text.length > maxLength);
        matched += Number(valid);
        if (
          matcherOf(source)(text) !== matches ||
          (!refusal && (await rig.accepts(schema, JSON.stringify(text)))) !== valid
        )
          throw new Error(text);
      }
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 80 });
  t.ok(matched > 50, `${matched} matches`);
});

t.test('uniqueItems over a list allows every order, and no repetition', async (t) => {
  const schema = grammar('JSON_SCHEMA', {
    type: 'array',
    items: { enum: ['a', 1, null] },
    uniqueItems: true,
    minItems: 1,
  });
  for (const [text, allowed] of Object.entries({
    '[null, "a",1]': true,
    '[1]': true,
    '[]': false,
    '[1,"a",1]': false,
  })) {
    t.equal(await rig.accepts(schema, text), allowed, text);
  }
});
