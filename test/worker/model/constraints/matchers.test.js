// XGrammar's optimizer can widen a grammar. These compare the whole language of random grammars, up to a length.
import { isDeepStrictEqual } from 'node:util';
import fc from 'fast-check';
import t from 'tap';
import { Matchers } from '#worker/model/constraints/grammar/matchers.js';
import { grammar } from '../../../support/grammar-walks.js';

const LETTERS = ['a', 'b', 'c', 'é'];
const TOKENS = [...LETTERS, '"', 'ab', 'bca'];
const matchers = new Matchers({
  size: TOKENS.length,
  bytes: TOKENS.map((token) => Buffer.from(token)),
  special: new Set(),
});
let lastId = 0;

/** Every text of at most four letters. */
const TEXTS = [''];
for (const text of TEXTS) if (text.length < 4) TEXTS.push(...LETTERS.map((letter) => text + letter));

async function allowsExactly(source, expected, longest = 4) {
  const id = ++lastId;
  await matchers.compile(id, { compact: false, ...source });
  const found = new Set();
  async function explore(ids, text) {
    const { mask, canEnd } = await matchers.advance(++lastId, id, ids);
    await matchers.release(lastId);
    if (canEnd) found.add(text);
    for (const [next, token] of TOKENS.entries()) {
      if ((mask[0] >> next) & 1 && text.length + token.length <= longest) await explore([...ids, next], text + token);
    }
  }
  await explore([], '');
  await matchers.release(id);
  return isDeepStrictEqual(found, new Set(expected));
}

/** Pairs of a regular expression and the same in EBNF. */
const { expression } = fc.letrec((tie) => {
  const parts = fc.array(tie('expression'), { minLength: 2, maxLength: 3 });
  const joined = (separator) =>
    parts.map((each) => [0, 1].map((form) => `(${each.map((pair) => pair[form]).join(separator[form])})`));
  const literals = fc.constantFrom('a', 'b', 'c', 'cé', 'ab', '').map((text) => [text, `"${text}"`]);
  const classes = fc.constantFrom('[ab]', '[bc]', '[aé]', '[a-c]*', '[ab]+').map((text) => [text, text]);
  const repeated = fc
    .tuple(tie('expression'), fc.constantFrom('*', '+', '?', '{2}', '{0,2}', '{2,}'))
    .map(([pair, times]) => pair.map((form) => `(${form})${times}`));
  const options = { maxDepth: 3, depthSize: 'xlarge' };
  return { expression: fc.oneof(options, literals, classes, joined(['', ' ']), joined(['|', ' | ']), repeated) };
});

t.test('regular expressions and EBNF', async (t) => {
  const property = fc.asyncProperty(expression, async ([regex, ebnf]) => {
    const reference = new RegExp(`^(?:${regex})$`, 'u');
    const expected = TEXTS.filter((text) => reference.test(text));
    return (
      (await allowsExactly(grammar('REGEX', regex), expected)) &&
      allowsExactly(grammar('EBNF', `root ::= ${ebnf}`), expected)
    );
  });
  await t.resolves(
    fc.assert(property, { seed: 1, numRuns: 100, examples: [[['[a-c]*[a-c]cé', '[a-c]* [a-c] "cé"']]] }),
  );
});

t.test('enums, choices and the names of tags', async (t) => {
  const lists = fc.uniqueArray(fc.constantFrom(...TEXTS.slice(1, 150)), { minLength: 2, maxLength: 20, size: 'max' });
  const property = fc.asyncProperty(lists, async (words) => {
    const constant = (value) => ({ type: 'const_string', value });
    const tags = words.map((word) => ({ type: 'tag', begin: `"${word}`, content: constant('"'), end: '' }));
    const calls = { type: 'triggered_tags', triggers: ['"'], tags, at_least_one: true, stop_after_first: true };
    const quoted = words.map((word) => `"${word}"`);
    return (
      (await allowsExactly(grammar('JSON_SCHEMA', { enum: words }), quoted, 8)) &&
      (await allowsExactly(grammar('STRUCTURAL_TAG', { format: calls }), quoted, 8)) &&
      allowsExactly(grammar('STRUCTURAL_TAG', { format: { type: 'or', elements: words.map(constant) } }), words, 8)
    );
  });
  await t.resolves(fc.assert(property, { seed: 1, numRuns: 100 }));
});
