/** Exporting and listing a training step's sessions on Redis, and the cost of a turn deep in a session. */
import { httpClient } from '../support/http-client.js';
import { startRedis } from '../support/redis.js';
import { beside, startScripted, timedCall } from './bystander.js';
import { median } from './results.js';

const TEXT = 'the cat sat on a mat and said good morning to one more dog in that city '.repeat(4);

/** Each turn adds about 70 tokens and samples 64. Resolves to each one's milliseconds. */
async function play(client, id, turns) {
  const [messages, times] = [[], []];
  while (times.length < turns) {
    messages.push({ role: 'user', content: TEXT });
    const start = performance.now();
    const { choices } = await client.ok(`/sessions/${encodeURIComponent(id)}/v1/chat/completions`, {
      messages,
      max_tokens: 64,
    });
    times.push(performance.now() - start);
    messages.push(choices[0].message);
  }
  return times;
}

export async function sessionCost({ model, rounds }, results) {
  const redis = await startRedis();
  const writer = await startScripted(model, '--redis', redis.url);
  const client = httpClient(writer.url);
  const depths = await play(client, 'deep', 500);
  for (const depth of [10, 50, 500])
    results.add(`turn ${depth} of a session`, 'tokenwire', { Milliseconds: median(depths.slice(depth - 7, depth)) });

  let made = 0;
  for (const count of [1000, 10_000]) {
    await Promise.all(
      Array.from({ length: 64 }, async () => {
        while (made < count) await play(client, `step/${String(made++).padStart(5, '0')}`, 10);
      }),
    );
    for (let round = 0; round < rounds; round++) {
      const server = await startScripted(model, '--redis', redis.url);
      await beside(server, results, `the export of ${count} sessions`, () =>
        timedCall(`${server.url}/trajectories?prefix=step/`),
      );
      const lists = [];
      while (lists.length < 9) lists.push((await timedCall(`${server.url}/sessions?prefix=step/001`)).seconds);
      results.add(`a list of 100 among ${count}`, 'tokenwire', { Milliseconds: 1000 * median(lists) });
      await server.stop();
    }
  }
  await writer.stop();
}
