// `tokenwire worker`. Code from worker/ is imported only inside runWorker, so that a gateway process never loads it.
import { hostname } from 'node:os';
import type { Logger } from 'pino';
import { isLoopback } from '../gateway/routes/http/local-caller.js';
import { checkpointDirOf } from '../proto/contract.js';
import type { Backend } from '../worker/backends/backend.js';
import { createLogger } from './logging.js';
import { temporaryCheckpointDir } from './temporary-folder.js';
import { adapterLimitsOf, type WorkerOptions } from './worker-flags.js';

/** Resolves once the worker is ready. From then on a signal, a failure or the parent's exit ends the process. */
export async function runWorker(options: WorkerOptions): Promise<void> {
  const logger = createLogger('worker', options);
  let exit: (code: number) => void = process.exit;
  let drain = () => exit(0);
  process.on('SIGTERM', () => drain());
  // A second Ctrl-C meets the default handler, and so does not wait for the drain.
  process.once('SIGINT', () => drain());
  process.on('disconnect', () => exit(0));
  if (process.send && !process.connected) exit(0);

  const { backend, server, engine } = await start(
    { ...options, checkpointDir: checkpointDirOf(options.checkpointDir || temporaryCheckpointDir(), options.pool) },
    logger,
  );
  let exiting = false;
  exit = (code) => {
    exiting = true;
    // Even process.exit waits for the engine thread, which may never return from native code.
    setTimeout(() => process.kill(process.pid, 'SIGKILL'), code === 0 ? 10_000 : 1_000);
    backend
      .close()
      .then(engine?.stop)
      .then(() => process.exit(code));
  };
  drain = () => {
    drain = () => {};
    logger.info('worker draining');
    server.close(options.drainTimeout * 1000).then(() => exit(0));
  };
  Promise.race([server.failure, engine?.ended ?? server.failure]).then((error) => {
    if (exiting) return;
    logger.error({ err: error }, 'worker failed');
    exit(1);
  });
  const { port, metricsPort } = server;
  const { slots, maxModelLen } = backend;
  logger.info({ port, metricsPort, model: options.model, device: backend.device, slots, maxModelLen }, 'worker ready');
  process.send?.({ port });
}

async function start(options: WorkerOptions, logger: Logger) {
  const { startEngine } = await import('./engine-process.js');
  const { arithmeticDigest } = await import('../worker/model/weights/arithmetic-digest.js');
  const { weightsDigest } = await import('../worker/model/weights/weights-digest.js');
  const { pluginName } = await import('../worker/model/constraints/plugins.js');
  const { resolveModel } = await import('../worker/ground/hub/resolve-model.js');
  const { readModelFacts } = await import('../worker/ground/hub/model-facts.js');
  const { describeModel } = await import('../worker/service/describe-model.js');
  const { readServerCredentials, startWorkerServer } = await import('../worker/service/worker-server.js');

  if (!isLoopback(options.host) && !options.workerKey && !options.grpcClientCa) {
    throw new Error('Whoever reaches a worker controls it. Beyond loopback, set --worker-key or --grpc-client-ca.');
  }
  if (options.engineUrl && !options.engine) throw new Error('--engine-url needs --engine.');
  if (options.engineArg.length > 0 && (options.engineUrl || !options.engine)) {
    throw new Error('--engine-arg is for an --engine that the worker starts, without --engine-url.');
  }
  if (options.engine && (options.quantize || options.logitsProcessor.length > 0)) {
    throw new Error('--quantize and --logits-processor do not work with --engine.');
  }
  const credentials = await readServerCredentials(options);
  const folder = options.folder ?? (await resolveModel(options.model, { ...options, logger }));
  const facts = await readModelFacts(folder);
  const engine =
    options.engine && !options.engineUrl ? await startEngine(options.engine, options, folder, logger) : undefined;
  const starting = startBackend(engine?.options ?? options, folder, facts.eosTokenIds, logger);
  const backend = await Promise.race([starting, engine?.ended ?? starting]);
  if (backend instanceof Error) throw backend;
  try {
    const plugins = options.logitsProcessor.map(pluginName);
    const weights = {
      arithmetic: arithmeticDigest(folder),
      startingWeights: options.engine ? '' : weightsDigest(folder),
      pool: options.pool ?? '',
      hasCheckpointDir: Boolean(options.checkpointDir),
    };
    const server = await startWorkerServer({
      ...options,
      backend,
      folder,
      description: describeModel(options.model, facts, backend, plugins, weights),
      credentials,
      copiesName: options.port ? `${hostname()}-${options.host}-${options.port}` : undefined,
      heartbeatMs: Math.round(options.heartbeatInterval * 1000),
      stepTimeoutMs: options.stepTimeout * 1000,
      logger,
    });
    return { backend, server, engine };
  } catch (error) {
    await backend.close();
    throw error;
  }
}

async function startBackend(
  options: WorkerOptions,
  folder: string,
  eosTokenIds: number[],
  logger: Logger,
): Promise<Backend> {
  const { engine, engineUrl } = options;
  const adapterLimits = adapterLimitsOf(options);
  if (engine && engineUrl) {
    const { device, threads, kvMemory, gpuMemoryUtilization, enforceEager, ortLibrary } = options;
    const given = {
      '--device': device !== 'auto',
      '--threads': threads,
      '--kv-memory': kvMemory,
      '--gpu-memory-utilization': gpuMemoryUtilization,
      '--enforce-eager': enforceEager,
      '--ort-library': ortLibrary,
    };
    const flags = Object.entries(given).flatMap(([name, value]) => (value ? name : []));
    if (flags.length > 0) logger.warn({ flags }, 'these flags have no effect with --engine; set them on the engine');
    const { startRemoteBackend } = await import('../worker/backends/remote/start-remote-backend.js');
    const healthTimeoutMs = Math.round(options.stepTimeout * 1000);
    return startRemoteBackend({
      ...options,
      engine,
      engineUrl,
      folder,
      eosTokenIds,
      adapterLimits,
      healthTimeoutMs,
      logger,
    });
  }
  const { startLocalBackend } = await import('../worker/backends/engine/local-backend.js');
  return startLocalBackend({ ...options, folder, adapterLimits, logitsProcessors: options.logitsProcessor, logger });
}
