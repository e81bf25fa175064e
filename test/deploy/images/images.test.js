// `npm run test:images`: builds both images on stand-ins for their bases, and runs them.
import { chmodSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { CHAT, httpClient, idsThrough, user } from '../../support/http-client.js';
import { freePort, until } from '../../support/processes.js';
import { needs } from '../../support/programs.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';
import { build, container } from './stand-ins.js';

const HOUR = 3_600_000;
t.setTimeout(HOUR);
const heavy = { ...needs('buildah', 'debootstrap'), timeout: HOUR };

const model = tinyCheckpoint();
chmodSync(model, 0o755);
for (const name of readdirSync(model)) chmodSync(join(model, name), 0o644);
const volume = ['--volume', `${model}:/models/tiny:ro`];

/** Starts a command of the image on loopback, and resolves to its port once it has logged `ready`. */
async function listening(image, args, ready) {
  const port = await freePort();
  const { output, child } = image.start([...args, '--host=127.0.0.1', `--port=${port}`], volume);
  await until(() => output().includes(ready) || child.exitCode !== null, { timeout: 600_000 });
  if (child.exitCode !== null) throw new Error(`${args[0]} has exited:\n${output()}`);
  return { port, output };
}

async function servesSession(t, port) {
  const url = `http://127.0.0.1:${port}`;
  await until(async () => (await fetch(`${url}/health`)).ok);
  const trainer = httpClient(url, 'admin');
  const { key } = await trainer.ok('/sessions/s', {}, { method: 'PATCH' });
  const request = { messages: [user('Hi')], max_tokens: 4, ignore_eos: true, return_token_ids: true };
  const reply = await httpClient(url, key).ok(`/sessions/s${CHAT}`, request);
  t.equal(reply.usage.completion_tokens, 4);
  t.same((await trainer.ok('/sessions/s/trajectories')).trajectories[0].token_ids, idsThrough(reply));
  t.match(await (await fetch(`${url}/ui`)).text(), /<html/);
}

t.test("the gateway's image serves a session as its own user, with the operators that it carries", heavy, async (t) => {
  const image = container(t, build('gateway'));
  t.equal(image.run('id', '-u'), '1000');
  t.equal(image.run('sh', '-c', 'command -v cc gcc; find /app -writable ! -type l | head -1'), '');
  const { port, output } = await listening(image, ['serve', '/models/tiny', '--admin-key=admin'], 'gateway ready');
  await servesSession(t, port);
  t.notMatch(output(), /typescript|"level":"?(warn|error|[45]0)/i);
});

t.test("the worker's image has all that CUDA needs but the driver, and serves on the CPU", heavy, async (t) => {
  const image = container(t, build('cuda-worker'));
  t.equal(image.run('id', '-u'), '1000');
  const linked = image.run('ldd', '/opt/ort/onnxruntime/capi/libonnxruntime_providers_cuda.so');
  t.match(linked, /libcublas\S* => \/opt\/ort/);
  t.same(linked.match(/\S+(?= => not found)/g)?.filter((name) => name !== 'libcuda.so.1') ?? [], []);

  const key = '--worker-key=worker';
  const worker = await listening(image, ['worker', '--model=/models/tiny', '--device=cpu', key], 'worker ready');
  const flags = ['gateway', `--worker=127.0.0.1:${worker.port}`, key, '--admin-key=admin'];
  await servesSession(t, (await listening(image, flags, 'gateway ready')).port);
});
