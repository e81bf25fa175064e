/** The servers under test. A contestant is `{name, start}`, and a server is `{name, url, model, pid, stop}`. */
import { availableParallelism } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { installVllm, vllmVariables } from '../engines/vllm.js';
import { freePort, startProcess, startServe } from '../support/processes.js';

export function contestants({ model, tokenwire = [{ name: 'tokenwire', value: '' }], peer = [], vllm = [] }) {
  if (vllm.length > 0) installVllm();
  return [
    ...(tokenwire || []).map(({ name, value }) => ({ name, start: () => startTokenwire(name, model, value) })),
    ...peer.map(({ name, value }) => ({ name, start: () => (URL.canParse(value) ? attach : startPeer)(name, value) })),
    ...vllm.map(({ name, value }) => ({ name, start: () => startVllm(name, model, value) })),
  ];
}

/** It gets the context that the peers get, and a cache that one round fills, as a server's is after its first minutes. */
async function startTokenwire(name, model, flags) {
  const { url, child, stop } = await startServe([
    '--model',
    model,
    '--max-model-len',
    2048,
    '--kv-memory',
    '2GiB',
    ...flags.split(' ').filter(Boolean),
  ]);
  return { name, url, model, pid: child.pid, stop };
}

/** It compiles the model, unless the flags say otherwise. */
async function startVllm(name, model, flags) {
  const variables = vllmVariables({ threads: availableParallelism(), compile: !flags.includes('--enforce-eager') });
  const command =
    'vllm serve "$MODEL" --host 127.0.0.1 --port $PORT --max-model-len 2048 --enable-prompt-tokens-details';
  return startPeer(name, `${command} ${flags}`, {
    ...variables,
    VLLM_CPU_KVCACHE_SPACE: '2',
    MODEL: await resolveModel(model),
  });
}

async function attach(name, address) {
  const { origin, hostname } = new URL(address);
  if (!/^(localhost|127(\.\d+){3}|\[::1\])$/.test(hostname)) throw new Error(`${address} is not a loopback address.`);
  return { name, url: origin, model: await servedModel(origin), stop() {} };
}

/** Runs a shell command that listens on $PORT, and waits until it is healthy and lists its model. */
export async function startPeer(name, command, variables) {
  const port = await freePort();
  const url = `http://127.0.0.1:${port}`;
  const { child, stop, output } = startProcess('sh', ['-c', command], { env: { ...variables, PORT: port } });
  while (child.exitCode === null && child.signalCode === null) {
    const model = await fetch(`${url}/health`)
      .then((reply) => reply.ok && servedModel(url))
      .catch(() => undefined);
    if (model) return { name, url, model, pid: child.pid, stop, signal: (kind) => process.kill(-child.pid, kind) };
    await sleep(50);
  }
  throw new Error(`${name} exited before it was ready:\n${output()}`);
}

async function servedModel(url) {
  const { data } = await (await fetch(`${url}/v1/models`)).json();
  return data[0].id;
}

/** Gives every entry its turn in each round. Odd rounds run backwards, so a machine that drifts favours nobody. */
export function* alternate(entries, rounds) {
  for (let round = 0; round < rounds; round++) yield* round % 2 ? entries.toReversed() : entries;
}
