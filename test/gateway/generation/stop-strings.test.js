import t from 'tap';
import { COMPLETIONS, foldChunks, ROUTES } from '../../support/http-client.js';
import { byteIds, scriptedGateway } from '../../support/scripted-gateway.js';

const gateway = await scriptedGateway(t);
const [END_OF_TEXT, START] = [0, 1];
const output = [...byteIds('a<'), START, ...byteIds('b'), END_OF_TEXT, ...byteIds('cd')];
gateway.say(output);

t.test("a special token's text stops every route, though the token is skipped", async (t) => {
  for (const { path, input, text } of ROUTES) {
    const reply = await gateway.ok(path, { ...input, stop: ['<|endoftext|>'], return_token_ids: true });
    t.strictSame([text(reply), reply.sglext.completion_token_ids[0]], ['a<b', output.slice(0, 5)], path);
  }
});

t.test('it may be part of a stop string, and never shows unless it is in the match', async (t) => {
  for (const [fields, text, length] of [
    [{ stop: 'b<|endoftext|>c' }, 'a<', 6],
    [{ stop: ['<|im_start|>x', '<|endoftext|>cd!'] }, 'a<bcd', 7],
    [{ stop: ['<|im_start|>x', '<|endoftext|>'], include_stop_str_in_output: true }, 'a<b<|endoftext|>', 5],
    [{ stop: ['end', 'bc'] }, 'a<', 6],
    [{ stop: '<|im_start|>', min_tokens: 4 }, 'a<bcd', 7],
  ]) {
    const body = { prompt: 'x', return_token_ids: true, ...fields };
    for (const [choice] of [
      (await gateway.ok(COMPLETIONS, body)).choices,
      foldChunks(await gateway.stream(COMPLETIONS, body)),
    ]) {
      t.strictSame([choice.text, choice.token_ids.length], [text, length], JSON.stringify(fields));
    }
  }
});
