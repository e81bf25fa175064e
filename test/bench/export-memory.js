/** The gateway's memory while it exports sessions whose leaves repeat much, under a heap of 512 MB. */
import { httpClient } from '../support/http-client.js';
import { startRedis } from '../support/redis.js';
import { playDeep, playWide } from '../support/wide-sessions.js';
import { beside, startScripted, timedCall } from './bystander.js';

const wide = (turns) => async (client) => {
  // A request's prompt tokens times `n` have a limit, so a larger export takes more requests.
  for (let turn = 0; turn < turns; turn++) await playWide(client, 's', { promptTokens: 16_000, n: 1024 });
};

/** An export grows with the square of a session's depth, so the second of each pair is ten times the first. */
const SESSIONS = {
  'a prompt of 16,000 tokens with n of 1,024': wide(1),
  'ten such turns': wide(10),
  '200 turns with n of 8': (client) => playDeep(client, 's', { turns: 200, n: 8 }),
  '632 such turns': (client) => playDeep(client, 's', { turns: 632, n: 8 }),
};

const COPY_THOUSAND = `
local original = 'tokenwire:v1:record:"session:s"'
local deadline = redis.call('ZSCORE', 'tokenwire:v1:deadlines', original)
local size = redis.call('HGET', 'tokenwire:v1:sizes', original)
for number = ARGV[1], ARGV[1] + 999 do
  local copy = 'tokenwire:v1:record:"session:step/' .. number .. '"'
  redis.call('COPY', original, copy)
  redis.call('HSET', 'tokenwire:v1:sizes', copy, size)
  redis.call('ZADD', 'tokenwire:v1:deadlines', deadline, copy)
  redis.call('ZADD', 'tokenwire:v1:names', 0, copy)
end`;

export async function exportMemory({ model, rounds }, results) {
  process.env.NODE_OPTIONS = '--max-old-space-size=512';
  for (const [name, play] of Object.entries(SESSIONS)) {
    const server = await startScripted(model);
    await play(httpClient(server.url));
    for (let round = 0; round < rounds; round++) {
      await beside(server, results, `the export of ${name}`, () => timedCall(`${server.url}/sessions/s/trajectories`));
      await beside(server, results, `the listing of ${name}`, () => timedCall(`${server.url}/sessions/s`));
    }
    await server.stop();
  }
  await manySessions(model, results);
}

/** Copies of one session of ten turns, made in Redis, since playing them all would take hours. */
async function manySessions(model, results) {
  const redis = await startRedis();
  const server = await startScripted(model, '--redis', redis.url, '--store-total-mib', 16_384);
  await playDeep(httpClient(server.url), 's', { turns: 10, n: 1 });
  let made = 0;
  for (const count of [10_000, 100_000]) {
    for (; made < count; made += 1000) await redis.call('EVAL', COPY_THOUSAND, 0, made);
    await beside(server, results, `the export of ${count} sessions`, () =>
      timedCall(`${server.url}/trajectories?prefix=step/`),
    );
  }
  await server.stop();
  await redis.stop();
}
