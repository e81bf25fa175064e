// Sessions at the store's limits, in memory and on Redis.
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { connect } from 'node:net';
import t from 'tap';
import { CHAT, RESPONSES, user } from '../../../support/http-client.js';
import { until } from '../../../support/processes.js';
import { needsRedis, startRedis } from '../../../support/redis.js';
import { byteIds, EOS, scriptedGateway } from '../../../support/scripted-gateway.js';

const PATCH = { method: 'PATCH' };
const DELETE = { method: 'DELETE' };
const hello = { messages: [user('Hi')], max_tokens: 5 };
const refused = (status, code) => ({ status, body: { error: { code } } });
const full = refused(507, 'store_full');

/** Calls `send(index)` until it is refused, and resolves to that reply. */
async function untilRefused(send) {
  for (let index = 0; index < 5000; index++) {
    const reply = await send(index);
    if (reply.status !== 200) return reply;
  }
  throw new Error('Nothing was refused');
}

async function limits(t, storeOptions) {
  const open = async (t, options) => {
    const gateway = await scriptedGateway(t, { describe: { maxModelLen: 4096 }, ...storeOptions(), ...options });
    gateway.say([...byteIds('ok'), EOS]);
    return gateway;
  };

  await t.test('a full store', async (t) => {
    const gateway = await open(t, { storeTotalMib: 1 / 8 });
    const { call, ok } = gateway;
    const pad = (name) => call(`/sessions/${name}`, { metadata: { text: 'x'.repeat(4000) } }, PATCH);
    const lost = async () => (await ok('/sessions?limit=1000')).sessions.flatMap(({ id, lost }) => (lost ? id : []));
    const fill = () => untilRefused(() => pad(randomUUID()));

    await ok('/sessions/done', { sampling: { temperature: 0.5 } }, PATCH);
    await ok(`/sessions/done${CHAT}`, hello);
    await ok('/sessions/done', { reward: 1, closed: true }, PATCH);
    const loose = await ok(RESPONSES, { input: 'Hi', max_output_tokens: 16 });
    let response = await ok(`/sessions/open${RESPONSES}`, { input: 'Hi', max_output_tokens: 16 });

    await t.test('refuses new sessions, and keeps every one that was not exported', async (t) => {
      t.match(await fill(), { ...full, text: /Export them.*delete them.*--store-total-mib/ });
      const submitted = gateway.worker.submissions.length;
      await untilRefused(() => call(`/sessions/${randomUUID().slice(0, 8)}`, {}, PATCH));
      t.match(await call(`/sessions/new${CHAT}`, hello), full);
      t.equal((await call('/sessions/new')).status, 404);
      t.equal(gateway.worker.submissions.length, submitted);
      t.same(await lost(), []);
    });

    await t.test("an open session goes on, and its responses stay while others' give way", async (t) => {
      for (const input of ['More', 'Again'])
        response = await ok(`/sessions/open${RESPONSES}`, {
          input,
          previous_response_id: response.id,
          max_output_tokens: 16,
        });
      t.equal(response.session.match, 'continued');
      t.equal((await call(`${RESPONSES}/${loose.id}`)).status, 404);
      t.equal((await ok(RESPONSES, { input: 'Hi' })).store, false);
      const submitted = gateway.worker.submissions.length;
      t.match(await call(RESPONSES, { input: 'Hi', store: true }), full);
      t.equal(gateway.worker.submissions.length, submitted);
    });

    await t.test('a look is no export, nor is a download that the client leaves unread', async (t) => {
      for (const path of [
        '/sessions/done',
        '/sessions/done/trajectories?peek=true',
        '/trajectories?prefix=done&peek=true',
      ])
        await ok(path);
      await gateway.send('/sessions/done/trajectories', undefined, { method: 'HEAD' });
      const socket = connect(new URL(gateway.url).port, '127.0.0.1');
      socket.write('GET /trajectories?prefix=done HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n');
      await once(socket, 'data');
      await once(socket.resetAndDestroy(), 'close');
      // The gateway has seen the reset by the time it has answered these.
      for (const _round of [1, 2]) await lost();
      t.match(await fill(), full);
      t.same(await lost(), []);
    });

    await t.test('an export lets a session go, unless it is written again', async (t) => {
      await ok('/trajectories?prefix=done');
      await ok('/sessions/open/trajectories');
      await ok('/sessions/open', { group: 'g' }, PATCH);
      await fill();
      t.same(await lost(), ['done']);
      await ok('/sessions/done', { reward: 1 }, PATCH);
      t.hasStrict(await ok('/sessions/done/trajectories'), { lost: true, reward: 1 });
      t.match(await call(`/sessions/done${CHAT}`, hello), refused(409, 'session_lost'), 'its pin is gone');
    });

    await t.test('once the headroom is spent too, an episode can still be closed and rewarded', async (t) => {
      const wordy = { ...hello, messages: [user('x'.repeat(3000))] };
      t.match(await untilRefused(() => call(`/sessions/open${CHAT}`, wordy)), full);
      const closed = await ok('/sessions/open', { reward: 0.5, closed: true }, PATCH);
      t.hasStrict(closed, { reward: 0.5, running: 0, lost: false, errors: [{ code: 'store_full' }] });
      await ok('/sessions/open', undefined, DELETE);
      await (await gateway.send('/trajectories')).text();
      await ok(`/sessions/new${CHAT}`, hello);
    });
  });

  await t.test('a full session', async (t) => {
    const gateway = await open(t, { storeRecordMib: 1 / 16, describe: { maxModelLen: 4096, maxLogprobs: 128 } });
    const { call, ok } = gateway;
    const tooLarge = refused(413, 'record_too_large');

    await t.test('keeps room for its reward, however many turns it refuses', async (t) => {
      const turn = () => call(`/sessions/s${CHAT}`, { ...hello, messages: [user('x'.repeat(3000))] });
      t.match(await untilRefused(turn), tooLarge);
      const submitted = gateway.worker.submissions.length;
      for (let count = 0; count < 60; count++) await turn();
      t.equal(gateway.worker.submissions.length, submitted);
      const metadata = { verdict: 'x'.repeat(30_000) };
      const closed = await ok('/sessions/s', { reward: 1, closed: true, metadata }, PATCH);
      t.hasStrict(closed, { reward: 1, closed: true, running: 0, turns: submitted });
      t.equal(closed.errors.at(-1).code, 'record_too_large');
    });

    await t.test('counts only its last settings', async (t) => {
      for (let step = 0; step < 10; step++) {
        await ok(
          '/sessions/m',
          { metadata: { step, text: 'x'.repeat(30_000) }, ...(step === 0 && { group: 7 }) },
          PATCH,
        );
        await ok(`/sessions/m${CHAT}`, hello);
      }
      t.hasStrict(await ok('/sessions/m'), { metadata: { step: 9 }, group: 7 });
    });

    await t.test('refuses a turn that cannot fit before it runs', async (t) => {
      const submitted = gateway.worker.submissions.length;
      const wide = { ...hello, n: 64, max_tokens: 509, logprobs: true, top_logprobs: 128 };
      t.match(await call(`/sessions/w${CHAT}`, wide), { ...tooLarge, text: /come to 4202304/ });
      t.match(await call(`/sessions/w${CHAT}`, { ...hello, max_tokens: 4000 }), {
        ...tooLarge,
        text: /--store-record-mib/,
      });
      t.equal(gateway.worker.submissions.length, submitted);
      await ok(`/sessions/w${CHAT}`, { messages: hello.messages });
    });

    await t.test('names a field or a parameter that it does not know', async (t) => {
      for (const [path, body, options] of [
        ['/sessions/x', { rewardd: 1 }, PATCH],
        ['/sessions/x', { sampling: { rewardd: 1 } }, PATCH],
        ['/sessions/x?rewardd=1', {}, PATCH],
        ...['/sessions', '/trajectories', '/sessions/m', '/sessions/m/trajectories'].map((url) => [`${url}?rewardd=1`]),
        ['/sessions?prefix=m&rewardd=1', undefined, DELETE],
        ['/sessions/m?rewardd=1', undefined, DELETE],
      ]) {
        t.match(await call(path, body, options), { status: 400, text: /rewardd/ }, path);
      }
      t.same([(await call('/sessions/x')).status, (await call('/sessions/m')).status], [404, 200]);
    });
  });

  await t.test('an expired session is lost, and runs no turn without its pin', async (t) => {
    const { call, ok } = await open(t, { storeTtl: 1.5 });
    await ok('/sessions/s', { sampling: { temperature: 0.5 } }, PATCH);
    await until(async () => (await ok('/sessions/s')).lost);
    t.match(await call(`/sessions/s${CHAT}`, hello), refused(409, 'session_lost'));
    await ok('/sessions/s', undefined, DELETE);
    await ok(`/sessions/s${CHAT}`, hello);
  });
}

t.jobs = 2;

t.test('memory', (t) => limits(t, () => ({})));

t.test('Redis', needsRedis, async (t) => {
  const redis = await startRedis();
  await limits(t, () => ({ redis: redis.url, redisPrefix: randomUUID(), redisTimeout: 30 })).finally(redis.stop);
});
