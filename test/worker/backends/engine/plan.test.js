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

t.test("a hybrid's states and blocks share --kv-memory", async (t) => {
  const hybrid = { ...spec, config: readModelConfig(tinyCheckpoint({ architecture: 'qwen3_5', shards: 0 })) };
  const sizesFor = (options) => plan(options, hybrid, devices['the CPU']);
  // Three tokens of 192 channels and four matrices of 16 × 32; 64 tokens' keys and values in two heads of 32.
  const state = 4 * (3 * 192 + 4 * 16 * 32);
  const block = 4 * 64 * 2 * 2 * 32;
  const kvMemory = 2 ** 20;
  t.match(sizesFor({ kvMemory }), { states: 49, blocks: 16, kvMemory: 49 * state + 16 * block });
  t.match(sizesFor({ kvMemory: 8 * block + 4 * state, maxModelLen: 512 }), { states: 4, blocks: 8, sequences: 3 });
  t.throws(() => sizesFor({ kvMemory: 8 * block + state - 1, maxModelLen: 512 }), /raise --kv-memory/);
});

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
