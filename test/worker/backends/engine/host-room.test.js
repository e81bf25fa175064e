// Too much of the host's memory is not refused but fatal, so snapshots and merged adapters must count before they take.
import t from 'tap';
import { FrozenShelf } from '#worker/backends/engine/frozen-shelf.js';
import { hostRoom } from '#worker/backends/engine/host-room.js';
import { LocalAdapters } from '#worker/backends/engine/local-adapters.js';

const GIB = 2 ** 30;
const weightBytes = 10 * GIB;
const cacheBytes = 5 * GIB;
const roomIn = (gibibytes, otherBytes) =>
  hostRoom({ freeBytes: gibibytes * GIB - process.memoryUsage.rss(), weightBytes, otherBytes });

t.test('a snapshot must leave room for an update and for the cache', async (t) => {
  const hold = (free) => {
    const model = { frozen: new Set(), weightBytes, copyWeights: () => 'copy', addFrozen: () => {} };
    return new FrozenShelf({ model, servingDigest: () => '', room: () => roomIn(free, cacheBytes) }).hold('');
  };
  // The serving weights, the snapshot, a staged update and the cache come to 35.
  await t.rejects(hold(34.5), /too little memory for a snapshot.*--kv-memory/);
  await t.resolves(hold(35.5));
});

t.test('an adapter has the room that the others leave, though they are asked for at once', async (t) => {
  const offered = [];
  const load = async (_, { room }) => {
    offered.push(Math.round(room / GIB));
    return { memory: { bytes: GIB }, merged: { memory: { bytes: 3 * GIB } } };
  };
  const adapters = new LocalAdapters({
    model: { adapters: { vacate() {} }, addMerged() {}, removeMerged() {} },
    loader: { load, free() {} },
    count: 4,
    base: () => 'base',
    room: () => roomIn(35, cacheBytes + adapters.bytes),
  });
  await Promise.all(['a', 'b', 'c'].map((digest) => adapters.shelf.stage(digest, 'folder')));
  adapters.rebase();
  await adapters.fetch('c');
  t.same(offered, [10, 6, 2, 10]);
});
