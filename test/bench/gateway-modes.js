/** The benchmarks of the gateway alone, in front of a scripted worker. */
import { execFileSync } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { freePort, startGateway, until } from '../support/processes.js';
import { drive } from './client.js';
import { alternate, startPeer } from './contestants.js';
import { cpuSeconds } from './process-usage.js';
import { startSglangWorker, startTokenwireWorker } from './scripted-workers.js';

const WORDS = 'the cat sat on a mat and said good morning to one more dog in that city'.split(' ');

/** Each word is one token in common vocabularies. */
function chatBodies(count, words, fields) {
  return Array.from({ length: count }, () => {
    const content = Array.from({ length: words }, () => WORDS[randomInt(WORDS.length)]).join(' ');
    return { messages: [{ role: 'user', content }], ...fields };
  });
}

const chat = (server, bodies, settings) => drive(server, '/v1/chat/completions', bodies, settings);

async function startTokenwire(folder, stepMs, main) {
  const { url, child } = await startGateway(['--worker', await startTokenwireWorker(folder, stepMs)], { main });
  await until(async () => (await fetch(`${url}/health`)).ok);
  return { name: main ? 'baseline' : 'tokenwire', url, pid: child.pid, fields: { return_token_ids: true } };
}

async function startShepherd(folder, stepMs, environment) {
  const findPackage = 'import importlib.util as u; print(u.find_spec("smg_grpc_proto").submodule_search_locations[0])';
  const protos = execFileSync(join(environment, 'bin/python'), ['-c', findPackage], { encoding: 'utf8' }).trim();
  const worker = await startSglangWorker(folder, stepMs, join(protos, 'proto/sglang_scheduler.proto'));
  const quoted = (path) => `'${path.replaceAll("'", "'\\''")}'`;
  const server = await startPeer(
    'shepherd',
    `${quoted(join(environment, 'bin/smg'))} launch --host 127.0.0.1 --port $PORT --log-level warn ` +
      `--prometheus-host 127.0.0.1 --prometheus-port ${await freePort()} ` +
      `--worker-urls grpc://${worker} --model-path ${quoted(folder)} --policy round_robin`,
  );
  // It lists the model before its tokenizer has loaded.
  await until(() => chat(server, chatBodies(1, 1, { max_tokens: 1 })));
  return server;
}

export async function gatewayCpu({ model, rounds, shepherd, baseline }, results) {
  const stepMs = 20;
  const folder = await resolveModel(model);
  const servers = [await startTokenwire(folder, stepMs)];
  if (baseline) servers.push(await startTokenwire(folder, stepMs, baseline));
  if (shepherd) servers.push(await startShepherd(folder, stepMs, shepherd));

  const measure = async (server, stream, suffix = '') => {
    const before = cpuSeconds(server.pid);
    const { tokens } = await chat(server, chatBodies(256, 20, { max_tokens: 200, ...server.fields }), { stream });
    const cost = (1e6 * (cpuSeconds(server.pid) - before)) / tokens;
    results.add(`${stream ? '' : 'not '}streamed${suffix}`, server.name, { 'Gateway CPU per token, µs': cost });
  };
  const turns = [true, false].flatMap((stream) => servers.map((server) => [server, stream]));
  for (const [server, stream] of turns) await measure(server, stream, ', just started');
  const warmUp = async (server, stream, bursts) => {
    for (let burst = 0; burst < bursts; burst++) {
      await chat(server, chatBodies(256, 20, { max_tokens: 8, ...server.fields }), { stream });
    }
  };
  // V8 goes on compiling for about the first ten thousand requests, and drops some of that code while others run.
  for (const [server, stream] of alternate(turns, 4)) await warmUp(server, stream, 5);
  for (const [server, stream] of alternate(turns, rounds)) {
    await warmUp(server, stream, 10);
    await measure(server, stream);
  }
  results.compare(['tokenwire']);
}

export async function tokenizingDelay({ model, rounds }, results) {
  const stepMs = 5;
  const server = await startTokenwire(await resolveModel(model), stepMs);
  const turns = Object.entries({ 'a short prompt': 20, 'a 100k-token prompt': 100_000 });
  await chat(server, chatBodies(8, 20, { max_tokens: 100, ...server.fields }));

  for (const [neighbour, words] of alternate(turns, rounds)) {
    const intruder = chatBodies(1, words, { max_tokens: 1, ...server.fields });
    const [streams, { seconds }] = await Promise.all([
      chat(server, chatBodies(8, 20, { max_tokens: 600, ...server.fields })),
      sleep(200).then(() => chat(server, intruder)),
    ]);
    if (seconds + 0.2 > streams.seconds) throw new Error(`The streams ended before ${neighbour} was answered.`);
    const gaps = streams.arrivals.flatMap((times) => times.slice(1).map((time, index) => time - times[index]));
    results.add(`8 streams, a token every ${stepMs} ms`, `beside ${neighbour}`, {
      'Longest gap between tokens, ms': Math.max(...gaps),
      'Time to answer the prompt, ms': 1000 * seconds,
    });
  }
}
