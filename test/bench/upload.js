/** An update by upload, with a disk each for the gateway and the worker, at one size and at ten times that. */
import { createHash } from 'node:crypto';
import { once } from 'node:events';
import { createReadStream, rmSync, statSync } from 'node:fs';
import { request } from 'node:http';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { httpClient } from '../support/http-client.js';
import { startGateway, startWorker, until } from '../support/processes.js';
import { shapedCheckpoint } from '../support/shaped-checkpoint.js';
import { UPLOADS } from '../support/uploads.js';
import { lifetimePeakMegabytes, residentMegabytes } from './process-usage.js';

/** With these, Qwen3-0.6B's shape has the bytes of SmolLM2-135M, and ten times as many. */
const LAYERS = [8, 85];
const VOCABULARY = 8192;
/** A process in a session of its own would not have this one's priority. */
const ATTACHED = { detached: false };

async function put(url, path) {
  const hash = createHash('sha256');
  for await (const chunk of createReadStream(path, { highWaterMark: 1 << 20 })) hash.update(chunk);
  const started = performance.now();
  const headers = { 'content-length': statSync(path).size };
  const call = request(`${url}?sha256=${hash.digest('hex')}`, { method: 'PUT', headers });
  createReadStream(path, { highWaterMark: 1 << 20 }).pipe(call);
  const [reply] = await once(call, 'response');
  const body = await text(reply);
  if (reply.statusCode !== 200) throw new Error(body);
  return (performance.now() - started) / 1000;
}

async function measure(layers) {
  const model = shapedCheckpoint('qwen3-0.6b', { config: { num_hidden_layers: layers, vocab_size: VOCABULARY } });
  const flags = ['--model', model, '--device', 'cpu', '--max-model-len', 64, '--kv-memory', '256MiB'];
  const worker = await startWorker(flags, ATTACHED);
  const gateway = await startGateway(['--worker', worker.address], ATTACHED);
  const client = httpClient(gateway.url);
  await until(() => client.ok('/health'));
  const before = residentMegabytes(gateway.child.pid);

  const file = join(model, 'model.safetensors');
  const upload = `${UPLOADS}/${(await client.ok(UPLOADS, {})).id}`;
  const seconds = await put(`${gateway.url}${upload}/model.safetensors`, file);
  const started = performance.now();
  await client.ok(`${upload}/commit`, {});
  const committed = (performance.now() - started) / 1000;
  const sent = gateway.logs.find(({ msg }) => msg === 'weights sent').ms / 1000;
  const figures = {
    'checkpoint, MB': statSync(file).size / 1e6,
    'upload, s': seconds,
    'to the worker, s': sent,
    'load and switch, s': committed - sent,
    'gateway before, MB': before,
    "gateway's peak, MB": lifetimePeakMegabytes(gateway.child.pid),
  };
  await Promise.all([gateway.stop('SIGINT'), worker.stop('SIGINT')]);
  rmSync(model, { recursive: true });
  return figures;
}

export async function uploadCost({ rounds }, results) {
  for (let round = 0; round < rounds; round++) {
    for (const layers of LAYERS) {
      results.add(`${layers} layers`, 'Tokenwire', await measure(layers));
    }
  }
}
