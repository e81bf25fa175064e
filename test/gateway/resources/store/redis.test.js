import { once } from 'node:events';
import { copyFileSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { setImmediate } from 'node:timers/promises';
import { Redis } from 'ioredis';
import { pino } from 'pino';
import t from 'tap';
import { openStore } from '#gateway/resources/store/open-store.js';
import { selfSignedCertificate } from '../../../support/certificate.js';
import { until } from '../../../support/processes.js';
import { needs } from '../../../support/programs.js';
import { needsRedis, startRedis } from '../../../support/redis.js';

const unavailable = { status: 503, code: 'store_unavailable' };
const add = (store, item) => store.append('key', new Map([['list', item]]));
const list = async (store) => (await store.read('key', ['list']))[0];

/** A store with a `log()` of all that it has logged. */
function open(t, options) {
  let log = '';
  const logger = pino(
    {},
    {
      write: (line) => {
        log += line;
      },
    },
  );
  const store = openStore({ redisTimeout: 30, ...options }, logger);
  t.teardown(() => store.close());
  return Object.assign(store, { log: () => log });
}

async function start(t, options) {
  const redis = await startRedis(options);
  t.teardown(redis.stop);
  return redis;
}

function client(t, url) {
  const redis = new Redis(url).on('error', () => {});
  t.teardown(() => redis.disconnect());
  return redis;
}

t.test('bad flags are named without repeating the password', async (t) => {
  for (const redis of [
    'redis://:se/cret@h',
    'redis://u:1#secret@h',
    'redis://:secret%@h',
    'http://:secret@h',
    'redis://',
  ]) {
    t.throws(() => open(t, { redis }), { message: /^--redis must look like(?!.*cret)/ }, redis);
  }
  t.throws(() => open(t, { redis: 'redis://127.0.0.1', redisCa: 'ca.pem' }), /needs a rediss/);
  t.throws(() => open(t, { redisSentinel: ['127.0.0.1'] }), /needs --redis/);
});

t.test('gateways share a prefix, and pools with their own share nothing', needsRedis, async (t) => {
  const { url, port } = await start(t);
  const [one, two] = [open(t, { redis: url }), open(t, { redis: ` 127.0.0.1:${port}\n` })];
  await add(one, 'a');
  await one.swapRegister('fleet', undefined, '1');
  t.same([await list(two), await two.getRegister('fleet')], [['a'], '1']);
  for (const other of [open(t, { redis: url, redisPrefix: 'other' }), open(t, { redis: `${url}/1` })]) {
    t.same([await list(other), await other.getRegister('fleet')], [[], undefined]);
  }
  const keys = ['deadlines', 'history', 'layout', 'record:"key"', 'register:"fleet"', 'sizes', 'unlisted'].map(
    (name) => `tokenwire:v1:${name}`,
  );
  t.same((await client(t, url).keys('tokenwire:*')).sort(), keys);
});

t.test('expired records leave nothing behind', needsRedis, async (t) => {
  const { url } = await start(t);
  const [store, redis] = [open(t, { redis: url, storeTtl: 0.01 }), client(t, url)];
  await add(store, 'a');
  await until(async () => (await list(store)).length === 0);
  await store.append('next', new Map([['list', 'b']]));
  await store.delete('next');
  t.same((await redis.keys('*')).sort(), ['tokenwire:v1:history', 'tokenwire:v1:layout', 'tokenwire:v1:sizes']);
  t.same(await redis.hgetall('tokenwire:v1:sizes'), { total: '0' });
});

t.test('with Redis down, at start-up or later, calls fail and then recover', needsRedis, async (t) => {
  const redis = await start(t);
  await redis.stop();
  const store = open(t, { redis: redis.url });
  for (const round of ['at start-up', 'later']) {
    const calls = [
      add(store, 'lost'),
      list(store),
      store.delete('key'),
      store.getRegister('r'),
      store.swapRegister('r', undefined, ''),
    ];
    await Promise.all(calls.map((call) => t.rejects(call, unavailable, round)));
    await redis.restart();
    t.same(await until(() => list(store)), [], 'a refused call is not sent afterwards');
    t.equal(await add(store, 'a'), true);
    await redis.stop();
  }
  t.match(store.log(), /ECONNREFUSED.*redis unavailable.*\n.*redis connected/);
});

t.test('with Redis frozen, at start-up or later, calls fail and then recover', needsRedis, async (t) => {
  const redis = await start(t);
  redis.freeze();
  const store = open(t, { redis: redis.url, redisTimeout: 0.3 });
  for (const round of ['at start-up', 'later']) {
    await t.rejects(list(store), unavailable, round);
    await t.rejects(add(store, 'lost'), unavailable, round);
    redis.thaw();
    t.same(await until(() => list(store)), []);
    redis.freeze();
  }
});

t.test('a command whose reply is lost is not sent again', needsRedis, async (t) => {
  const redis = await start(t);
  let loseReply = false;
  const proxy = createServer((near) => {
    const far = connect(redis.port, '127.0.0.1');
    near.pipe(far);
    far.on('data', (reply) => (loseReply ? near.destroy() : near.write(reply)));
    for (const socket of [near, far]) socket.on('error', () => {});
  });
  await once(proxy.listen(0, '127.0.0.1').unref(), 'listening');
  const store = open(t, { redis: `redis://127.0.0.1:${proxy.address().port}` });
  await add(store, 'a');
  loseReply = true;
  await t.rejects(add(store, 'b'), unavailable);
  loseReply = false;
  t.same(await until(() => list(store)), ['a', 'b']);
});

t.test('a full Redis says so, logs no text, and still reads, deletes and swaps', needsRedis, async (t) => {
  const { url } = await start(t, { config: ['maxmemory-policy noeviction'] });
  const store = open(t, { redis: url });
  await add(store, 'a');
  await client(t, url).config('SET', 'maxmemory', 1);
  await t.rejects(add(store, 'private words'), { status: 507, code: 'store_full', message: /is full.*maxmemory/ });
  t.match(store.log(), /OOM/);
  t.notMatch(store.log(), /private words/);

  t.same(
    [await store.swapRegister('fleet', undefined, '1'), await store.swapRegister('fleet', '1', '2')],
    [true, true],
  );
  t.same([await store.getRegister('fleet'), await list(store)], ['2', ['a']]);
  t.same(await list(open(t, { redis: url })), ['a'], 'on a new gateway too');
  t.equal(await store.append('key', new Map([['reward', '1']]), { admitted: true }), true);
  t.same([await store.delete('key'), await store.delete('key'), await list(store)], [true, false, []]);
});

t.test('a database that Redis refuses is not replaced by database 0', needsRedis, async (t) => {
  const { url } = await start(t, { config: ['user app on >secret ~* +@all -select'] });
  const redis = client(t, url);
  const [absent, forbidden] = [`${url}/16`, `${url.replace('//', '//app:secret@')}/1`].map((redis) =>
    open(t, { redis }),
  );
  for (const store of [absent, forbidden]) {
    for (const _call of [1, 2]) await t.rejects(add(store, 'a'), { ...unavailable, message: /database number/ });
    t.notMatch(store.log(), /redis connected/);
  }
  await redis.acl('SETUSER', 'app', '+select');
  await until(() => add(forbidden, 'b'));
  t.same([await redis.dbsize(), await list(open(t, { redis: `${url}/1` }))], [0, ['b']]);
});

t.test('a stall of our own is no outage', needsRedis, async (t) => {
  const { url } = await start(t);
  const store = open(t, { redis: url, redisTimeout: 0.3 });
  await until(() => list(store));
  // From here the event loop comes to its timers before it reads a socket.
  await setImmediate();
  const adding = add(store, 'a');
  await new Promise(process.nextTick);
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 400);
  t.equal(await adding, true);
});

t.test('passwords', needsRedis, async (t) => {
  const password = 'se/cret@#%';
  const { url, port } = await start(t, {
    config: [`requirepass ${password}`, 'user app on >secret2 ~tokenwire:* +@all'],
  });
  const login = (credentials) => `redis://${credentials}@127.0.0.1:${port}`;
  await add(open(t, { redis: login(`:${encodeURIComponent(password)}`) }), 'a');
  await add(open(t, { redis: url, redisPassword: password }), 'b');
  t.same(await list(open(t, { redis: login('app:secret2') })), ['a', 'b']);
  for (const [redis, cause] of [
    [login(':secret3'), /WRONGPASS/],
    [url, /NOAUTH/],
  ]) {
    const store = open(t, { redis });
    await t.rejects(list(store), unavailable);
    t.match(store.log(), cause);
    t.notMatch(store.log(), /secret/);
  }
});

t.test('TLS, directly and through Sentinel', needs('redis-server', 'openssl'), async (t) => {
  const tls = selfSignedCertificate('IP:127.0.0.1');
  const { url, port } = await start(t, { tls });
  await add(open(t, { redis: url, redisCa: tls.cert }), 'a');
  const untrusting = open(t, { redis: url });
  await t.rejects(list(untrusting), unavailable);
  t.match(untrusting.log(), /self.signed/);

  const renewed = selfSignedCertificate('IP:127.0.0.1').cert;
  const renewing = open(t, { redis: url, redisCa: renewed });
  await t.rejects(list(renewing), unavailable);
  copyFileSync(tls.cert, renewed);
  t.same(await until(() => list(renewing)), ['a'], 'a renewed authority needs no restart');

  const config = ['tls-replication yes', `tls-ca-cert-file ${tls.cert}`, `sentinel monitor pool 127.0.0.1 ${port} 1`];
  const sentinel = await start(t, { tls, sentinel: true, config });
  const redisSentinel = [`127.0.0.1:${sentinel.port}`];
  t.same(await list(open(t, { redis: 'rediss://pool', redisCa: tls.cert, redisSentinel })), ['a']);
});

t.test('Sentinel leads to the new master after a failover', needsRedis, async (t) => {
  const shared = ['requirepass data', 'masterauth data', 'repl-diskless-sync-delay 0'];
  const master = await start(t, { config: shared });
  const replica = await start(t, { config: [...shared, `replicaof 127.0.0.1 ${master.port}`] });
  const onReplica = client(t, replica.url.replace('//', '//:data@'));
  const onMaster = open(t, { redis: master.url, redisPassword: 'data' });
  await add(onMaster, 'a');
  await onMaster.append('session:early', new Map([['list', 'a']]));
  await until(() => onReplica.exists('tokenwire:v1:record:"session:early"'));

  const config = [
    'requirepass watch',
    `sentinel monitor Pool 127.0.0.1 ${master.port} 1`,
    'sentinel auth-pass Pool data',
  ];
  const [gone, sentinel] = [await start(t), await start(t, { sentinel: true, config })];
  await gone.stop();
  const redisSentinel = [gone, sentinel].map(({ port }) => `127.0.0.1:${port}`);
  const store = open(t, { redis: 'redis://:data@Pool', redisSentinel, redisSentinelPassword: 'watch' });
  t.same(await list(store), ['a']);

  const operator = client(t, `redis://:watch@127.0.0.1:${sentinel.port}`);
  await until(async () => (await operator.call('sentinel', 'replicas', 'Pool')).length > 0);
  // From here the master's writes do not reach the replica.
  await onReplica.config('SET', 'masterauth', 'wrong');
  await onReplica.client('KILL', 'TYPE', 'master');
  await onMaster.append('session:late', new Map([['list', 'a']]));
  await until(() => operator.call('sentinel', 'failover', 'Pool'));
  await until(() => store.log().match(/redis connected/g).length > 1);
  await master.stop();
  await until(() => add(store, 'b'));
  t.same(await list(open(t, { redis: replica.url, redisPassword: 'data' })), ['a', 'b']);
  t.match(await Promise.all(['session:early', 'session:late'].map((key) => store.inspect(key, []))), [
    { lost: false },
    { lost: true },
  ]);
});

t.test('layout 1 is migrated once, and a newer layout is refused', needsRedis, async (t) => {
  const { url } = await start(t);
  const redis = client(t, url);
  const key = (name) => `tokenwire:v1:${name}`;
  const keys = [...Array.from({ length: 1500 }, (_, at) => `session:${at}`), 'response:r'];
  const old = redis
    .pipeline()
    .set(key('indexed'), 0)
    .hset(key('sizes'), 'total', 1000 * keys.length);
  for (const record of keys.map((name) => key(`record:"${name}"`))) {
    old.hset(record, '"list"', 1, '"list"0', 'a').hset(key('sizes'), record, 1000);
    for (const set of ['deadlines', 'expendable']) old.zadd(key(set), Date.now() + 3_600_000, record);
  }
  await old.exec();
  const stores = [0, 1].map(() => open(t, { redis: url, storeTotalMib: 1.5 }));
  for (const listed of await Promise.all(stores.map((store) => store.keys('session:', undefined, 2000))))
    t.equal(listed.length, 1500);
  t.equal(await redis.exists(key('indexed'), key('expendable')), 0);
  await t.rejects(add(stores[0], 'a'), { code: 'store_full' }, 'closed sessions count as not exported');
  t.same(await stores[0].read('response:r', ['list']), [[]]);
  t.hasStrict(await stores[0].inspect('session:0', ['list']), { lists: [['a']], lost: false });

  await redis.set(key('layout'), 3);
  await t.rejects(list(open(t, { redis: url })), { ...unavailable, message: /layout 3, from a newer release/ });
});
