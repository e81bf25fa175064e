import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { readModelConfig } from '#worker/architectures/config.js';
import { plan } from '#worker/backends/engine/plan.js';
import { Cpu } from '#worker/devices/cpu/cpu.js';
import { Cuda } from '#worker/devices/cuda/cuda.js';
import { usableCores } from '#worker/ground/usable-cores.js';
import { temporaryFolder, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const folder = tinyCheckpoint();
const config = readModelConfig(folder);
const spec = { config, ...new Cpu().operators('float32', { operators: 'typescript' }) };
const free = 8 * 2 ** 30;

const cudaRuntime = (name, ...results) => name === 'cudaMemGetInfo' && results.map((result) => result.fill(free));
const devices = {
  'one GPU': new Cuda(cudaRuntime, 0, { arenaBytes: () => 0 }),
  'the CPU': Object.assign(new Cpu(), { freeBytes: () => free }),
};

for (const [name, device] of Object.entries(devices)) {
  t.test(`workers that share ${name} budget no more than it has between them`, async (t) => {
    for (const workersOnHost of [1, 2, 3]) {
      const total = workersOnHost * plan({ workersOnHost, maxNumSeqs: 65_536 }, spec, device).kvMemory;
      t.ok(total > free / 3 && total < free, `${workersOnHost} take ${total} bytes`);
    }
  });
}

t.test("a container's limits count, not its host's", async (t) => {
  const v1 = (quota) => ({ 'cpu/cpu.cfs_quota_us': quota, 'cpu/cpu.cfs_period_us': '100000' });
  for (const [files, cores] of [
    [{}, 64],
    [{ 'cpu.max': 'max 100000' }, 64],
    [{ 'cpu.max': '250000 100000' }, 2],
    [{ 'cpu.max': '50000 100000' }, 1],
    [{ 'cpu.max': '9900000 100000' }, 64],
    [v1('-1'), 64],
    [v1('400000'), 4],
  ]) {
    const cgroup = temporaryFolder();
    mkdirSync(join(cgroup, 'cpu'));
    for (const [name, text] of Object.entries(files)) writeFileSync(join(cgroup, name), `${text}\n`);
    t.equal(usableCores(cgroup, 64), cores, JSON.stringify(files));
  }
  t.capture(process, 'constrainedMemory', () => 2 ** 30);
  t.ok(plan({}, spec, new Cpu()).kvMemory < 2 ** 29);
});
