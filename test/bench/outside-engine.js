/** What Tokenwire costs in front of a vLLM. One engine is driven in turns, by itself and through Tokenwire. */
import { cpSync, readFileSync, watch, writeFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { engineLaunch } from '#worker/backends/remote/engine-launch.js';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { untiedModel } from '../engines/untied-model.js';
import { installVllm, vllmVariables } from '../engines/vllm.js';
import { httpClient } from '../support/http-client.js';
import { freePort, startProcess, startServe, until } from '../support/processes.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { drive } from './client.js';
import { alternate } from './contestants.js';
import { cpuSeconds } from './process-usage.js';
import { completionBodies, WARM_UP, WORKLOADS } from './workloads.js';

const [OURS, ALONE] = ['through Tokenwire', 'vLLM alone'];

/** With the flags that `--engine vllm` would give it, but with no key, so that the benchmark can call it too. */
async function startVllm(model, { dtype, compile }) {
  const port = await freePort();
  const settings = { model, port, key: '', maxLogprobs: 20, maxModelLen: 2048, enforceEager: !compile };
  const { command, args, env } = engineLaunch('vllm', settings, ['--dtype', dtype]);
  const variables = vllmVariables({ threads: availableParallelism(), compile });
  const { child, output } = startProcess(command, args, { env: { ...variables, ...env } });
  const url = `http://127.0.0.1:${port}`;
  const ended = () => (child.exitCode ?? child.signalCode) !== null;
  await until(async () => ended() || (await fetch(`${url}/health`)).ok, { timeout: 1_200_000, interval: 500 });
  process.on(
    'exit',
    (code) =>
      code &&
      console.error(
        `vLLM's output ends with:\n${output()
          .split('\n')
          .filter((line) => !line.startsWith('(APIServer'))
          .join('\n')
          .slice(-30_000)}`,
      ),
  );
  if (ended()) throw new Error('vLLM exited before it was ready.');
  return { url, pid: child.pid };
}

export async function outsideEngine(options, results) {
  installVllm();
  const model = untiedModel(await resolveModel(options.model));
  const [folder, kept] = [temporaryFolder(), temporaryFolder()];
  const engine = await startVllm(model, options);
  const tokenwire = await startServe([
    ...[model, '--engine', 'vllm', '--engine-url', engine.url, '--weights-root', folder, '--checkpoint-dir', kept],
    // Deleting an old copy belongs to the copy's cost.
    ...['--keep-checkpoints', 100],
  ]);
  const urls = { [OURS]: tokenwire.url, [ALONE]: engine.url };
  const send = (name, workload) =>
    drive({ url: urls[name], model }, '/v1/completions', completionBodies(workload), { stream: false });

  /** Tokenwire is frozen while the engine is measured alone, since its worker would go on probing. */
  async function take(name, measure) {
    process.kill(-tokenwire.child.pid, name === OURS ? 'SIGCONT' : 'SIGSTOP');
    await send(name, WARM_UP);
    // vLLM polls for a second after a request. A copy would outlast that, and a reload alone would not.
    await sleep(1200);
    const cpu = () => [cpuSeconds(engine.pid), cpuSeconds(tokenwire.child.pid)];
    const before = cpu();
    const [job, metrics] = await measure();
    const [engines, ours] = cpu().map((seconds, index) => seconds - before[index]);
    const own = name === OURS && { "Tokenwire's CPU seconds": ours };
    results.add(job, name, { ...metrics, "The engine's CPU seconds": engines, ...own });
  }

  // V8 needs a whole job to compile the worker's and the gateway's code.
  await send(OURS, WORKLOADS.rollout);
  for (const name of alternate([OURS, ALONE], options.rounds)) {
    await take(name, async () => {
      const { tokens, seconds } = await send(name, WORKLOADS.rollout);
      return ['rollout', { 'Output tokens/s': tokens / seconds }];
    });
  }

  const weights = readFileSync(join(model, 'model.safetensors'));
  cpSync(join(model, 'config.json'), join(folder, 'config.json'), { dereference: true });
  let written = 0;
  const writeNext = () => {
    // The last bit of one value: enough for another digest, and too little for the worker to notice a reload behind it.
    weights[weights.length - 4 * ++written] ^= 1;
    writeFileSync(join(folder, 'model.safetensors'), weights, { flush: true });
  };
  const updates = { [OURS]: () => update(tokenwire.url, folder, kept), [ALONE]: () => reload(engine.url, folder) };
  // The first reload sets vLLM's loader up.
  await take(OURS, async () => {
    writeNext();
    return ['first update', await updates[OURS]()];
  });
  for (const name of alternate([ALONE, OURS], 2 * options.rounds)) {
    writeNext();
    await take(name, async () => ['update', await updates[name]()]);
  }
  results.compare([OURS]);
}

const secondsSince = (start) => (performance.now() - start) / 1000;

/** The copy has ended when a folder that is named for its digest appears among the `kept` ones. */
async function update(url, folder, kept) {
  let copied;
  const watcher = watch(kept, (_, name) => {
    if (!name.startsWith('.')) copied ??= performance.now();
  });
  const start = performance.now();
  await httpClient(url).ok('/update_weights', { weight_dir: folder });
  watcher.close();
  return { 'Seconds apart from the copy': secondsSince(copied), 'Seconds in all': secondsSince(start) };
}

/** The least that a trainer must ask of vLLM to have new weights and no stale cache. */
async function reload(url, weights_path) {
  const client = httpClient(url);
  const start = performance.now();
  await client.ok('/pause?mode=keep&clear_cache=true', {});
  await client.ok('/collective_rpc', { method: 'reload_weights', kwargs: { weights_path } });
  await client.ok('/resume', {});
  const seconds = secondsSince(start);
  return { 'Seconds apart from the copy': seconds, 'Seconds in all': seconds };
}
