/** Whether a gateway with default flags outlives each case under a cap on its memory, while a small stream goes on. */
import { once } from 'node:events';
import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { Agent, request } from 'undici';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { freePort, startProcess, until } from '../support/processes.js';
import { startChild } from './bystander.js';
import { memoryCap } from './memory-cap.js';
import { LARGEST, PRESSURES } from './memory-cases.js';
import { lifetimePeakMegabytes, residentMegabytes } from './process-usage.js';

const dispatcher = new Agent({ headersTimeout: 0, bodyTimeout: 0 });
/** Served, or refused with a reason. */
const isClear = (status) => status === 200 || (status >= 400 && status < 500) || status === 507;

async function post(url, given, { onReply, method = given ? 'POST' : 'GET', headers } = {}) {
  const ready = !given || typeof given === 'string' || Buffer.isBuffer(given) || given instanceof Readable;
  const body = ready ? given : JSON.stringify(given);
  const reply = await request(url, { method, body, headers, dispatcher });
  if (onReply && reply.statusCode === 200) onReply(await reply.body.json());
  else for await (const _ of reply.body);
  return reply.statusCode;
}

/** A gateway that `launcher` starts, with the bystander's stream running. */
async function startCapped([command, ...words], worker) {
  const port = await freePort();
  const url = `http://127.0.0.1:${port}`;
  const main = fileURLToPath(import.meta.resolve('#cli/main.js'));
  const gateway = startProcess(command, [
    ...words,
    process.execPath,
    main,
    'gateway',
    '--port',
    port,
    '--worker',
    worker,
    '--chat-template',
    'tools',
  ]);
  await until(async () => (await post(`${url}/health`)) === 200);
  return { ...gateway, url, port, pid: gateway.child.pid, bystander: await startChild('client', url) };
}

async function measure(server, run, settleSeconds) {
  const statuses = [await run((path, ...rest) => post(server.url + path, ...rest), server)].flat();
  if (!statuses.every(isClear)) throw new Error(`it answered ${[...new Set(statuses)]}`);
  await sleep(settleSeconds * 1000);
  const { child, longest } = server.bystander;
  const heard = async () => child.connected && (await Promise.race([longest(), once(child, 'exit')])).events;
  await heard();
  await sleep(2000);
  if (!(await heard())) throw new Error("the bystander's stream has stopped");
  const counts = [...new Set(statuses)].map(
    (status) => `${statuses.filter((each) => each === status).length} × ${status}`,
  );
  return { counts: counts.join(', '), peak: lifetimePeakMegabytes(server.pid), after: residentMegabytes(server.pid) };
}

export async function memoryUnderCap({ model, only = '', capMib, cgroup, settle }, results) {
  const bytes = capMib * 2 ** 20;
  const cap = cgroup ? memoryCap(bytes) : undefined;
  process.once('exit', () => cap?.remove());
  // What Node would choose in a container of that size.
  const launcher = cap?.launcher ?? ['env', `NODE_OPTIONS=--max-old-space-size=${capMib / 2}`];
  for (const [name, run] of Object.entries({ ...PRESSURES, ...LARGEST })) {
    if (!name.match(only)) continue;
    const worker = await startChild('worker', await resolveModel(model));
    const server = await startCapped(launcher, worker.said);
    try {
      const { counts, peak, after } = await measure(server, run, settle);
      results.add(name, counts, { 'Peak memory, MB': peak, [`Memory ${settle} s later, MB`]: after });
      if (!cap && peak * 1e6 > bytes) throw new Error('its peak is past the cap');
    } catch (error) {
      await sleep(500);
      const ending = server.child.signalCode ?? server.child.exitCode;
      results.remarks.push(`FAILED: ${name}: ${error.message}${ending ? `; the gateway ended with ${ending}` : ''}`);
      console.error(results.remarks.at(-1));
      process.exitCode = 1;
    }
    for (const { child } of [server.bystander, worker]) child.kill();
    await server.stop();
  }
}
