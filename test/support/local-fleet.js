/** A real gateway and real workers on our own engine, all in this process. */
import { pino } from 'pino';
import { startGateway } from '#gateway/gateway.js';
import { startLocalBackend } from '#worker/backends/engine/local-backend.js';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { describeModel } from '#worker/service/describe-model.js';
import { httpClient } from './http-client.js';
import { until } from './processes.js';
import { temporaryFolder } from './tiny-checkpoint.js';
import { serveBackend } from './worker-server.js';

const logger = pino({ level: 'silent' });

/**
 * One worker for each of the engine options in `engines`. `gateway(flags, test)` starts a gateway that ends with that
 * test, and gives its httpClient, with `close()`.
 */
export async function localFleet(t, folder, engines = [{}]) {
  const facts = await readModelFacts(folder);
  const checkpointDir = temporaryFolder();
  const gateways = [];
  /** `replaced` are members that take the place of its backend's. */
  const startWorker = async (options, serverOptions, replaced) => {
    const backend = await startLocalBackend({
      folder,
      device: 'cpu',
      threads: 1,
      logitsProcessors: [],
      logger,
      ...options,
    });
    t.teardown(() => backend.close());
    Object.assign(backend, replaced);
    const description = describeModel('tiny', facts, backend, [], { hasCheckpointDir: true, pool: options.pool });
    const { server } = await serveBackend(t, backend, { description, checkpointDir, folder, ...serverOptions });
    return { backend, server, address: `127.0.0.1:${server.port}` };
  };
  const workers = await Promise.all(engines.map((options) => startWorker(options)));
  async function gateway(flags, test = t) {
    const worker = workers.map(({ address }) => address);
    const started = await startGateway({ port: 0, worker, checkpointDir, ...flags }, logger);
    test.teardown(() => started.close());
    gateways.push(started);
    await started.modelLoaded;
    const connected = () => started.models.all.flatMap(({ pool }) => pool.roster.workers());
    await until(() => connected().length === (flags?.worker ?? worker).length, { interval: 2 });
    return { ...httpClient(`http://127.0.0.1:${started.port}`), close: started.close };
  }
  return { workers, gateway, gateways, checkpointDir, startWorker };
}
