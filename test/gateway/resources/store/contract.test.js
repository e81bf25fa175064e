import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import fc from 'fast-check';
import { pino } from 'pino';
import t from 'tap';
import { openStore } from '#gateway/resources/store/open-store.js';
import { until } from '../../../support/processes.js';
import { needsRedis, startRedis } from '../../../support/redis.js';

const KIB = 1 / 1024;
const items = (object) => new Map(Object.entries(object));
const full = { status: 507, code: 'store_full' };
const text = (bytes) => items({ list: 'x'.repeat(bytes) });
const markExported = async (store, key) => store.setExported(key, (await store.inspect(key, [])).stamp, true);

async function contract(t, baseOptions) {
  const open = (options) => {
    const store = openStore({ ...baseOptions, redisPrefix: randomUUID(), ...options }, pino({ level: 'silent' }));
    t.teardown(() => store.close());
    return store;
  };

  await t.test('lists keep their order, and go with their record', async (t) => {
    const store = open();
    t.equal(await store.append('a', items({ turns: '1', index: '' })), true);
    await store.append('a', items({ turns: 'ñ🦊\0' }));
    await store.append('b', items({ turns: '3' }));
    const before = await store.read('a', ['index', 'none', 'turns']);
    await store.append('a', items({ turns: 'later' }));
    t.strictSame(before, [[''], [], ['1', 'ñ🦊\0']]);
    t.strictSame([await store.delete('a'), await store.delete('a')], [true, false]);
    t.strictSame(await store.read('a', ['turns', 'index']), [[], []]);
    t.strictSame(await store.read('b', ['turns']), [['3']]);
    t.strictSame(await store.read('b', []), []);
  });

  await t.test('of racing conditional writes, one wins', async (t) => {
    const store = open();
    const race = async (write) => (await Promise.all(['x', 'y', 'z'].map(write))).filter(Boolean).length;
    t.equal(await race((item) => store.append('a', items({ claim: item, log: item }), { unless: 'claim' })), 1);
    t.equal((await store.read('a', ['log']))[0].length, 1);
    t.equal(await race((value) => store.swapRegister('r', undefined, value)), 1);
  });

  await t.test('an unset register is not an empty one', async (t) => {
    const store = open();
    t.equal(await store.getRegister('r'), undefined);
    t.equal(await store.swapRegister('r', '', 'x'), false);
    t.equal(await store.swapRegister('r', undefined, ''), true);
    t.equal(await store.swapRegister('r', undefined, 'x'), false);
    t.equal(await store.swapRegister('r', '', 'x'), true);
    t.equal(await store.getRegister('r'), 'x');
  });

  await t.test('any sequence of calls, with awkward names, matches a plain model', async (t) => {
    const store = open();
    const name = fc.constantFrom('', 'a', 'a0', 'a"', '"a"0', 'total', '__proto__', '*', '\r\n', '\ud800', '\ud801');
    const maybe = fc.option(name, { nil: undefined, freq: 2 });
    const call = fc.record({ key: name, list: name, item: fc.string(), requires: maybe, unless: maybe });
    const property = fc.asyncProperty(fc.array(call, { minLength: 30, maxLength: 60 }), async (calls) => {
      const log = [];
      const expected = (key, list) => log.filter((c) => c.key === key && c.list === list).map((c) => c.item);
      for (const { key, list, item, requires, unless } of calls) {
        const allowed = (requires === undefined || expected(key, requires).length > 0) && !expected(key, unless).length;
        assert.equal(await store.append(key, new Map([[list, item]]), { requires, unless }), allowed);
        if (allowed) log.push({ key, list, item });
      }
      for (const { key, list } of calls) assert.deepEqual(await store.read(key, [list]), [expected(key, list)]);
      for (const key of new Set(calls.map((c) => c.key))) {
        assert.equal(
          await store.delete(key),
          log.some((c) => c.key === key),
        );
      }
    });
    await t.resolves(fc.assert(property, { seed: 1, numRuns: 20 }));
  });

  await t.test('a call may name many lists', async (t) => {
    const store = open();
    const names = Array.from({ length: 10_000 }, (_, index) => `${index}`);
    await store.append('a', new Map(names.map((name) => [name, name])));
    t.equal((await store.read('a', names)).join(), names.join());
  });

  await t.test('an append past the record limit is refused whole', async (t) => {
    const store = open({ storeRecordMib: 10 * KIB });
    await store.append('a', items({ big: 'x'.repeat(6000) }));
    await t.rejects(store.append('a', items({ small: '1', big: 'é'.repeat(3000) })), { status: 413 });
    await t.rejects(store.append('b', items({ big: 'x'.repeat(11_000) })), { status: 413, message: /10240 bytes/ });
    t.same(
      (await store.read('a', ['small', 'big'])).map((list) => list.length),
      [0, 1],
    );
    t.equal(await store.delete('b'), false);
  });

  await t.test('unlisted records are evicted whole, oldest first, and registers never', async (t) => {
    const store = open({ storeTotalMib: 130 * KIB });
    const write = (key, bytes) => store.append(key, items({ one: 'x'.repeat(10 * bytes), two: '' }));
    const kept = async () => {
      const lists = await Promise.all([...'abcde'].map((key) => store.read(key, ['one', 'two'])));
      return lists.map(([one, two]) => `${one.length}${two.length}`).join(' ');
    };
    await store.swapRegister('r', undefined, 'kept');
    for (const key of 'abc') await write(key, 3000);
    await write('a', 1);
    await store.read('b', ['one']);
    await write('d', 3000);
    t.equal(await kept(), '22 00 11 11 00');
    await store.delete('d');
    await write('e', 3000);
    t.equal(await kept(), '22 00 11 00 11', 'deleting frees room');
    await write('c', 8000);
    t.equal(await kept(), '00 00 22 00 00', 'the record that grows stays');
    t.equal(await store.getRegister('r'), 'kept');
  });

  await t.test('a prefix lists its keys, whatever characters they have', async (t) => {
    const store = open();
    const names = ['', 'a', 'a"', 'a\\', 'a\\"', 'a*', 'a[b]', 'aé', 'a🦊', 'a\uffff', 'a\n', 'ab', 'b'].map(
      (name) => `session:${name}`,
    );
    for (const key of [...names, 'other']) await store.append(key, items({ list: '' }));
    for (const prefix of names) {
      const found = [];
      for (
        let page = await store.keys(prefix, undefined, 3);
        page.length > 0;
        page = await store.keys(prefix, page.at(-1), 3)
      )
        found.push(...page);
      t.same(found.sort(), names.filter((name) => name.startsWith(prefix)).sort());
    }
  });

  await t.test(
    'a listed record is evicted only if exported since its last write, and is lost until deleted',
    async (t) => {
      const store = open({ storeTotalMib: 130 * KIB });
      const write = (name, options) => store.append(`session:${name}`, text(30_000), options);
      const lost = async () =>
        (await Promise.all([...'abcd'].map((name) => store.inspect(`session:${name}`, []))))
          .map(({ lost }) => +lost)
          .join('');
      for (const name of 'abc') await write(name);
      await t.rejects(write('d'), { ...full, message: /Export them.*delete them.*--store-total-mib/ });
      await t.rejects(store.append('response', text(30_000)), full, 'nor for a response');

      const { stamp } = await store.inspect('session:a', []);
      await store.setExported('session:a', stamp, true);
      await store.append('session:a', text(1));
      await store.setExported('session:a', stamp, true);
      await markExported(store, 'session:c');
      await store.setExported('session:c', (await store.inspect('session:c', [])).stamp, false);
      await t.rejects(write('d'), full, 'a write, before the mark or after it, and a revocation each undo it');
      t.equal(await lost(), '0000');

      await markExported(store, 'session:b');
      await write('d');
      t.equal(await lost(), '0100');
      await t.rejects(write('b', { intact: true }), { status: 409, code: 'session_lost' });
      await store.append('session:b', text(1));
      t.equal(await lost(), '0100');
      t.equal((await store.keys('session:', undefined, 9)).length, 4);
      t.same([await store.delete('session:b'), await lost()], [true, '0000']);
      t.same(await store.keys('session:', undefined, 9), ['session:a', 'session:c', 'session:d']);
    },
  );

  await t.test('the last quarter is for records that have begun, and an admitted write always fits', async (t) => {
    const store = open({ storeTotalMib: 100 * KIB, storeRecordMib: 60 * KIB });
    for (const key of ['session:a', 'session:b']) await store.append(key, text(35_000));
    await t.rejects(store.append('session:c', text(9000), { admitted: true }), full);
    await store.append('session:a', text(25_000));
    await t.rejects(store.checkRoom('session:c', 1), full);
    await t.rejects(store.checkRoom('session:a', 5000), { status: 413 });
    await t.resolves(store.checkRoom('session:b', 5000));
    await t.rejects(store.append('session:b', text(9000)), full);
    t.equal(await store.append('session:a', text(9000), { admitted: true }), true);
    await t.rejects(store.checkRoom('session:b', 1), full);
  });

  await t.test('a replaced item gives its room back', async (t) => {
    const store = open({ storeTotalMib: 100 * KIB });
    for (const letter of 'abcdefgh') await store.append('a', items({ list: letter.repeat(30_000) }), { replace: true });
    await store.append('a', items({ list: 'é' }), { replace: true });
    // The key, the list's name and the item, and 64 bytes for each of the first two.
    t.hasStrict(await store.inspect('a', ['list']), { lists: [['é']], bytes: 64 + 1 + 64 + 4 + 2 });
    t.equal(await store.append('session:b', text(70_000)), true);
    t.same(await store.read('a', ['list']), [['é']]);
  });

  await t.test('exported records go before unlisted ones, and an owned record only with its owner', async (t) => {
    const store = open({ storeTotalMib: 100 * KIB });
    const kept = async () =>
      (await Promise.all(['owned', 'loose'].map((key) => store.read(key, ['list'])))).map(([list]) => list.length);
    t.equal(await store.append('owned', text(1), { owner: 'session:a' }), false);
    await store.append('loose', text(20_000));
    await store.append('session:a', text(1));
    await store.append('owned', text(40_000), { owner: 'session:a' });
    await markExported(store, 'session:a');
    await store.append('session:b', text(20_000));
    t.same(await kept(), [0, 1]);
    await store.append('owned', text(50_000), { owner: 'session:b' });
    await t.rejects(store.append('session:c', text(20_000)), full);
    t.equal((await kept())[0], 1);
    await store.delete('session:b');
    t.equal((await kept())[0], 0);
  });

  await t.test('a listed record that expires is lost, for one more lifetime', async (t) => {
    const store = open({ storeTtl: 1 });
    for (const key of ['session:a', 'session:b', 'session:c']) await store.append(key, text(1));
    await until(async () => (await store.inspect('session:c', [])).stamp === undefined);
    const [, , ...views] = await Promise.all([
      t.rejects(store.append('session:a', text(1), { intact: true }), { code: 'session_lost' }),
      store.append('session:b', text(1)),
      ...[...'abc'].map((name) => store.inspect(`session:${name}`, [])),
    ]);
    t.match(views, Array(3).fill({ lost: true }));
    await until(async () => (await store.keys('session:', undefined, 9)).length === 0);
    t.equal(await store.append('session:a', text(1), { intact: true }), true);
  });

  await t.test('a record expires after its last append, and then starts anew', async (t) => {
    const store = open({ storeTtl: 1, storeRecordMib: 100 * KIB });
    await store.swapRegister('r', undefined, 'kept');
    await store.append('busy', items({ first: '1' }));
    await store.append('idle', items({ list: 'x'.repeat(60_000) }));
    const expired = async () => {
      await store.append('busy', items({ later: '' }));
      return (await store.read('idle', ['list']))[0].length === 0;
    };
    await until(expired);
    t.same(await store.read('busy', ['first']), [['1']]);
    t.equal(await store.append('idle', items({ list: '' }), { requires: 'list' }), false);
    t.equal(await store.append('idle', items({ list: 'x'.repeat(60_000) })), true);
    t.equal(await store.getRegister('r'), 'kept');
  });
}

t.test('memory', (t) => contract(t, {}));

t.test('Redis', needsRedis, async (t) => {
  const redis = await startRedis();
  t.teardown(redis.stop);
  await contract(t, { redis: redis.url, redisTimeout: 30 });
});
