import t from 'tap';
import { until } from '../support/processes.js';
import { background, scenario, sharedCluster, size } from './cluster.js';
import { keepBusy, sample } from './traffic.js';

t.test('a rolling restart of every gateway and worker fails no request', scenario, async (t) => {
  const { url, nginx, gateways, workers, whole, busy } = await sharedCluster();
  const stop = keepBusy(size(32, 8), (seed) => sample(url, seed, background));
  for (const [index, gateway] of gateways.entries()) {
    await busy();
    const restarted = gateway.restart('SIGTERM');
    await until(() => fetch(`${gateway.url}/ready`).then(({ ok }) => !ok));
    nginx.withhold(index);
    t.equal(await restarted, 0);
    await whole();
    nginx.restore(index);
  }
  for (const worker of workers) {
    await busy();
    t.equal(await worker.restart('SIGTERM'), 0);
    await whole();
  }
  const { results, failures } = await stop();
  t.same(failures, []);
  t.comment(`${results.length} requests`);
});
