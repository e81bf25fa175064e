/** Two gateways behind nginx, three workers and Redis, as real processes on loopback. */
import { fileURLToPath } from 'node:url';
import tap from 'tap';
import { freePort, startGateway, startWorker, until } from '../support/processes.js';
import { needs } from '../support/programs.js';
import { startRedis } from '../support/redis.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { startNginx } from './nginx.js';
import { get } from './traffic.js';

/** tap options for a scenario. */
export const scenario = { ...needs('nginx', 'redis-server'), timeout: 900_000 };
tap.setTimeout(0);

/** Chooses between the full form and the one for CI. */
export const size = (full, short) => (process.argv.includes('--short') ? short : full);

/** Settings for traffic that only has to be under way while something else happens. */
export const background = size({}, { logits_processors: ['slow'] });

/** A process that comes back on its port. `restart(signal)` resolves to how the old one ended. */
async function restartable(t, start, args) {
  const port = await freePort();
  const node = {
    address: `127.0.0.1:${port}`,
    url: `http://127.0.0.1:${port}`,
    process: await start([...args, '--port', port]),
    restart(signal) {
      node.restarted = node.process.stop(signal).then(async (exit) => {
        node.process = await start([...args, '--port', port]);
        return exit;
      });
      return node.restarted;
    },
  };
  t.teardown(async () => {
    await node.restarted;
    await node.process.stop();
  });
  return node;
}

export async function startCluster(
  t,
  { gatewayArgs = [], workerArgs = [], redisConfig, checkpoint, proxyIdleTimeout } = {},
) {
  const [model, weightsRoot, checkpointDir] = [tinyCheckpoint(checkpoint), temporaryFolder(), temporaryFolder()];
  const redis = await startRedis({ config: redisConfig });
  t.teardown(redis.stop);
  const shared = ['--checkpoint-dir', checkpointDir];
  const workerFlags = [...shared, '--model', model, '--threads', 1, '--max-num-seqs', 16, '--heartbeat-interval', 0.2];
  workerFlags.push('--logits-processor', fileURLToPath(new URL('slow.js', import.meta.url)));
  const workers = await Promise.all([0, 1, 2].map(() => restartable(t, startWorker, [...workerFlags, ...workerArgs])));
  const gatewayFlags = [...shared, '--weights-root', weightsRoot, '--redis', redis.url, '--heartbeat-timeout', 2];
  gatewayFlags.push('--open-control-routes', '--worker', ...workers.map(({ address }) => address), ...gatewayArgs);
  const gateways = await Promise.all([0, 1].map(() => restartable(t, startGateway, gatewayFlags)));

  /** Resolves once every gateway has every worker serving. */
  const whole = () =>
    until(async () => {
      const lists = await Promise.all(gateways.map(({ url }) => get(url, '/workers')));
      return lists.every(({ workers }) => workers.every(({ is_healthy }) => is_healthy));
    });
  /** Resolves to the workers that are running something, once there is one. */
  const busy = (url = gateways[0].url) =>
    until(async () => {
      const listed = (await get(url, '/workers')).workers.filter((worker) => worker.is_healthy && worker.running > 0);
      return listed.length > 0 && workers.filter(({ address }) => listed.some((worker) => worker.address === address));
    });
  /** The sum of one series over the gateways. */
  const metric = async (series) => {
    const pages = await Promise.all(gateways.map(async ({ url }) => (await fetch(`${url}/metrics`)).text()));
    const lines = pages.flatMap((page) => page.split('\n')).filter((line) => line.startsWith(`${series} `));
    return lines.reduce((sum, line) => sum + Number(line.slice(series.length)), 0);
  };
  await whole();
  const nginx = await startNginx(t, await freePort(), gateways, proxyIdleTimeout);
  return { url: nginx.url, nginx, gateways, workers, redis, model, weightsRoot, checkpointDir, whole, busy, metric };
}

let shared;

/** One cluster for the scenarios that need no flags of their own, and that leave it as they found it. */
export function sharedCluster() {
  shared ??= startCluster(tap, { gatewayArgs: ['--drain-delay', 2] });
  return shared;
}
