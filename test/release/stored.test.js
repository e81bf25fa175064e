// What each release stored opens whole. record.js wrote the fixtures.
import { cpSync, existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import t from 'tap';
import { largestGap } from '../support/engine-client.js';
import { CHAT, COMPLETIONS, httpClient, RESPONSES, user } from '../support/http-client.js';
import { startServe, until } from '../support/processes.js';
import { needsRedis, startRedis } from '../support/redis.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { fixtureModel, ROOT } from './release.js';

const fixtures = join(ROOT, 'test/release/fixtures');
const through = ({ sglext }) => [...sglext.prompt_token_ids, ...sglext.completion_token_ids[0]];

async function redisWith(t, keys) {
  const redis = await startRedis();
  t.teardown(redis.stop);
  const store = new Redis(redis.url);
  for (const [key, value] of Object.entries(keys)) {
    if (typeof value === 'string') await store.set(key, value);
    else if (Array.isArray(value))
      await store.zadd(key, ...value.flatMap((member) => [Date.now() + 3_600_000, member]));
    else await store.hset(key, value);
  }
  store.disconnect();
  return redis;
}

for (const release of readdirSync(fixtures)) {
  t.test(`what ${release} stored`, needsRedis, async (t) => {
    const { keys, replies, second, turn, response } = JSON.parse(
      readFileSync(join(fixtures, release, 'recorded.json')),
    );
    const [checkpoints, next] = [temporaryFolder(), fixtureModel(3)];
    cpSync(join(fixtures, release, 'checkpoints'), checkpoints, { recursive: true });
    const [kept] = readdirSync(checkpoints);
    const server = await startServe([
      ...['--model', fixtureModel(1), '--served-model-name', 'tiny', '--redis', (await redisWith(t, keys)).url],
      ...['--weights-root', next, '--checkpoint-dir', checkpoints, '--keep-checkpoints', 1],
    ]);
    t.teardown(() => server.stop());
    const client = httpClient(server.url);

    await t.test("the fleet's state holds, and its kept checkpoint serves", async (t) => {
      await until(async () => (await client.ok('/workers')).workers[0].weight_version === '42');
      t.hasStrict(await client.ok('/workers'), { weight_version: '42', pause: 'wait' });
      await client.ok('/resume', {});
      const recorded = replies['/sessions/old'].turns.at(-1);
      const scoring = { prompt: through(turn), max_tokens: 0, echo: true, logprobs: 0 };
      const { token_logprobs } = (await client.ok(COMPLETIONS, scoring)).choices[0].logprobs;
      t.ok(largestGap(token_logprobs.slice(-recorded.logprobs.length), recorded.logprobs) < 1e-4);
    });

    await t.test('the session and the response read as they did', async (t) => {
      for (const [path, reply] of Object.entries(replies)) t.hasStrict(await client.ok(path), reply, path);
      t.match(await client.ok('/sessions?prefix=o'), {
        sessions: [{ id: 'old', turns: replies['/sessions/old'].turns.length, lost: false }],
      });
      t.notOk('raw_logprobs' in (await client.ok('/sessions/old/trajectories')).trajectories[0]);
      const retried = await client.ok(`/sessions/old${CHAT}`, second, { headers: { 'idempotency-key': 'second' } });
      t.hasStrict(retried, { choices: turn.choices, session: turn.session });
    });

    await t.test('both go on from their exact IDs', async (t) => {
      const messages = [...second.messages, turn.choices[0].message, user('On')];
      for (const [path, body, before] of [
        [`/sessions/old${CHAT}`, { messages }, turn],
        [RESPONSES, { input: 'On', previous_response_id: response.id }, response],
      ]) {
        const { sglext, session } = await client.ok(path, { ...body, max_tokens: 2, return_token_ids: true });
        t.hasStrict(session, { match: 'continued', parent: before.session.turns[0] });
        t.strictSame(sglext.prompt_token_ids.slice(0, through(before).length), through(before));
      }
    });

    await t.test('the next update counts on from its label, and prunes its checkpoint', async (t) => {
      t.equal((await client.ok('/update_weights', { weight_dir: next })).weight_version, '43');
      t.notOk(existsSync(join(checkpoints, kept)));
    });
  });
}
