// What gateways make of a Redis that comes back with less than it had, or with everything.
import assert from 'node:assert/strict';
import fc from 'fast-check';
import { pino } from 'pino';
import t from 'tap';
import { openStore } from '#gateway/resources/store/open-store.js';
import { Witness } from '#gateway/resources/store/witness.js';
import { until } from '../../../support/processes.js';
import { needsRedis, startRedis } from '../../../support/redis.js';

// Most of these wait for witnesses that never come.
t.jobs = 16;

const write = (store, name, options) => store.append(`session:${name}`, new Map([['turns', '']]), options);

/** Those of the one-letter sessions that are lost. */
async function lostOf(store, names) {
  const views = await until(() => Promise.all([...names].map((name) => store.inspect(`session:${name}`, []))));
  return [...names].filter((_, at) => views[at].lost).join('');
}

/** `play` gets Redis, and `open()` for a gateway's store that has joined it. */
function scenario(name, config, play) {
  t.test(name, needsRedis, async (t) => {
    const redis = await startRedis({ config });
    const open = async (url = redis.url) => {
      const store = openStore({ redis: url, redisTimeout: 30 }, pino({ level: 'silent' }));
      t.teardown(() => store.close());
      await lostOf(store, 'z');
      return store;
    };
    t.teardown(redis.stop);
    await play(t, redis, open);
  });
}

/** The snapshot has all of a, and part of b. c begins after it, and d is deleted after it. */
async function outgrowSnapshot(redis, store) {
  for (const name of 'abd') await write(store, name);
  await redis.call('SAVE');
  for (const name of 'bbc') await write(store, name);
  await store.delete('session:d');
}

scenario(
  'a gateway that outlives Redis names what another one wrote, and spares the rest',
  [],
  async (t, redis, open) => {
    const [writer, bystander] = await Promise.all([open(), open()]);
    await outgrowSnapshot(redis, writer);
    await redis.stop();
    await writer.close();
    await redis.restart();
    await lostOf(bystander, 'z');
    const newcomer = await open();
    t.equal(await lostOf(newcomer, 'abcde'), 'bcd');
    await t.rejects(write(newcomer, 'c', { intact: true }), { code: 'session_lost' });
    t.equal(await write(newcomer, 'e', { intact: true, follows: true }), true);
    await newcomer.delete('session:b');
    await write(newcomer, 'b');
    await redis.call('CLIENT', 'KILL', 'TYPE', 'normal');
    t.equal(await lostOf(bystander, 'abcde'), 'cd', 'a deletion frees the ID for good');

    await redis.restart();
    t.equal(await lostOf(bystander, 'bcde'), 'bcde', 'the same snapshot again');
  },
);

scenario('with no witness, every earlier session is lost, and later ones are not', [], async (t, redis, open) => {
  const writer = await open();
  await outgrowSnapshot(redis, writer);
  await writer.close();
  await redis.restart();
  const store = await open();
  await write(store, 'b');
  await write(store, 'c', { follows: true });
  await write(store, 'e', { intact: true });
  await write(store, 'e', { intact: true, follows: true });
  t.equal(await lostOf(store, 'abcde'), 'abcd');
});

scenario('a gateway that came after the snapshot cannot speak for it', [], async (t, redis, open) => {
  const writer = await open();
  await outgrowSnapshot(redis, writer);
  await writer.close();
  const late = await open();
  await redis.restart();
  t.equal(await lostOf(late, 'abd'), 'abd');
});

scenario('nor can one that may not listen', ['user app on >secret ~* +@all resetchannels'], async (t, redis, open) => {
  const store = await open(redis.url.replace('//', '//app:secret@'));
  await outgrowSnapshot(redis, store);
  await redis.restart();
  t.equal(await lostOf(store, 'abcde'), 'abcd');
});

scenario('a Redis that restarts empty, or is flushed', [], async (t, redis, open) => {
  const store = await open();
  for (const name of 'ab') await write(store, name);
  await store.delete('session:b');
  await redis.restart();
  t.equal(await lostOf(store, 'abc'), 'a');
  await write(store, 'c', { intact: true, follows: true });
  await redis.call('FLUSHALL');
  t.equal(await lostOf(store, 'abcd'), 'ac');
});

scenario('a witness shows that a last snapshot has everything', [], async (t, redis, open) => {
  const store = await open();
  for (const name of 'ab') {
    await write(store, name);
    await redis.call('SAVE');
    await redis.restart();
    t.equal(await lostOf(store, 'ab'), '');
  }
});

for (const [name, fsync, leaves, lost] of [
  ['a file that is synced on each write needs no witness', 'always', false, ''],
  ['one that is synced each second does', 'everysec', false, 'a'],
  ['unless the last gateway left first', 'everysec', true, ''],
]) {
  scenario(name, ['appendonly yes', `appendfsync ${fsync}`], async (t, redis, open) => {
    const store = await open();
    await write(store, 'a');
    if (leaves) await store.close();
    await redis.shutDown();
    await store.close();
    await redis.restart();
    t.equal(await lostOf(await open(), 'a'), lost);
  });
}

t.test('a witness that calls its testimony complete has named every record that lost a write', async (t) => {
  const writes = fc.array(fc.record({ record: fc.constantFrom(...'abcdef'), heard: fc.nat(9) }), { maxLength: 12 });
  let complete = 0;
  const property = fc.property(writes, fc.nat(12), (writes, kept) => {
    const witness = new Witness();
    witness.testify('old', 0, new Map());
    witness.catchUp(0, true);
    for (const [at, { record, heard }] of writes.entries()) if (heard) witness.hear(`old ${at + 1} write ${record}`);
    // A connection that broke has been made again.
    witness.catchUp(writes.length, true);
    const testimony = witness.testify('new', kept + 1, new Map([['old', kept]]));
    const gone = writes.slice(kept);
    assert.equal(testimony.complete, kept <= writes.length && gone.every(({ heard }) => heard));
    const named = new Set(gone.flatMap(({ record, heard }) => (heard ? record : [])));
    assert.deepEqual(new Set(testimony.missing.map(({ record }) => record)), named);
    complete += Number(testimony.complete && named.size > 0);
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
  t.ok(complete > 20);
});
