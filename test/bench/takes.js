/** What a take and a listing cost as the store fills: `node test/bench/takes.js`. The sessions have no turns, and there is no HTTP. */
import { pino } from 'pino';
import { Listings } from '#gateway/conversations/groups/listings.js';
import { Takes } from '#gateway/conversations/groups/takes.js';
import { sessionKey } from '#gateway/conversations/sessions/session-format.js';
import { writeSettings } from '#gateway/conversations/sessions/session-state.js';
import { Sessions } from '#gateway/conversations/sessions/sessions.js';
import { openStore } from '#gateway/resources/store/open-store.js';
import { TextThreads } from '#gateway/resources/text/threads.js';
import { startRedis } from '../support/redis.js';
import { median } from './results.js';

const GROUP_SIZE = 8;
const request = { prefix: 'run/', groupSize: GROUP_SIZE, groups: 8, leaseMs: 60_000, waits: () => false };
const ages = () => async () => 0;

/** The milliseconds of the first call, and the median of the later ones. */
async function timed(call) {
  const times = [];
  while (times.length < 10) {
    const start = performance.now();
    await call();
    times.push(performance.now() - start);
  }
  return [times[0], median(times.slice(1))].map((ms) => Number(ms.toFixed(1)));
}

async function measure(name, options) {
  const store = openStore(options, pino({ level: 'error' }));
  const sessions = new Sessions(store, new TextThreads(), async () => {});
  let made = 0;
  const finishOne = () => {
    const settings = { group: Math.floor(made / GROUP_SIZE), reward: made % 2, closed: true };
    return writeSettings(store, sessionKey(`run/${String(made++).padStart(6, '0')}`), settings);
  };
  for (const count of [1000, 10_000, 100_000]) {
    while (made < count) await Promise.all(Array.from({ length: 200 }, finishOne));
    const takes = new Takes(store, sessions, ages);
    const take = await timed(async () => {
      const taken = await takes.take(request);
      if (taken.groups.length < request.groups) throw new Error('The take came up short');
      for await (const _ of takes.lines(taken));
      await takes.release(taken);
    });
    const listings = new Listings(store, sessions, ages);
    const groups = await timed(() => listings.groups({ prefix: 'run/', by: 'name', order: '-updated', limit: 100 }));
    console.log(JSON.stringify({ store: name, sessions: count, take, groups }));
  }
  await store.close();
}

await measure('memory', {});
const redis = await startRedis();
await measure('redis', { redis: redis.url });
await redis.stop();
