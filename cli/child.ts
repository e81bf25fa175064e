// The entry point of the processes that `tokenwire serve` starts.
import { once } from 'node:events';
import { exitWithError } from './logging.js';
import type { ChildTask } from './supervisor.js';
import { runWorker } from './worker.js';

const [task] = (await once(process, 'message')) as [ChildTask];
if ('worker' in task) await runWorker(task.worker).catch(exitWithError);
else {
  const { countGpus } = await import('../worker/devices/devices.js');
  process.send?.({ gpus: countGpus(task.gpusOf.ortLibrary) }, () => process.exit(0));
}
