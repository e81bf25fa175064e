// `tokenwire serve`: a gateway in this process, and workers in processes of their own.
import { randomUUID } from 'node:crypto';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { Option } from 'commander';
import { redisAddress } from '../gateway/resources/store/redis-address.js';
import { afterExit } from './after-exit.js';
import { flag, integer } from './flags.js';
import { type GatewayCommandOptions, listen } from './gateway.js';
import { gpuShares } from './gpu-shares.js';
import { createLogger } from './logging.js';
import { countGpus, Supervisor } from './supervisor.js';
import type { WorkerOptions } from './worker-flags.js';

export interface ServeOptions extends Omit<GatewayCommandOptions, 'worker' | 'host' | 'port'>, WorkerOptions {
  workers?: number;
}

export const serveFlags: Option[] = [
  flag(
    '--workers <count>',
    'how many worker processes (default: one per GPU, or one on the CPU or --engine)',
  ).argParser(integer(1, 256)),
];

/** Without Redis the fleet's state ends with this process, so its checkpoints may too. */
function temporaryCheckpointDir(options: ServeOptions): string | undefined {
  if (!(options.weightsRoot?.length || options.loraModules?.length) || redisAddress(options)) return undefined;
  const folder = mkdtempSync(join(tmpdir(), 'tokenwire-checkpoints-'));
  process.on('exit', () => rmSync(folder, { recursive: true, force: true }));
  afterExit('rm -rf -- "$0"', folder);
  return folder;
}

export async function runServe(options: ServeOptions): Promise<void> {
  options.checkpointDir ||= temporaryCheckpointDir(options);
  options.enableLora ||= Boolean(options.loraModules?.length);
  // Agents on this machine can reach the workers' ports.
  options.workerKey ||= randomUUID();
  const logger = createLogger('gateway', options);
  const supervisor = new Supervisor(logger);
  // Listening comes first, so that a taken port is reported before a model is downloaded.
  const gateway = await listen({ ...options, worker: [] }, logger, () => supervisor.stop());

  const { resolveModel } = await import('../worker/ground/hub/resolve-model.js');
  const anyGpu = !options.engine && (options.device === 'auto' || options.device === 'cuda');
  const [folder, gpus] = await Promise.all([
    resolveModel(options.model, { ...options, logger }),
    anyGpu ? countGpus(options.ortLibrary) : 0,
  ]);
  const count = options.workers ?? Math.max(gpus, 1);
  if (options.engineUrl && count > 1) throw new Error('An --engine-url takes one worker. Drop --workers.');
  const engineGpus = options.engine ? gpuShares(count) : [];
  const workers = Array.from({ length: count }, (_, index) => ({
    ...options,
    folder,
    host: '127.0.0.1',
    port: 0,
    metricsPort: options.metricsPort && options.metricsPort + index,
    device: gpus > 0 ? `cuda:${index % gpus}` : options.device,
    engineGpus: engineGpus[index],
    workersOnHost: Math.ceil(count / Math.max(gpus, 1)),
  }));
  await supervisor.start(workers, (addresses) => gateway.pool.setWorkers(addresses));
  await gateway.modelLoaded;
  const host = options.host.includes(':') ? `[${options.host}]` : options.host;
  const origin = `http://${host}:${gateway.port}`;
  logger.info({ port: gateway.port, url: `${origin}/v1`, page: `${origin}/ui`, workers: count }, 'gateway ready');
}
