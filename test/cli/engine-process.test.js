import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import t from 'tap';
import { engineLaunch } from '#worker/backends/remote/engine-launch.js';
import { httpClient } from '../support/http-client.js';
import { startServe, until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

const model = tinyCheckpoint();
const standIn = fileURLToPath(new URL('../support/engine-command.js', import.meta.url));
const bin = temporaryFolder();
for (const name of ['vllm', 'sglang']) {
  writeFileSync(join(bin, name), `#!/bin/sh\nexec '${process.execPath}' '${standIn}' ${name} "$@"\n`, { mode: 0o755 });
}

async function serve(t, args, env) {
  const ENGINE_STARTS = join(temporaryFolder(), 'starts');
  const server = await startServe([model, ...args], {
    env: { PATH: `${bin}:${process.env.PATH}`, ENGINE_STARTS, ...env },
  });
  t.teardown(() => server.stop());
  const starts = () => readFileSync(ENGINE_STARTS, 'utf8').trim().split('\n').map(JSON.parse);
  const sample = () => httpClient(server.url).ok('/v1/completions', { prompt: [10, 11], max_tokens: 2 });
  return { ...server, starts, sample };
}

/** A process that has ended may wait to be reaped. */
function isRunning(pid) {
  try {
    process.kill(pid, 0);
    return process.platform !== 'linux' || !/\) Z/.test(readFileSync(`/proc/${pid}/stat`, 'utf8'));
  } catch {
    return false;
  }
}
const ended = (starts) => until(() => !starts.flatMap(({ pids }) => pids).some(isRunning));

t.jobs = 2;

t.test('vLLM starts on loopback, comes back when it dies, and ends with the server', async (t) => {
  const server = await serve(t, ['--engine', 'vllm', '--tensor-parallel-size', 8, '--max-model-len', 100]);
  t.equal((await server.sample()).usage.completion_tokens, 2);
  const [first] = server.starts();
  t.match(
    first.args.join(' '),
    /--enable-scale-out .*--max-model-len 100 .*--tensor-parallel-size 8 --host 127.0.0.1 --port \d+$/,
  );
  t.equal(first.env.VLLM_SERVER_DEV_MODE, '1');
  t.notOk(server.output().includes(first.env.VLLM_API_KEY));

  process.kill(first.pids[0], 'SIGKILL');
  await ended([first]);
  await until(() => server.starts().length === 2);
  t.equal((await server.sample()).usage.completion_tokens, 2);
  t.equal(await server.stop('SIGTERM'), 0);
  await ended(server.starts());
});

t.test('two SGLangs divide the GPUs, and do not outlive a killed server', async (t) => {
  const server = await serve(t, ['--engine', 'sglang', '--workers', 2, '--tp', 2], { CUDA_VISIBLE_DEVICES: '4,5,6,7' });
  t.equal((await server.sample()).usage.completion_tokens, 2);
  t.same(
    server
      .starts()
      .map(({ env }) => env.CUDA_VISIBLE_DEVICES)
      .sort(),
    ['4,5', '6,7'],
  );
  await server.stop('SIGKILL');
  await ended(server.starts());
});

t.test('an engine that cannot start says why', async (t) => {
  await t.rejects(
    serve(t, ['--engine', 'vllm', '--unknown-flag']),
    /unrecognized arguments.*vllm ended with status 2/s,
  );
  await t.rejects(serve(t, ['--engine', 'sglang'], { PATH: temporaryFolder() }), /Cannot run sglang.*--engine-url/);
});

t.test('on GPUs an engine can sleep and take broadcasts, and has room for the adapters', async (t) => {
  const settings = {
    model: 'a/b',
    port: 1,
    key: 'k',
    onGpu: true,
    maxLogprobs: 20,
    adapterLimits: { count: 2, rank: 48 },
  };
  const line = (engine) => engineLaunch(engine, settings, []).args.join(' ');
  t.match(line('vllm'), /--enable-sleep-mode .*--weight-transfer-config {"backend":"nccl"} .*--max-lora-rank 64/);
  t.match(line('sglang'), /--enable-memory-saver --enable-weights-cpu-backup .*--max-lora-rank 48/);
});
