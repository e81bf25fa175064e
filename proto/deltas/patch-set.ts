import { Piscina } from 'piscina';
import type { Job, Outcome } from './patch-thread.js';

const filename = new URL('./patch-thread.js', import.meta.url).href;
const IDLE_MS = 60_000;

const idle: Piscina<Job, Outcome>[] = [];

/** Applies a delta away from the event loop. A thread whose job has failed is ended, since its decoders free nothing. */
export async function patchSet(job: Job): Promise<Outcome> {
  const thread = idle.pop() ?? new Piscina({ filename, minThreads: 0, maxThreads: 1, idleTimeout: IDLE_MS });
  let outcome: Outcome | undefined;
  try {
    outcome = await thread.run(job);
    return outcome;
  } finally {
    if (outcome && 'digest' in outcome) idle.push(thread);
    else await thread.destroy();
  }
}
