// `node test/release/record.js` has the release write fixtures/RELEASE. Fixtures that have been committed never change.
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import { CHAT, httpClient, RESPONSES, user } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { startRedis } from '../support/redis.js';
import { buildRelease, fixtureModel, RELEASE, ROOT } from './release.js';

const folder = join(ROOT, 'test/release/fixtures', RELEASE);
mkdirSync(join(folder, '..'), { recursive: true });
mkdirSync(folder);
const [redis, updated] = [await startRedis(), fixtureModel(2)];
const flags = ['--redis', redis.url, '--weights-root', updated, '--checkpoint-dir', join(folder, 'checkpoints')];
const server = await startServe(['--model', fixtureModel(1), '--served-model-name', 'tiny', ...flags], buildRelease());
const client = httpClient(server.url);

await client.ok('/update_weights', { weight_dir: updated, weight_version: '42' });
const settings = { max_tokens: 6, seed: 7, return_token_ids: true };
const first = { ...settings, messages: [user('Hi')], n: 2 };
const { choices } = await client.ok(`/sessions/old${CHAT}`, first);
const second = { ...settings, messages: [user('Hi'), choices[1].message, user('Go')] };
const turn = await client.ok(`/sessions/old${CHAT}`, second, { headers: { 'idempotency-key': 'second' } });
const earlier = await client.ok(RESPONSES, { ...settings, input: 'Hi' });
const response = await client.ok(RESPONSES, { ...settings, input: 'Go', previous_response_id: earlier.id });
await client.ok('/pause_generation', { mode: 'wait' });

const replies = {};
for (const path of ['/sessions/old', '/sessions/old/trajectories', `${RESPONSES}/${response.id}`]) {
  replies[path] = await client.ok(path);
}
const store = new Redis(redis.url);
const readers = {
  hash: (key) => store.hgetall(key),
  string: (key) => store.get(key),
  zset: (key) => store.zrange(key, 0, -1),
};
const keys = {};
for (const key of (await store.keys('*')).sort()) keys[key] = await readers[await store.type(key)](key);
writeFileSync(join(folder, 'recorded.json'), JSON.stringify({ keys, replies, second, turn, response }));
process.exit(0);
