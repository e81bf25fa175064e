// `node test/release/record.js COMMIT FOLDER` has the release that is built in FOLDER write fixtures/COMMIT. Fixtures
// that have been committed never change.
import { mkdirSync, writeFileSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { gzipSync } from 'node:zlib';
import { Redis } from 'ioredis';
import { CHAT, httpClient, RESPONSES, user } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { startRedis } from '../support/redis.js';
import { tinyAdapter } from '../support/tiny-adapter.js';
import { FIXTURES, fixtureModel } from './release.js';
import { surfaceOf } from './surface.js';

const [commit, build] = process.argv.slice(2);
const folder = join(FIXTURES, commit);
mkdirSync(folder);
const [redis, model, updated] = [await startRedis(), fixtureModel(1), fixtureModel(2)];
const adapter = tinyAdapter(model, { rank: 2, gain: 1 }).folder;
const server = await startServe(
  [
    ...['--model', model, '--served-model-name', 'tiny', '--enable-lora', '--redis', redis.url],
    ...['--weights-root', updated, '--weights-root', adapter, '--checkpoint-dir', join(folder, 'checkpoints')],
  ],
  { main: resolve(build, 'dist/cli/main.js') },
);
const client = httpClient(server.url);
const store = new Redis(redis.url);
const patch = (id, fields) => client.ok(`/sessions/${id}`, fields, { method: 'PATCH' });
const settings = { max_tokens: 6, seed: 7, return_token_ids: true };
const hello = { ...settings, messages: [user('Hi')] };

await client.ok('/update_weights', { weight_dir: updated, weight_version: '42' });
await client.ok('/v1/load_lora_adapter', { lora_name: 'policy', lora_path: adapter, weight_version: '5' });
await client.ok('/v1/load_lora_adapter', { lora_name: 'gone', lora_path: adapter, weight_version: '8' });
await client.ok('/v1/unload_lora_adapter', { lora_name: 'gone' });

const { choices } = await client.ok(`/sessions/old${CHAT}`, { ...hello, n: 2 });
const second = { ...settings, messages: [user('Hi'), choices[1].message, user('Go')] };
const turn = await client.ok(`/sessions/old${CHAT}`, second, { headers: { 'idempotency-key': 'second' } });

await patch('pinned', { sampling: { temperature: 0.5, top_k: 20 }, model: 'policy', group: 3, reward: 0.25 });
const pinned = await client.ok(`/sessions/pinned${CHAT}`, { ...hello, temperature: 0 });

await patch('closed', { group: 'prompt/é', metadata: { step: 1 } });
await client.ok('/sessions/closed/v1/messages', { model: 'tiny', max_tokens: 4, messages: [user('Hi')] });
await client.call(`/sessions/closed${CHAT}`, { ...hello, messages: [user('Hi '.repeat(2000))] });
await patch('closed', { reward: 0, metadata: { step: 2, tags: ['a'] } });
await patch('closed', { reward: -1.5, closed: true });

// Redis itself evicts this one, and a turn comes after that.
await client.ok(`/sessions/evicted${CHAT}`, hello);
await store.del('tokenwire:v1:record:"session:evicted"');
await client.ok(`/sessions/evicted${CHAT}`, hello);

const earlier = await client.ok(RESPONSES, { ...settings, input: 'Hi' });
const response = await client.ok(RESPONSES, { ...settings, input: 'Go', previous_response_id: earlier.id });
await client.ok('/pause_generation', { mode: 'wait' });
await client.ok('/sleep', {});

const replies = {};
const sessions = ['old', 'pinned', 'closed', 'evicted'].flatMap((id) => [
  `/sessions/${id}`,
  `/sessions/${id}/trajectories`,
]);
const responses = [earlier, response].map(({ id }) => `${RESPONSES}/${id}`);
for (const path of ['/sessions', ...sessions, ...responses, '/is_sleeping']) replies[path] = await client.ok(path);

const readers = {
  hash: (key) => store.hgetall(key),
  string: (key) => store.get(key),
  zset: (key) => store.zrange(key, 0, -1, 'WITHSCORES'),
};
const keys = {};
for (const key of (await store.keys('*')).sort()) keys[key] = await readers[await store.type(key)](key);
const recorded = { recordedAt: Date.now(), keys, replies, second, turn, pinned, response };
writeFileSync(join(folder, 'recorded.json'), JSON.stringify(recorded));
writeFileSync(join(folder, 'surface.json.gz'), gzipSync(JSON.stringify(await surfaceOf(build, client))));
process.exit(0);
