/** What one heavy request, or a burst of them, does to everyone else. The gateway runs in front of a scripted worker. */
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { connect } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { Agent, request } from 'undici';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { startGateway, until } from '../support/processes.js';
import { ALLOWED, REFUSED } from './heavy-cases.js';
import { withPeakMemory } from './process-usage.js';

/** Every call has a new connection. */
const dispatcher = new Agent({ headersTimeout: 0, bodyTimeout: 0, pipelining: 0 });

export async function startChild(...args) {
  const child = fork(new URL('bystander-process.js', import.meta.url), args);
  const [said] = await once(child, 'message');
  return { child, said, longest: () => child.send('') && once(child, 'message').then(([delays]) => delays) };
}

/** Resolves to the seconds until the whole reply has been read, and its size. */
export async function timedCall(url, body, expected = 200, method = body ? 'POST' : 'GET') {
  const start = performance.now();
  const reply = await request(url, { method, body, dispatcher });
  if (reply.statusCode !== expected)
    throw new Error(`${url} answered ${reply.statusCode}: ${(await reply.body.text()).slice(0, 300)}`);
  let bytes = 0;
  for await (const chunk of reply.body) bytes += chunk.length;
  return { seconds: (performance.now() - start) / 1000, bytes };
}

export async function startScripted(model, ...flags) {
  const worker = await startChild('worker', await resolveModel(model));
  const gateway = await startGateway([
    '--worker',
    worker.said,
    '--chat-template',
    'tools',
    '--log-level',
    'info',
    ...flags,
  ]);
  await until(() => timedCall(`${gateway.url}/health`));
  const bystander = await startChild('client', gateway.url);
  const stop = async () => {
    await Promise.all([worker, bystander].map(({ child }) => child.kill() && once(child, 'exit')));
    await gateway.stop();
  };
  return { url: gateway.url, port: gateway.port, pid: gateway.child.pid, bystander, stop };
}

/** Runs `work`, and records the delays beside it. */
export async function beside({ pid, bystander }, results, name, work) {
  await bystander.longest();
  const { seconds, bytes, peakMegabytes } = await withPeakMemory(pid, work());
  // What is freed after a request counts too.
  await sleep(200);
  const { stream, probe } = await bystander.longest();
  results.add(name, 'tokenwire', {
    "The stream's longest gap, ms": stream,
    "The probe's longest gap, ms": probe,
    Seconds: seconds,
    'Reply, MB': bytes / 1e6,
    'Peak memory, MB': peakMegabytes,
  });
}

export async function bystanderDelay({ model, rounds, only = '' }, results) {
  const refused = Object.entries(REFUSED).map(([name, make]) => [`refused: ${name}`, make]);
  const cases = [...Object.entries(ALLOWED), ...refused].filter(([name]) => name.match(only));
  for (let round = 0; round < rounds; round++) {
    let server;
    for (const [name, make] of cases) {
      const [path, body, status] = make();
      const bytes = body && Buffer.from(typeof body === 'string' ? body : JSON.stringify(body));
      // A new gateway, so that the memory is this case's own. A case without a body reads what the last one stored.
      if (body) {
        await server?.stop();
        server = await startScripted(model);
      }
      await beside(server, results, name, () => timedCall(server.url + path, bytes, status));
    }
    await server?.stop();
    if ('burst'.match(only)) await burst(model, results);
  }
}

/** Opens the connections as fast as it can, waits until every stream has begun, and aborts them all. */
async function burst(model, results) {
  const server = await startScripted(model);
  const body = JSON.stringify({ messages: [{ role: 'user', content: 'Hello' }], stream: true, max_tokens: 4000 });
  const text = `POST /v1/chat/completions HTTP/1.0\r\ncontent-length: ${body.length}\r\n\r\n${body}`;
  const prober = await startChild('prober', server.url);
  await server.bystander.longest();
  const sockets = Array.from({ length: 10_000 }, () => connect(server.port, '127.0.0.1'));
  const answered = sockets.map((socket) => once(socket, 'data'));
  const closed = Promise.all(sockets.map((socket) => once(socket.resume(), 'close')));
  await Promise.all(sockets.map((socket) => new Promise((resolve) => socket.write(text, resolve))));
  await Promise.all(answered);
  const probes = await prober.longest();
  prober.child.kill();
  const { stream } = await server.bystander.longest();
  const aborted = await timedCall(`${server.url}/abort_request`, '{"abort_all": true}');
  await closed;
  results.add('a burst of 10,000 streams', 'tokenwire', {
    "The stream's longest gap, ms": stream,
    '/ready, s': probes['/ready'],
    'A control call, s': Math.max(probes['/flush_cache'], aborted.seconds),
  });
  await server.stop();
}
