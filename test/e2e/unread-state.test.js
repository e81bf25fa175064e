import t from 'tap';
import { COMPLETIONS, httpClient } from '../support/http-client.js';
import { startServe, until } from '../support/processes.js';
import { needsRedis, startRedis } from '../support/redis.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

t.test(
  'a pool that restarts while Redis is frozen waits for the state, and never serves its starting weights',
  needsRedis,
  async (t) => {
    const [redis, next] = [await startRedis(), tinyCheckpoint({ seed: 2 })];
    t.teardown(redis.stop);
    const flags = [
      '--model',
      tinyCheckpoint(),
      '--redis',
      redis.url,
      '--weights-root',
      next,
      '--checkpoint-dir',
      temporaryFolder(),
    ];
    const first = await startServe(flags);
    await httpClient(first.url).ok('/update_weights', { weight_dir: next, weight_version: '42' });
    await first.stop();

    redis.freeze();
    const second = await startServe(flags);
    t.teardown(() => second.stop());
    const client = httpClient(second.url);
    const waiting = client.ok(COMPLETIONS, { prompt: 'x', max_tokens: 1 });
    await until(async () => (await client.ok('/v1/loads')).loads[0].num_waiting_reqs === 1);
    for (const path of ['/ready', '/health'])
      t.match(await client.call(path), { status: 503, text: /not yet been read/ });
    redis.thaw();
    t.equal((await waiting).metadata.weight_version, '42');
    t.equal((await client.call('/ready')).status, 200);
  },
);
