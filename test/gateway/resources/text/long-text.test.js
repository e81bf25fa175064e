import { deepStrictEqual } from 'node:assert';
import fc from 'fast-check';
import t from 'tap';
import { Tokenizer } from 'tokenizers';
import { LongTextEncoder } from '#gateway/resources/text/long-text.js';
import { tinyTokenizer } from '../../../support/tiny-tokenizer.js';

const split = (Regex) => ({ type: 'Split', pattern: { Regex }, behavior: 'Isolated', invert: false });
const BYTES = { type: 'ByteLevel', add_prefix_space: false, trim_offsets: true, use_regex: false };
const SPACES = String.raw` ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`;

/** A tiny tokenizer with merges that make it matter where a run of spaces, digits or letters is split. */
function variant(changes, options) {
  const json = { ...tinyTokenizer({ addBos: true, ...options }), ...changes };
  const space = options ? '▁' : 'Ġ';
  const merges = ['1 1', '11 1', 'a a', 'aa aa', 'A A', '= =', `${space} ${space}`, ...(options ? [] : ['Ċ Ġ', 'Ń A'])];
  for (const pair of merges.map((merge) => merge.split(' '))) {
    json.model.vocab[pair.join('')] ??= Object.keys(json.model.vocab).length;
    json.model.merges.push(pair);
  }
  Object.assign(json.added_tokens.at(-1), { lstrip: true, rstrip: true });
  return json;
}

const splitting = (...patterns) => ({
  pre_tokenizer: { type: 'Sequence', pretokenizers: [...patterns.map(split), BYTES] },
});
const pieces = Object.keys(variant({}, { style: 'sentencepiece' }).model.vocab);
const metaspace = (splits) => ({ type: 'Metaspace', replacement: '▁', prepend_scheme: 'first', split: splits });

const STYLES = {
  'GPT-2': variant({}),
  'a prefix space, and trimmed offsets': variant({
    pre_tokenizer: { ...BYTES, add_prefix_space: true, use_regex: true },
    post_processor: { sep: ['<|im_end|>', 2], cls: ['<|im_start|>', 1], ...BYTES, type: 'RobertaProcessing' },
  }),
  'digits in threes, and NFC': variant({
    normalizer: { type: 'NFC' },
    ...splitting(String.raw`[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|${SPACES}`),
  }),
  'digits in threes from the right': variant(
    splitting(String.raw`\d{1,3}(?=(?:\d{3})*(?!\d))`, String.raw`\p{L}+|${SPACES}`),
  ),
  'words that end at a change of case': variant(
    splitting(
      String.raw` ?[\p{Lu}\p{Lo}\p{M}]*[\p{Ll}\p{Lo}\p{M}]+| ?[\p{Lu}\p{Lo}\p{M}]+\p{Ll}*|\p{N}{1,3}|${SPACES}`,
    ),
  ),
  'SentencePiece, with no words': variant({}, { style: 'sentencepiece' }),
  Metaspace: variant({ normalizer: null, pre_tokenizer: metaspace(false) }, { style: 'sentencepiece' }),
  Unigram: {
    ...variant({ normalizer: null, pre_tokenizer: metaspace(true) }, { style: 'sentencepiece' }),
    model: {
      type: 'Unigram',
      unk_id: 0,
      byte_fallback: true,
      vocab: pieces.map((piece, id) => [piece, -1 - (id % 7) / 8]),
    },
  },
};

const unit = fc.constantFrom(
  ...['a', 'A', '1', ' ', '\n', '=', '中', '😀', 'é', '\u0301', '\u0323', '<|im_end|>', '</tool_call>'],
  ...[' the cat', "it's ", 'good morning.\n', '中，'],
);
const run = fc.tuple(unit, fc.constantFrom(1, 1, 1, 2, 5, 40, 301)).map(([text, times]) => text.repeat(times));
const texts = fc.array(run, { minLength: 10, maxLength: 30 }).map((runs) => runs.join(''));

for (const [name, json] of Object.entries(STYLES)) {
  t.test(`${name}: windows give the IDs of the whole text`, async (t) => {
    const library = Tokenizer.fromString(JSON.stringify(json));
    const encoder = new LongTextEncoder(library, json, { usual: 192, overlap: 48, largest: 2 ** 20 });
    const agrees = async (text, addSpecialTokens) => {
      const whole = (await library.encode(text, null, { addSpecialTokens })).getIds();
      deepStrictEqual(await encoder.encode(text, addSpecialTokens, 'prompt'), whole);
    };
    const examples = [`\n${' '.repeat(900)}\n`, '1'.repeat(1000), `中${'A'.repeat(900)}a`, `a${'中'.repeat(900)}A`].map(
      (text) => [`${' the cat'.repeat(20)}${text}${' the cat'.repeat(40)}`, false],
    );
    await t.resolves(fc.assert(fc.asyncProperty(texts, fc.boolean(), agrees), { seed: 1, numRuns: 12, examples }));
  });
}

t.test('only a run in which windows cannot be joined is refused', async (t) => {
  const json = STYLES['GPT-2'];
  const sizes = { usual: 192, overlap: 48, largest: 768 };
  const encoder = new LongTextEncoder(Tokenizer.fromString(JSON.stringify(json)), json, sizes);
  for (const unit of ['a', '中', '=', '😀', '1 ']) await t.resolves(encoder.encode(unit.repeat(3000), false, 'prompt'));
  for (const unit of [' ', '1'])
    await t.rejects(encoder.encode(unit.repeat(3000), false, 'prompt'), { status: 400, message: /without a break/ });
});
