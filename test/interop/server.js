/** The server under test, and the comparison that the interop tests share. */
import OpenAI from 'openai';
import { pino } from 'pino';
import { startServe, startWorker } from '../support/processes.js';

export const SMOLLM2 = 'HuggingFaceTB/SmolLM2-135M-Instruct';

const workerFlags = (model) => ['--model', model, '--device', 'cpu', '--threads', 1];
const reach = (url) => ({ url, client: new OpenAI({ baseURL: `${url}/v1`, apiKey: 'none', maxRetries: 0 }) });

/** Serves a model in float32 until the test `t` ends. `client` is the official JavaScript client. */
export async function serve(t, model, ...flags) {
  const { url, stop } = await startServe([...workerFlags(model), ...flags]);
  t.teardown(() => stop());
  return reach(url);
}

/** The same with the gateway in this process, which loads it only once. It is for a file that serves many models. */
export async function serveFromHere(t, model) {
  const { startGateway } = await import('#gateway/gateway.js');
  const worker = await startWorker(workerFlags(model));
  const gateway = await startGateway({ port: 0, worker: [worker.address] }, pino({ level: 'error' }));
  t.teardown(() => gateway.close().then(() => worker.stop()));
  await gateway.modelLoaded;
  return reach(`http://127.0.0.1:${gateway.port}`);
}

/** Asserts that two lists of logprobs have the same length and differ nowhere by 1e-4. */
export function sameLogprobs(t, found, wanted, message) {
  const numbers = wanted.length > 0 && found.length === wanted.length && [...found, ...wanted].every(Number.isFinite);
  const gap = numbers ? Math.max(...found.map((value, i) => Math.abs(value - wanted[i]))) : Number.NaN;
  t.ok(gap < 1e-4, `${message} (largest gap ${gap.toExponential(1)})`, { found, wanted });
}
