// Text to IDs and back, against transformers.
import t from 'tap';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { tinyTokenizer } from '../support/tiny-tokenizer.js';
import { pythonModule } from './python.js';
import { SMOLLM2, serve } from './server.js';

const tokenizer = pythonModule(t, 'reference_tokenizer');

const HARD_TEXT = [
  'Steps:\n\n1. Mix 1234567 g at 3.14159',
  '٣٤٥ １２３ ४२ ²½ Ⅷ',
  '  two leading spaces,\ttabs\t\t and trailing ones   ',
  '\r\nCRLF\r\n\r\n\n \n',
  'no\u00a0break\u2028line\u3000wide\u200bzero\u0085next',
  '\ufeffa byte order mark, twice\ufeff',
  'controls \u0000\u0001\u001b[0m\u007f',
  'café cafe\u0301 ﬁ İstanbul ǅ ß',
  '日本語のテキスト、한국어, עברית, العربية, ไทย',
  '👩‍👩‍👧‍👦 🇯🇵 🦊! 👍🏽 𝔘 \u{10ffff}',
  'a real \ufffd replacement character \ufffd',
  "I'm sure they'LL say it's n't , odd .",
  '<|im_start|>user\n<think> x</think><|im_end|> <s> <|im_end',
  '▁marker Ġlookalikes <0x41>',
  'def f(x):\n        return {"a": [x ** 2]}  # \\n',
  'a'.repeat(200),
];

// In a run of fallback bytes that is not UTF-8, the tokenizers library replaces every byte, valid characters included.
// A stream cannot take back what it has sent, so that model samples no byte above 127 here.
const pieces = Object.entries(tinyTokenizer({ style: 'sentencepiece' }).model.vocab);
const withoutHighBytes = pieces.filter(([piece]) => !/^<0x[89A-F].>$/.test(piece)).map(([, id]) => id);

const MODELS = [
  [SMOLLM2, SMOLLM2],
  ['byte-level with a BOS', tinyCheckpoint({ tokenizer: { addBos: true } })],
  ['SentencePiece style', tinyCheckpoint({ tokenizer: { style: 'sentencepiece' } }), withoutHighBytes],
];

for (const [name, model, allowed_token_ids] of MODELS) {
  t.test(name, async (t) => {
    const { client } = await serve(t, model);

    for (const [index, text] of HARD_TEXT.entries()) {
      for (const add_special_tokens of [true, false]) {
        const ids = await tokenizer('encode', { model, text, add_special_tokens });
        const { tokens } = await client.post('/tokenize', { body: { prompt: text, add_special_tokens } });
        t.strictSame(tokens, ids, `tokenizes text ${index}`);
        // Without its last token, the text may end inside a character.
        for (const part of [ids, ids.slice(0, -1)]) {
          const { prompt } = await client.post('/detokenize', { body: { tokens: part, skip_special_tokens: false } });
          t.equal(prompt, await tokenizer('decode', { model, ids: part }), `detokenizes text ${index}`);
        }
      }
    }

    // So hot that any token may follow any other: halves of characters, stray bytes and special tokens.
    const request = {
      prompt: 'Good',
      n: 8,
      seed: 1,
      temperature: 50,
      max_tokens: 48,
      ignore_eos: true,
      allowed_token_ids,
    };
    const chunks = await client.completions.create({ ...request, return_token_ids: true, stream: true });
    const streams = Array.from({ length: request.n }, () => ({ text: request.prompt, ids: [] }));
    for await (const { choices } of chunks) {
      for (const { index, text, prompt_token_ids = [], token_ids = [] } of choices) {
        streams[index].text += text;
        streams[index].ids.push(...prompt_token_ids, ...token_ids);
      }
    }
    for (const { text, ids } of streams) {
      t.equal(text, await tokenizer('decode', { model, ids, skip_special_tokens: true }), 'streamed text');
    }
  });
}
