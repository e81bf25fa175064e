import fc from 'fast-check';
import t from 'tap';
import { allows, byteIds, constraintsRig, grammar, randomNumbers } from '../../../support/grammar-walks.js';

const rig = await constraintsRig(t);
const regex = (source, fields) => grammar('REGEX', source, fields);
const [a, b] = byteIds('ab');

t.test('a request without a grammar or a plug-in gets no constraint', async (t) => {
  t.equal(rig.prepare({}), undefined);
});

t.test('a regular expression agrees with JavaScript', async (t) => {
  const random = randomNumbers(2);
  for (const [source, ...texts] of [
    ['^(yes|no)$|^é$', 'yes', 'é', 'yesno', ''],
    ['.{2}', '中🦊', 'a\n', '中'],
    ['[é-ü一-鿿]+', 'ñ中', 'è', 'あ'],
    ['[^é\\d]\\S\\s\\w?', 'è[ ', 'éa ', '1a '],
    ['[^b]{70,100}b?', 'é'.repeat(69), 'a'.repeat(70), `${'a'.repeat(100)}b`, 'a'.repeat(101)],
    ['(\\w+[ ,.]*)+', 'a cat, b.', ' a', 'aé', ''],
    ['(a|ab|é?)*[ab]*c[c中]*c', 'abéacc', 'bécc', 'céc', 'c中c'],
    ['([ab]*a[ab]{9})+', `a${'b'.repeat(9)}`, 'b'.repeat(10)],
    ['🦊+(?:a|)', '🦊🦊', '🦊a', 'a'],
  ]) {
    const reference = new RegExp(`^(?:${source})$`, 'u');
    for (const text of texts)
      t.equal(await rig.accepts(regex(source), text), reference.test(text), `${source} on ${text}`);
    for (let round = 0; round < 5; round++) t.match(await rig.walk(regex(source), random), reference);
  }
  t.ok(await rig.accepts(regex('(?P<n>a)\\-\\ 🦊'), 'a- 🦊'), "Python's spellings");
  t.ok(await rig.accepts(regex('{"a": \\d+}'), '{"a": 12}'), 'bare braces');
});

t.test('a class holds exactly the characters of its range', async (t) => {
  const edges = [0x7f, 0x7ff, 0xfff, 0xd7ff, 0xffff, 0x3ffff].flatMap((point) => [point - 1, point, point + 1]);
  const isCharacter = (point) => point >= 0 && point <= 0x10ffff && (point < 0xd800 || point > 0xdfff);
  const points = fc.oneof(fc.constantFrom(...edges), fc.nat(0x3000), fc.nat(0x10ffff)).filter(isCharacter);
  const property = fc.asyncProperty(points, points, points, async (one, two, other) => {
    const [first, last] = [Math.min(one, two), Math.max(one, two)];
    const source = regex(`[\\u{${first.toString(16)}}-\\u{${last.toString(16)}}]`);
    for (const point of [first - 1, first, last, last + 1, other].filter(isCharacter)) {
      if ((await rig.accepts(source, String.fromCodePoint(point))) !== (first <= point && point <= last)) return false;
    }
    return true;
  });
  // More runs than the cache has room for, so this also passes through eviction.
  await t.resolves(fc.assert(property, { seed: 3, numRuns: 100 }));
});

t.test('EBNF', async (t) => {
  const source = grammar('EBNF', '# a comment with [é\nroot ::= "[é]" item+\nitem ::= [α-ω] | "<" [^é\\x00-\\x20] ">"');
  t.ok(await rig.accepts(source, '[é]β<è>'));
  t.notOk(await rig.accepts(source, '[é]я'));
  t.notOk(await rig.accepts(source, '[é]<é>'));
});

t.test('a bad grammar is refused with its reason, and harms no other', async (t) => {
  const [running] = await rig.prepare({ grammar: regex('ab') });
  for (const [source, message] of [
    [regex('(a'), /not valid \(Unterminated group/],
    [regex('(a)\\1'), /\\1 is not supported/],
    [regex('a^b'), /\^ is not supported/],
    [regex('{\\p{L}'), /not valid/],
    [grammar('EBNF', 'root ::= missing'), /Rule "missing" is not defined/],
    [grammar('STRUCTURAL_TAG', { format: { type: 'poem' } }), /not recognized: poem/],
    [grammar('STRUCTURAL_TAG', { format: { type: 'json_schema', json_schema: { not: { const: 1 } } } }), /"not"/],
  ]) {
    await t.rejects(rig.prepare({ grammar: source }), { message, param: 'grammar', code: 1 });
  }
  t.same(rig.allowed(await running.next([a])), [b]);
  await t.rejects(running.next([a, a]), /does not allow/, 'an output that broke the grammar');
});

for (const style of ['byte-level', 'sentencepiece']) {
  t.test(`a ${style} vocabulary`, async (t) => {
    const { prepare, idOf, eos, vocabSize, allowed } = await constraintsRig(t, { tokenizer: { style } });
    const [free] = await prepare({ grammar: regex('.+') });
    const start = await free.next([]);
    for (const id of [0, idOf('<|im_start|>'), eos]) t.notOk(allows(start, id), `special token ${id} is not text`);
    t.notOk(allows(start, vocabSize - 1), 'nor is a logit without a token');
    t.equal(start.mask.length, Math.ceil(vocabSize / 32));

    const cat = idOf(style === 'byte-level' ? 'Ġcat' : '▁cat');
    const [spaced] = await prepare({ grammar: regex(' caté') });
    t.ok(allows(await spaced.next([]), cat), 'a leading space counts');
    t.same(allowed(await spaced.next([cat, byteIds('é')[0]])), [byteIds('é')[1]]);

    const structures = [{ begin: '<tool_call>', schema: { type: 'array', items: { const: 1 } }, end: '</tool_call>' }];
    const [tagged] = await prepare({ grammar: grammar('STRUCTURAL_TAG', { structures, triggers: ['<tool_call>'] }) });
    const output = [cat];
    t.match(
      allowed(await tagged.next(output)).filter((id) => id === eos || id === idOf('<tool_call>')),
      { length: 2 },
    );
    output.push(idOf('<tool_call>'), ...byteIds('[ '));
    t.notOk(allows(await tagged.next(output), byteIds(' ')[0]), 'white space is bounded inside a tag');
    output.push(...byteIds('1]'));
    const closing = await tagged.next(output);
    t.same(
      [idOf('</tool_call>'), eos, cat].map((id) => allows(closing, id)),
      [true, false, false],
    );
  });
}

t.test('a complete grammar ends with a stop token if the request allows one', async (t) => {
  const after = async (source, sampling) => (await rig.prepare({ grammar: regex(source), sampling }))[0].next([a]);
  t.same(rig.allowed(await after('a', { stopTokenIds: [0, rig.eos] })), [0, rig.eos]);
  t.same(rig.allowed(await after('ab?')), [rig.eos, b]);
  t.same(rig.allowed(await after('ab?', { minTokens: 2 })), [b]);
  for (const sampling of [{ stopTokenIds: [] }, { minTokens: 2 }, { allowedTokenIds: [a] }]) {
    t.same(await after('a', sampling), { complete: true });
  }
});

t.test('a grammar starts after its tokens, step by step or on replay', async (t) => {
  const fields = { grammar: regex('ab', { afterTokenIds: [20, 20, 21] }), sequences: [{ attempt: 1 }, { attempt: 2 }] };
  const [stepped, replayed] = await rig.prepare(fields);
  const output = [30, 20, 20, 20, 21, a];
  for (let length = 0; length < 5; length++) t.same(stepped.next(output.slice(0, length)), {});
  t.same(rig.allowed(await stepped.next(output.slice(0, 5))), [a]);
  t.same(rig.allowed(await stepped.next(output)), [b]);
  t.same(rig.allowed(await replayed.next(output)), [b]);
});

t.test('a grammar that takes too long is refused, and others run meanwhile', async (t) => {
  const { prepare, allowed } = await constraintsRig(t, { grammarTimeoutMs: 2100 });
  const [running] = await prepare({ grammar: regex('a*b') });
  // Each level doubles the work of merging the one above it.
  const $defs = Array.from({ length: 60 }, (_, level) => ({ allOf: Array(2).fill({ $ref: `#/$defs/${level + 1}` }) }));
  let pending = true;
  const endless = prepare({ grammar: grammar('JSON_SCHEMA', { $ref: '#/$defs/0', $defs: [...$defs, true] }) });
  const refused = t.rejects(endless, /takes more than 2.1 s/).then(() => (pending = false));
  const queued = prepare({ grammar: regex('b') });

  const output = [];
  while (output.length < 50) output.push(allowed(await running.next(output))[0]);
  await prepare({ grammar: regex('a*b') });
  t.ok(pending, 'masks and a cached grammar did not wait');
  t.same(allowed(await (await queued)[0].next([])), [b]);
  t.ok(pending, 'a new grammar did not wait for the refusal');
  await refused;
  t.same(allowed(await running.next([...output, b])), [rig.eos], 'the sequence has moved to the new thread');
});
