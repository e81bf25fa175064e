// The parts of the bystander benchmark that must not share an event loop with the heavy client.
//   worker FOLDER    a scripted worker that is as fast as a large pool, and sends its address
//   client URL       one small stream and a probe. Each message is answered with their longest delays since the last.
//   prober URL       the same for /ready and a control call, each on a new connection.
import { setTimeout as sleep } from 'node:timers/promises';
import { Client, request } from 'undici';
import { startTokenwireWorker } from './scripted-workers.js';

const [role, target] = process.argv.slice(2);
process.on('disconnect', () => process.exit(0));

if (role === 'worker') process.send(await startTokenwireWorker(target, 10, { entriesPerStep: 20_000 }));
else if (role === 'prober') {
  const longest = { '/ready': 0, '/flush_cache': 0 };
  process.on('message', () => process.send(longest));
  process.send('ready');
  for (const path of Object.keys(longest)) void probe(path);
  async function probe(path) {
    for (;;) {
      const start = performance.now();
      await (await request(target + path, { reset: true })).body.dump();
      longest[path] = Math.max(longest[path], (performance.now() - start) / 1000);
      await sleep(50);
    }
  }
} else {
  let [heard, longest] = [
    { stream: performance.now(), probe: performance.now() },
    { stream: 0, probe: 0 },
  ];
  let events = 0;
  const hear = (kind) => {
    longest[kind] = Math.max(longest[kind], performance.now() - heard[kind]);
    heard[kind] = performance.now();
  };
  process.on('message', () => {
    for (const kind of Object.keys(heard)) hear(kind);
    process.send({ ...longest, events });
    longest = { stream: 0, probe: 0 };
    events = 0;
  });
  const [streaming, probing] = [new Client(target), new Client(target)];
  const body = JSON.stringify({ prompt: [5], max_tokens: 130_000, stream: true, rid: 'bystander' });
  const reply = await streaming.request({ path: '/v1/completions', method: 'POST', body });
  reply.body.on('data', () => {
    events++;
    hear('stream');
  });
  process.send('ready');
  for (;;) {
    await (await probing.request({ path: '/ready', method: 'GET' })).body.dump();
    hear('probe');
    await sleep(5);
  }
}
