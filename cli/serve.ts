// `tokenwire serve`: a gateway in this process, and workers in processes of their own.
import { randomUUID } from 'node:crypto';
import { InvalidArgumentError, type Option } from 'commander';
import { checkPoolName } from '../gateway/resources/pool/pool-names.js';
import { flag, integer } from './flags.js';
import { defaultCheckpointDir, type GatewayCommandOptions, listen } from './gateway.js';
import { gpuShares } from './gpu-shares.js';
import { createLogger } from './logging.js';
import { countGpus, Supervisor } from './supervisor.js';
import type { WorkerOptions } from './worker-flags.js';

export interface ServeOptions extends Omit<GatewayCommandOptions, 'worker' | 'host' | 'port'>, WorkerOptions {
  workers?: number;
  extraModel: ExtraModel[];
}

interface ExtraModel {
  pool: string;
  model: string;
}

function extraModel(text: string, previous: ExtraModel[]): ExtraModel[] {
  const [, pool, model] = /^(.+?)=(.+)$/s.exec(text) ?? [];
  if (!pool || !model) throw new InvalidArgumentError('Expected NAME=MODEL.');
  if (previous.some((each) => each.pool === pool)) throw new InvalidArgumentError(`"${pool}" names two models.`);
  return [...previous, { pool: checkPoolName(pool), model }];
}

export const serveFlags: Option[] = [
  flag(
    '--workers <count>',
    'how many worker processes the first model has (default: one per GPU that is left, or one on the CPU or --engine)',
  ).argParser(integer(1, 256)),
  flag('--extra-model <name=model>', 'also serve this model ID or folder, on one worker; may be repeated')
    .argParser(extraModel)
    .default([], 'none'),
];

export async function runServe(options: ServeOptions): Promise<void> {
  options.checkpointDir ||= defaultCheckpointDir(options);
  options.enableLora ||= Boolean(options.loraModules?.length);
  // Agents on this machine can reach the workers' ports.
  options.workerKey ||= randomUUID();
  const logger = createLogger('gateway', options);
  const supervisor = new Supervisor(logger);
  // Listening comes first, so that a taken port is reported before a model is downloaded.
  const pools = options.extraModel.map(({ pool }) => pool);
  const gateway = await listen({ ...options, worker: [], pools }, logger, () => supervisor.stop());

  const { resolveModel } = await import('../worker/ground/hub/resolve-model.js');
  const anyGpu = !options.engine && (options.device === 'auto' || options.device === 'cuda');
  const resolveExtra = async (extra: ExtraModel) => {
    const own = { ...extra, revision: undefined };
    return { ...own, folder: await resolveModel(extra.model, { ...options, ...own, logger }) };
  };
  const [folder, extras, gpus] = await Promise.all([
    resolveModel(options.model, { ...options, logger }),
    Promise.all(options.extraModel.map(resolveExtra)),
    anyGpu ? countGpus(options.ortLibrary) : 0,
  ]);
  const first = options.workers ?? Math.max(gpus - extras.length, 1);
  const count = first + extras.length;
  if (options.engineUrl && count > 1)
    throw new Error('An --engine-url takes one worker. Drop --workers and --extra-model.');
  const engineGpus = options.engine ? gpuShares(count) : [];
  const workers = Array.from({ length: count }, (_, index) => ({
    ...options,
    ...(extras[index - first] ?? { folder }),
    host: '127.0.0.1',
    port: 0,
    metricsPort: options.metricsPort && options.metricsPort + index,
    device: gpus > 0 ? `cuda:${index % gpus}` : options.device,
    engineGpus: engineGpus[index],
    workersOnHost: Math.ceil(count / Math.max(gpus, 1)),
  }));
  await supervisor.start(workers, (addresses) => gateway.models.setWorkers(addresses));
  await gateway.modelLoaded;
  const host = options.host.includes(':') ? `[${options.host}]` : options.host;
  const origin = `http://${host}:${gateway.port}`;
  logger.info({ port: gateway.port, url: `${origin}/v1`, page: `${origin}/ui`, workers: count }, 'gateway ready');
}
