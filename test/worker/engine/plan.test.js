import t from 'tap';
import { readModelConfig } from '#worker/checkpoint/config.js';
import { plan } from '#worker/engine/plan.js';
import { tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const folder = tinyCheckpoint();
const config = readModelConfig(folder);
const spec = { config, operators: { precision: 'float32', blockSize: 64 } };
const free = 8 * 2 ** 30;

for (const [name, gpu] of Object.entries({ 'one GPU': 0, 'the CPU': undefined })) {
  t.test(`workers that share ${name} budget no more than it has between them`, async (t) => {
    const device = { gpu, memory: () => ({ free, total: free, held: 2 ** 28 }) };
    for (const workersOnHost of [1, 2, 3]) {
      const total = workersOnHost * plan({ workersOnHost, maxNumSeqs: 65_536 }, spec, device).kvMemory;
      t.ok(total > free / 3 && total < free, `${workersOnHost} take ${total} bytes`);
    }
  });
}
