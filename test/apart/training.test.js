// `npm run test:apart`: TRL trains while a worker is killed. Each process has its own network and its own disk.
import { join, resolve } from 'node:path';
import t from 'tap';
import { environmentFolder, TRL_FOLDER } from '../interop/python.js';
import { sameLogprobs } from '../interop/server.js';
import { until } from '../support/processes.js';
import { needs } from '../support/programs.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { MODEL, makeHosts } from './hosts.js';

const STEPS = 6;
const MAIN = resolve('dist/cli/main.js');
const [TOKENWIRE_WORKER_KEY, TOKENWIRE_ADMIN_KEY] = ['workers', 'trainer'];

const count = (program, text) => program.output().split(text).length - 1;

/** Waits until a program has printed `text` so often. */
async function printed(program, text, times = 1) {
  const ended = () => program.child.exitCode !== null;
  await until(() => count(program, text) >= times || ended(), { timeout: 300_000, interval: 5 });
  if (count(program, text) < times) throw new Error(`It ended without "${text}":\n${program.output()}`);
}

t.test('TRL trains with no folder in common', needs('ip', 'unshare', 'findmnt'), async (t) => {
  const hosts = makeHosts('gateway', ['trainer', 'one', 'two'], tinyCheckpoint());
  const run = (host, command, args, options) => {
    const program = host.start(command, args, options);
    t.teardown(() => program.stop());
    return program;
  };
  const tokenwire = (host, ...args) =>
    run(host, process.execPath, [MAIN, ...args], { env: { TOKENWIRE_WORKER_KEY, TOKENWIRE_ADMIN_KEY } });
  // The slow operators need no compiler, and keep a rollout running for long enough to be hit.
  const workerFlags = ['--model', MODEL, '--port', 50051, '--operators', 'typescript', '--kv-memory', '16MiB'];
  const worker = (host) => tokenwire(host, 'worker', '--host', host.address, ...workerFlags);
  const [one, two] = [worker(hosts.one), worker(hosts.two)];
  const addresses = [hosts.one, hosts.two].map(({ address }) => `${address}:50051`);
  const gateway = tokenwire(hosts.gateway, 'gateway', '--host', hosts.trainer.hub, '--worker', ...addresses);
  await Promise.all([printed(one, 'worker ready'), printed(two, 'worker ready'), printed(gateway, 'gateway ready')]);
  await printed(gateway, 'worker joined', 2);

  const python = join(environmentFolder('main'), 'bin/python');
  const env = {
    TOKENWIRE_ADMIN_KEY,
    PYTHONPATH: `${resolve('python')}:${TRL_FOLDER}`,
    HF_HUB_OFFLINE: '1',
    OMP_NUM_THREADS: '1',
  };
  const args = [resolve('test/apart/trainer.py'), `http://${hosts.trainer.hub}:8000`, MODEL, STEPS];
  const trainer = run(hosts.trainer, python, args, { env, stdio: 'pipe' });
  const report = async (number) => {
    await printed(trainer, '\nreport ', number);
    return JSON.parse(await until(() => [...trainer.output().matchAll(/^report (.*)\n/gm)][number - 1]?.[1]));
  };

  const { victim } = await report(1);
  if (!victim) throw new Error('Training ended before a rollout could be held.');
  const [doomed, other] = victim === addresses[0] ? [one, two] : [two, one];
  await doomed.stop();
  const reborn = worker(doomed === one ? hosts.one : hosts.two);
  trainer.child.stdin.write('\n');
  const { gaps, untrained } = await report(2);
  t.equal(
    gaps.filter((gap) => gap < 1e-4).length,
    STEPS,
    `at each step TRL's logprobs are the server's (gaps ${gaps})`,
  );

  await printed(reborn, `"weightVersion":"${STEPS + 1}"`);
  await other.stop();
  trainer.child.stdin.write('\n');
  const { found, wanted, metrics } = await report(3);
  sameLogprobs(t, found, wanted, 'the worker that came back with an empty disk has the trained model');
  t.ok(
    wanted.some((logprob, index) => Math.abs(logprob - untrained[index]) > 0.01),
    'which is not the first one',
  );
  t.match(
    metrics,
    /^tokenwire_gateway_failovers_total\{.*\} [1-9]/m,
    "the killed worker's sequences went on elsewhere",
  );
  t.ok(count(gateway, 'weights sent') > STEPS, 'the workers had their weights from the gateway');
});
