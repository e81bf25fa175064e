import { execFileSync } from 'node:child_process';
import { request } from 'node:http';
import t from 'tap';
import { until } from '../support/processes.js';
import { scenario, sharedCluster, size } from './cluster.js';
import { eventsOf, loadOf, post, promptIds, send } from './traffic.js';

const STREAMS = size(2000, 200);
const ROUNDS = size(6, 4);
/** The short form ends while the heaps are still growing to their working size. */
const MOST_GROWTH = size(1.25, 1.5);

const residentMib = (nodes) =>
  Math.max(...nodes.map((node) => execFileSync('ps', ['-o', 'rss=', '-p', node.process.child.pid]) >> 10));

const body = (seed, max_tokens) => ({
  prompt: promptIds(seed, 20),
  max_tokens,
  ignore_eos: true,
  stream: true,
  return_token_ids: true,
});

/** A long, wordy stream whose socket is left to `onResponse`. */
function openRaw(url, seed, onResponse) {
  const call = request(`${url}/v1/completions`, { method: 'POST', agent: false }, onResponse);
  return call.on('error', () => {}).end(JSON.stringify({ ...body(seed, 256), logprobs: 20 }));
}

t.test('streams that are never read or are hung up cost no slot and no lasting memory', scenario, async (t) => {
  const { url, gateways, workers } = await sharedCluster();
  const times = (share, make) => Array.from({ length: STREAMS * share }, (_, seed) => make(seed));
  const loadIs = (count) => until(async () => (await loadOf(url)) === count, { timeout: 300_000, interval: 200 });
  const memory = { gateway: [], worker: [] };

  for (let round = 0; round < ROUNDS; round++) {
    // The pause makes sure that all are open at once.
    await post(url, '/pause?mode=keep');
    const unread = times(0.1, (seed) => openRaw(url, seed, (response) => response.pause()));
    const leaveQueued = times(0.05, (seed) => openRaw(url, seed));
    times(0.05, (seed) => openRaw(url, seed, (response) => response.once('data', () => response.destroy())));
    const read = times(0.8, (seed) => send(url, '/v1/completions', body(seed, 16)).then(eventsOf));
    await loadIs(STREAMS);
    for (const call of leaveQueued) call.destroy();
    await loadIs(STREAMS - leaveQueued.length);
    await post(url, '/resume');

    const lengths = (await Promise.all(read)).map(
      (events) => events.flatMap((event) => event.choices[0]?.token_ids ?? []).length,
    );
    t.same([...new Set(lengths)], [16]);
    await loadIs(0);
    memory.gateway.push(residentMib(gateways));
    memory.worker.push(residentMib(workers));
    for (const call of unread) call.destroy();
  }
  for (const [name, rounds] of Object.entries(memory)) {
    const earlier = Math.max(...rounds.slice(0, ROUNDS / 2));
    t.ok(rounds.at(-1) < MOST_GROWTH * earlier, `the largest ${name} after each round: ${rounds.join(', ')} MiB`);
  }
});
