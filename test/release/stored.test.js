// What each release stored opens whole. record.js wrote the fixtures.
import { cpSync, existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import t from 'tap';
import { largestGap } from '../support/engine-client.js';
import { CHAT, COMPLETIONS, httpClient, idsThrough, RESPONSES, user } from '../support/http-client.js';
import { startServe, until } from '../support/processes.js';
import { needsRedis, startRedis } from '../support/redis.js';
import { tinyAdapter } from '../support/tiny-adapter.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { FIXTURES, fixtureModel } from './release.js';

/** `reply` with only the fields that `recorded` has, at any depth. A list keeps all its items. */
function knownPart(reply, recorded) {
  if (Array.isArray(reply)) return reply.map((item, at) => knownPart(item, recorded?.[at]));
  if (!reply || !recorded || typeof reply !== 'object' || typeof recorded !== 'object') return reply;
  return Object.fromEntries(Object.keys(recorded).map((key) => [key, knownPart(reply[key], recorded[key])]));
}

/** Times move on by the fixture's age. The first fixture has no `recordedAt`, and no scores in its sorted set. */
async function redisWith(t, { keys, recordedAt }) {
  const redis = await startRedis();
  t.teardown(redis.stop);
  const store = new Redis(redis.url);
  const age = Date.now() - recordedAt;
  const later = (time) => (Number(time) > 0 ? Number(time) + age : 0);
  const scored = (list) =>
    recordedAt
      ? list.flatMap((member, at) => (at % 2 ? [] : [later(list[at + 1]), member]))
      : list.flatMap((member) => [Date.now() + 3_600_000, member]);
  for (const [key, value] of Object.entries(keys)) {
    if (typeof value === 'string') await store.set(key, key.endsWith(':indexed') ? later(value) : value);
    else if (Array.isArray(value)) await store.zadd(key, ...scored(value));
    else await store.hset(key, value);
  }
  const deadlines = await store.zrange('tokenwire:v1:deadlines', 0, -1, 'WITHSCORES');
  for (let at = 0; at < deadlines.length; at += 2) await store.pexpireat(deadlines[at], Math.ceil(deadlines[at + 1]));
  store.disconnect();
  return redis;
}

for (const release of readdirSync(FIXTURES)) {
  t.test(`what ${release} stored`, needsRedis, async (t) => {
    const recorded = JSON.parse(readFileSync(join(FIXTURES, release, 'recorded.json')));
    const { replies, second, turn, pinned, response } = recorded;
    const [checkpoints, next] = [temporaryFolder(), fixtureModel(3)];
    cpSync(join(FIXTURES, release, 'checkpoints'), checkpoints, { recursive: true });
    const kept = readdirSync(checkpoints).find((name) => name !== 'adapters');
    const adapter = tinyAdapter(next, { seed: 2 }).folder;
    const server = await startServe([
      ...['--model', fixtureModel(1), '--served-model-name', 'tiny', '--enable-lora'],
      ...['--redis', (await redisWith(t, recorded)).url, '--weights-root', next, '--weights-root', adapter],
      ...['--checkpoint-dir', checkpoints, '--keep-checkpoints', 1],
    ]);
    t.teardown(() => server.stop());
    const client = httpClient(server.url);
    const gapTo = async (logprobs, reply, model) => {
      const scoring = { model, prompt: idsThrough(reply), max_tokens: 0, echo: true, logprobs: 0 };
      const { token_logprobs } = (await client.ok(COMPLETIONS, scoring)).choices[0].logprobs;
      return largestGap(token_logprobs.slice(-logprobs.length), logprobs);
    };

    await t.test('everything reads as the release itself read it', async (t) => {
      for (const [path, reply] of Object.entries(replies))
        t.strictSame(knownPart(await client.ok(path), reply), reply, path);
      t.match(await client.ok('/sessions?prefix=o'), {
        sessions: [{ id: 'old', turns: replies['/sessions/old'].turns.length, lost: false }],
      });
      const rawLogprobs = ({ trajectories }) => trajectories.map(({ raw_logprobs }) => raw_logprobs);
      const path = '/sessions/old/trajectories';
      t.strictSame(rawLogprobs(await client.ok(path)), rawLogprobs(replies[path]), 'none are made up');
    });

    await t.test("the fleet's state holds, and its kept checkpoint serves", async (t) => {
      await until(async () => (await client.ok('/workers')).workers[0].weight_version === '42');
      t.hasStrict(await client.ok('/workers'), { weight_version: '42', pause: 'wait' });
      await client.ok('/wake_up', {});
      await client.ok('/resume', {});
      t.ok((await gapTo(replies['/sessions/old'].turns.at(-1).logprobs, turn)) < 1e-4);
    });

    await t.test('a marked retry gets its stored turn', async (t) => {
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
        t.strictSame(sglext.prompt_token_ids.slice(0, idsThrough(before).length), idsThrough(before));
      }
    });

    // The first release had no adapters, pins or closing.
    if (pinned) {
      await t.test('its adapter serves, its pin holds, and its closed session stays closed', async (t) => {
        const [{ raw_logprobs, turns }] = replies['/sessions/pinned/trajectories'].trajectories;
        t.ok((await gapTo(raw_logprobs.slice(turns[0].start), pinned, 'policy')) < 1e-4);

        const body = { messages: [user('Hi'), pinned.choices[0].message, user('On')], max_tokens: 2, temperature: 0 };
        await client.ok(`/sessions/pinned${CHAT}`, body);
        const { trajectories, ...session } = await client.ok('/sessions/pinned/trajectories');
        t.hasStrict(session, { reward: 0.25, group: 3, lost: false });
        t.hasStrict(trajectories[0].turns[1], { match: 'continued', sampling: { temperature: 0.5, top_k: 20 } });
        t.hasStrict(trajectories[0].weight_versions.at(-1), { adapter: 'policy', version: '5', base_version: '42' });
        t.equal((await client.call(`/sessions/closed${CHAT}`, body)).status, 409);
      });

      await t.test("its adapters' labels count on, through an unload too", async (t) => {
        const load = async (lora_name) =>
          (await client.ok('/load_lora_adapter', { lora_name, lora_path: adapter })).weight_version;
        t.strictSame([await load('policy'), await load('gone')], ['6', '9']);
      });
    }

    await t.test('its sessions are ordered, grouped and taken', async (t) => {
      const { sessions } = await client.ok('/sessions?order=created');
      t.strictSame(
        sessions.map(({ id }) => id).sort(),
        (await client.ok('/sessions')).sessions.map(({ id }) => id),
      );
      t.equal(sessions.find(({ id }) => id === 'old').created, replies['/sessions/old'].turns[0].created_at);
      if (pinned) t.match(await client.ok('/groups?prefix=pinned'), { groups: [{ group: 3, mean_reward: 0.25 }] });
      await client.ok('/sessions/old', { reward: 1, closed: true }, { method: 'PATCH' });
      const taken = await client.ok('/trajectories/take', { prefix: 'old', group_size: 1, groups: 1 });
      t.strictSame(taken.sessions, [await client.ok('/sessions/old/trajectories')]);
      const [{ version }] = taken.sessions[0].trajectories[0].weight_versions;
      t.match(await client.ok('/rewards?prefix=old'), { versions: [{ weight_version: version, count: 1 }] });
    });

    await t.test('the next update counts on from its label, and prunes its checkpoint', async (t) => {
      t.equal((await client.ok('/update_weights', { weight_dir: next })).weight_version, '43');
      t.notOk(existsSync(join(checkpoints, kept)));
    });
  });
}
