// A seed gives the same IDs wherever and however its request runs.
import t from 'tap';
import { COMPLETIONS, foldChunks, httpClient } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';

const folder = tinyCheckpoint({ architecture: 'qwen3' });
const servers = await Promise.all(
  [32, 1].map((slots) => startServe(['--model', folder, '--threads', 1, '--max-num-seqs', slots])),
);
const [wide, narrow] = servers.map(({ url }) => httpClient(url));
t.teardown(() => Promise.all(servers.map((server) => server.stop())));

const promptOf = (seed, length) =>
  Array.from({ length }, (_, position) => 3 + ((seed * 31 + position * position) % 250));
const settings = { temperature: 1, top_k: 50, max_tokens: 48, ignore_eos: true, logprobs: 0, return_token_ids: true };
const request = { ...settings, prompt: promptOf(0, 90), seed: 5 };
const other = (client, index) =>
  client.ok(COMPLETIONS, { ...settings, prompt: promptOf(index, 5 + 11 * index), max_tokens: 20 + index });

t.test('alone, streamed, cached, in a crowd, in a recycled slot and on another worker', async (t) => {
  const cold = await wide.ok(COMPLETIONS, request);
  const [{ token_ids, logprobs }] = cold.choices;
  const same = (name, [choice]) => {
    t.strictSame(choice.token_ids, token_ids, name);
    t.ok(
      choice.logprobs.token_logprobs.every((value, at) => Math.abs(value - logprobs.token_logprobs[at]) < 1e-4),
      `${name}: logprobs`,
    );
  };
  const warm = await wide.ok(COMPLETIONS, request);
  t.strictSame(
    [cold, warm].map(({ usage }) => usage.prompt_tokens_details.cached_tokens),
    [0, 89],
  );
  same('on a cache hit', warm.choices);
  same('streamed', foldChunks(await wide.stream(COMPLETIONS, request)));

  const crowd = Array.from({ length: 32 }, (_, index) =>
    index === 15 ? wide.ok(COMPLETIONS, { ...request, cache_salt: 'cold' }) : other(wide, index + 1),
  );
  const among = (await Promise.all(crowd))[15];
  t.equal(among.usage.prompt_tokens_details.cached_tokens, 0, 'another salt shares no prefix');
  same('among 31 others', among.choices);

  same('on another worker', (await narrow.ok(COMPLETIONS, request)).choices);
  await other(narrow, 30);
  same('in a slot that a longer sequence has used', (await narrow.ok(COMPLETIONS, request)).choices);
});

t.test('choices differ, repeat by index, and share nothing with the next seed', async (t) => {
  const choices = async (fields) =>
    (await wide.ok(COMPLETIONS, { ...request, n: 4, ...fields })).sglext.completion_token_ids.map(String);
  const first = await choices({ seed: 0 });
  t.strictSame(await choices({ seed: 0 }), first);
  const rest = [{ seed: 1 }, { seed: null }, { seed: -1 }, { seed: 2, n: 1, prompt: Array(4).fill(request.prompt) }];
  t.equal(new Set([first, await Promise.all(rest.map(choices))].flat(2)).size, 20);
});
