import { EventEmitter, once } from 'node:events';
import t from 'tap';
import { CHAT, COMPLETIONS, foldChunks, user } from '../../../support/http-client.js';
import { byteIds, EOS, logprobAt, saying, scriptedGateway } from '../../../support/scripted-gateway.js';

const gateway = await scriptedGateway(t);

/** The first choice, after checking that the stream folds to the same one. */
async function complete(t, body, client = gateway) {
  const request = { prompt: 'x', logprobs: 0, return_token_ids: true, ...body };
  const { choices } = await client.ok(COMPLETIONS, request);
  t.strictSame(foldChunks(await client.stream(COMPLETIONS, request)), choices, 'the stream folds to the reply');
  return choices[0];
}

t.test('echo with max_tokens 0 scores the prompt and generates nothing', async (t) => {
  const prompt = await gateway.encode('Good day');
  const choice = await complete(t, { prompt: 'Good day', echo: true, max_tokens: 0, logprobs: 1 });
  t.hasStrict(choice, { text: 'Good day', finish_reason: 'length' });
  t.strictSame([choice.prompt_token_ids, choice.token_ids], [prompt, []]);
  t.strictSame(choice.logprobs, {
    tokens: ['Good', ' day'],
    token_logprobs: [null, logprobAt(1)],
    top_logprobs: [null, { a: -2, ' day': logprobAt(1) }],
    text_offset: [0, 4],
  });
  const reply = await gateway.ok(COMPLETIONS, { prompt, max_tokens: 0, return_token_ids: true });
  t.equal(reply.usage.completion_tokens, 0);
  t.strictSame(reply.sglext.weight_versions, [[{ version: 'default', start: 0, end: 0 }]]);
});

t.test('every choice gets the scores, even one that runs before they arrive', async (t) => {
  const speak = saying(byteIds('é!'));
  const second = new EventEmitter();
  gateway.play(async (call) => {
    if (call.sequence.choiceIndex === 0) await once(second, 'done');
    await speak(call);
    if (call.sequence.choiceIndex === 1) second.emit('done');
  });
  const choices = foldChunks(
    await gateway.stream(COMPLETIONS, { prompt: byteIds('ñ.'), echo: true, logprobs: 0, n: 2 }),
  );
  for (const { text, logprobs } of choices) {
    t.equal(text, 'ñ.é!');
    t.strictSame(logprobs.token_logprobs, [null, ...[1, 2, 0, 1, 2].map(logprobAt)]);
    t.strictSame(logprobs.tokens, ['bytes:\\xc3', 'bytes:\\xb1', '.', 'bytes:\\xc3', 'bytes:\\xa9', '!']);
    t.strictSame(logprobs.text_offset, [0, 0, 1, 2, 2, 3]);
  }
});

t.test("prompt_logprobs start with the prompt's own token", async (t) => {
  gateway.say([EOS]);
  const [a, z] = byteIds('az');
  const { text } = await gateway.call(COMPLETIONS, { prompt: [a, z], prompt_logprobs: 1 });
  const entry = `"${z}":{"logprob":-0.25,"rank":1,"decoded_token":"z"},"${a}":{"logprob":-2,"rank":1,"decoded_token":"a"}`;
  t.match(text, `"prompt_logprobs":[null,{${entry}}]`);
  const chat = await gateway.ok(CHAT, { messages: [user('Hi')], prompt_logprobs: 0 });
  t.equal(chat.prompt_logprobs.length, chat.usage.prompt_tokens);
});

t.test('IDs run through the token that completes a stop string', async (t) => {
  for (const groups of [[1], [100]]) {
    gateway.say(byteIds(' 4, 5, 6, 7'), { groups });
    const choice = await complete(t, { stop: [', 6'] });
    t.hasStrict(choice, { text: ' 4, 5', finish_reason: 'stop', matched_stop: ', 6', stop_reason: ', 6' });
    t.strictSame(choice.token_ids, byteIds(' 4, 5, 6'));
    t.equal(choice.logprobs.token_logprobs.length, 8);
    t.equal((await complete(t, { stop: ', 6', no_stop_trim: true })).text, ' 4, 5, 6');
    t.equal((await complete(t, { stop: ',', min_tokens: 3 })).text, ' 4, 5');
  }
});

t.test('a stop token is in the IDs and not in the text', async (t) => {
  const [cat] = await gateway.encode(' cat');
  gateway.say([cat, EOS, cat]);
  const stopped = await complete(t, { stop_token_ids: [cat], ignore_eos: true });
  t.hasStrict(stopped, { text: '', finish_reason: 'stop', stop_reason: cat });
  t.strictSame([stopped.token_ids, stopped.logprobs.token_logprobs], [[cat], [logprobAt(0)]]);
  t.equal((await complete(t, { stop_token_ids: [cat], include_stop_str_in_output: true })).text, ' cat');
  t.equal((await complete(t, { max_tokens: 2 })).finish_reason, 'stop', 'EOS as the last allowed token');
  t.equal((await complete(t, { ignore_eos: true })).text, ' cat cat');
  t.equal((await complete(t, { ignore_eos: true, skip_special_tokens: false })).text, ' cat<|im_end|> cat');
});

t.test('characters split across tokens', async (t) => {
  gateway.say(byteIds('ñ🦊?'));
  const chunks = await gateway.stream(COMPLETIONS, { prompt: 'x', stop: ['🦊!'] });
  t.ok(chunks.every((chunk) => chunk.choices[0].text.isWellFormed()));
  t.equal(foldChunks(chunks)[0].text, 'ñ🦊?');
  const cut = await complete(t, { stop: ['🦊!'], max_tokens: 4 });
  t.strictSame(cut.token_ids, byteIds('ñ🦊').slice(0, 4));
  t.equal(cut.text, await gateway.decode(cut.token_ids));
  const { choices } = await gateway.ok(CHAT, { messages: [user('Hi')], logprobs: true });
  t.strictSame(
    choices[0].logprobs.content.flatMap((entry) => entry.bytes),
    [...Buffer.from('ñ🦊?')],
  );
});

t.test('a SentencePiece token keeps its leading space', async (t) => {
  const pieces = await scriptedGateway(t, { checkpoint: { tokenizer: { style: 'sentencepiece' } } });
  pieces.say([...(await pieces.encode('day')), ...byteIds('é')]);
  const choice = await complete(t, { prompt: 'Good' }, pieces);
  t.equal(choice.text, ' dayé');
  t.equal(choice.logprobs.tokens[0], ' day');
  const echoed = await complete(t, { prompt: 'the cat', echo: true, max_tokens: 1 }, pieces);
  t.strictSame([echoed.text, echoed.logprobs.text_offset], ['the cat day', [0, 0, 3, 7]]);
});

t.test("a token beyond the tokenizer's vocabulary has an ID and no text", async (t) => {
  const padded = await scriptedGateway(t, { describe: { vocabSize: 1000 } });
  padded.say([999, ...byteIds('a')]);
  const choice = await complete(t, {}, padded);
  t.strictSame([choice.text, choice.token_ids], ['a', [999, ...byteIds('a')]]);
});

t.test('truncate_prompt_tokens keeps the end, or the start', async (t) => {
  const prompt = Array.from({ length: 600 }, (_, index) => index % 256);
  const kept = async (fields) => (await complete(t, { prompt, ...fields })).prompt_token_ids;
  t.strictSame(await kept({ truncate_prompt_tokens: 3 }), prompt.slice(-3));
  t.strictSame(await kept({ truncate_prompt_tokens: 3, truncation_side: 'right' }), [0, 1, 2]);
  t.strictSame(await kept({ truncate_prompt_tokens: -1, max_tokens: 12 }), prompt.slice(-500));
  t.strictSame(await kept({ truncate_prompt_tokens: -1 }), prompt.slice(-496));
});

t.test('offsets count code points', async (t) => {
  gateway.say(byteIds('🦊c'));
  const { logprobs } = await complete(t, { prompt: '🦊b', echo: true });
  t.strictSame(logprobs.text_offset, [0, 0, 0, 0, 1, 2, 2, 2, 2, 3]);
});

t.test('a large reply is sent in chunks, whole', async (t) => {
  gateway.say([EOS]);
  const prompt = Array.from({ length: 500 }, (_, index) => 40 + (index % 90));
  const { headers, body } = await gateway.call(COMPLETIONS, {
    prompt,
    echo: true,
    logprobs: 20,
    prompt_logprobs: 3,
    n: 16,
  });
  t.equal(headers.get('transfer-encoding'), 'chunked');
  const lengths = body.choices.map(({ logprobs, prompt_logprobs }) => [
    logprobs.top_logprobs.length,
    prompt_logprobs.length,
  ]);
  t.strictSame(lengths, Array(16).fill([501, 500]));
  t.equal(body.choices[15].logprobs.token_logprobs[499], logprobAt(499));
});
