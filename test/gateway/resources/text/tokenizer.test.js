import { setImmediate } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import t from 'tap';
import { Tokenizer as NativeTokenizer } from 'tokenizers';
import { Tokenizer } from '#gateway/resources/text/tokenizer.js';
import { tinyTokenizer } from '../../../support/tiny-tokenizer.js';

setFlagsFromString('--expose-gc');
const collectGarbage = runInNewContext('gc');

/** A different word of 12 letters for each number. */
const word = (number) =>
  number
    .toString(16)
    .padStart(12, '0')
    .replace(/\d/g, (digit) => 'ghijklmnop'[digit]);

t.test('memory levels off over 200,000 distinct words', async (t) => {
  const tokenizer = new Tokenizer({ 'tokenizer.json': JSON.stringify(tinyTokenizer()) }, 1000);
  const heapAfter = async (from, to) => {
    for (let at = from; at < to; at += 500) {
      const text = (_, index) => [0, 1, 2, 3, 4].map((offset) => word(at + 5 * index + offset)).join(' ');
      await Promise.all(Array.from({ length: 100 }, text).map((each) => tokenizer.encode(each, false)));
    }
    collectGarbage();
    // Native objects let go of what they hold a turn later.
    await setImmediate();
    collectGarbage();
    return process.memoryUsage().heapUsed;
  };
  const early = await heapAfter(0, 50_000);
  const late = await heapAfter(50_000, 200_000);
  // Keeping the later words and their IDs would take over 30 MB.
  t.ok(late - early < 5e6, `the heap grew by ${late - early} bytes`);
  t.equal(
    await tokenizer.decode(await tokenizer.encode(word(0), false), false),
    word(0),
    'a forgotten word still encodes',
  );
});

t.test('long texts get the IDs that the library gives, each its own and whatever truncation was saved', async (t) => {
  const truncation = { direction: 'Right', max_length: 8, strategy: 'LongestFirst', stride: 0 };
  const tokenizer = new Tokenizer({ 'tokenizer.json': JSON.stringify({ ...tinyTokenizer(), truncation }) }, 1000);
  const library = NativeTokenizer.fromString(JSON.stringify(tinyTokenizer()));
  const texts = [65_536, 65_537, 90_000, 70_000].map((length) => `${word(length)} né 😀\n`.repeat(5000).slice(-length));
  const encoded = await Promise.all(texts.map((text) => tokenizer.encode(text, false)));
  for (const [index, text] of texts.entries()) {
    const expected = (await library.encode(text, null, { addSpecialTokens: false })).getIds();
    t.ok(isDeepStrictEqual(encoded[index], expected), `${text.length} characters`);
  }
});

t.test('a text is refused early only if the library finds it too long, however long its tokens are', async (t) => {
  const long = (length) => `<${'x'.repeat(length - 2)}>`;
  const json = tinyTokenizer();
  for (const length of [16, 50, 200]) {
    const last = json.added_tokens.at(-1);
    json.added_tokens.push({ ...last, id: last.id + 1, content: long(length) });
  }
  const library = NativeTokenizer.fromString(JSON.stringify(json));
  const tokenizer = new Tokenizer({ 'tokenizer.json': JSON.stringify(json) }, 1000);
  // A cut in one of these tokens leaves its letters, each a token.
  for (const [unit, times] of [
    [long(16), 20_000],
    [`${long(50).repeat(2)}😀`, 3000],
    [long(200), 6000],
  ]) {
    const text = unit.repeat(times);
    const { length } = (await library.encode(text, null, { addSpecialTokens: false })).getIds();
    await t.resolves(tokenizer.expectRoom(text, length, 'prompt'), `${text.length} characters fit ${length} tokens`);
    await t.rejects(tokenizer.expectRoom(text, Math.floor(length / 10), 'prompt'), { code: 'context_length_exceeded' });
  }
});
