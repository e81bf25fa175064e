// Sessions while Redis goes away and comes back.
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import t from 'tap';
import { CHAT, user } from '../../../support/http-client.js';
import { until } from '../../../support/processes.js';
import { needsRedis, startRedis } from '../../../support/redis.js';
import { byteIds, EOS, saying, scriptedGateway } from '../../../support/scripted-gateway.js';

const PATCH = { method: 'PATCH' };
const hello = { messages: [user('Hi')] };
const ANSWER = [...byteIds('ok'), EOS];

t.jobs = 3;

async function startedRedis(t) {
  const redis = await startRedis();
  t.teardown(redis.stop);
  return redis;
}

for (const survives of [true, false]) {
  t.test(`an older snapshot, and a gateway that ${survives ? 'lives on' : 'starts later'}`, needsRedis, async (t) => {
    const redis = await startedRedis(t);
    const first = await scriptedGateway(t, { redis: redis.url, redisTimeout: 30 });
    first.say(ANSWER);
    const messages = [];
    const turn = async () => {
      messages.push(user('Go'));
      messages.push((await first.ok(`/sessions/early${CHAT}`, { messages })).choices[0].message);
    };
    await first.ok(`/sessions/whole${CHAT}`, hello);
    await turn();
    await redis.call('SAVE');
    await turn();
    await turn();
    await first.ok('/sessions/late', { sampling: { temperature: 0.5 } }, PATCH);
    const { output } = await first.ok('/sessions/compacted/v1/responses/compact', { input: 'Hi' });
    if (!survives) await first.close();
    await redis.restart();
    const { call, ok } = await first.another();

    t.hasStrict(await ok('/sessions/early', { reward: 1 }, PATCH), { turns: 1, reward: 1, lost: true });
    t.equal((await ok('/sessions/early/trajectories')).lost, true);
    t.equal((await ok('/sessions/whole')).lost, !survives);
    for (const id of ['early', 'late']) {
      const reply = await call(`/sessions/${id}${CHAT}`, { messages: [...messages, user('On')] });
      t.match(reply, { status: 409, body: { error: { code: 'session_lost' } } }, id);
      t.equal((await ok(`/sessions/${id}`)).lost, true);
    }
    t.equal((await call('/sessions/compacted/v1/responses', { input: output })).body.error.code, 'session_lost');
    await ok(`/sessions/new${CHAT}`, hello);
    t.hasStrict(await ok('/sessions/new', { reward: 1 }, PATCH), { turns: 1, lost: false });
  });
}

t.test('a request that meets an outage does not stay running', needsRedis, async (t) => {
  const redis = await startedRedis(t);
  // Once a command has this text, Redis's replies are lost until it is cleared.
  let cutAt;
  let cut = false;
  const proxy = createServer((near) => {
    const far = connect(redis.port, '127.0.0.1');
    near.pipe(far).on('data', (reply) => (cut ? near.destroy() : near.write(reply)));
    near.on('data', (command) => {
      cut ||= cutAt !== undefined && command.includes(cutAt);
    });
    near.on('close', () => far.destroy());
    for (const socket of [near, far]) socket.on('error', () => {});
  });
  await once(proxy.listen(0, '127.0.0.1').unref(), 'listening');
  const gateway = await scriptedGateway(t, { redis: `redis://127.0.0.1:${proxy.address().port}`, redisTimeout: 30 });
  const recover = async (id) => {
    cutAt = undefined;
    cut = false;
    return until(
      async () => {
        const session = await gateway.ok(`/sessions/${id}`);
        return session.running === 0 && session.errors.length > 0 && session;
      },
      { timeout: 30_000 },
    );
  };
  const failed = { errors: [{ code: 'store_unavailable' }], lost: false };

  cutAt = 'session:begin';
  t.equal((await gateway.call(`/sessions/begin${CHAT}`, hello)).status, 503);
  t.hasStrict(await recover('begin'), failed);

  gateway.play(async (call) => {
    cut = true;
    await until(async () => (await gateway.call('/sessions/middle')).status === 503);
    await saying(ANSWER)(call);
  });
  t.equal((await gateway.call(`/sessions/middle${CHAT}`, hello)).status, 503);
  t.hasStrict(await recover('middle'), failed);

  gateway.say(ANSWER);
  cutAt = 'promptIds';
  t.equal((await gateway.call(`/sessions/end${CHAT}`, hello)).status, 503);
  const { turns } = await recover('end');
  await until(async () =>
    (await redis.call('HKEYS', 'tokenwire:v1:record:"session:end"')).join().includes('undelivered'),
  );
  const retried = await gateway.ok(`/sessions/end${CHAT}`, hello, { headers: { 'x-stainless-retry-count': '1' } });
  t.same(retried.session.turns, [turns[0].id], "a turn that was stored after all goes to the SDK's retry");
});
