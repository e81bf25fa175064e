// The entry point of a grammar thread. It answers calls one at a time, in order.
import { on } from 'node:events';
import { type MessagePort, parentPort, workerData } from 'node:worker_threads';
import { Refusal } from '../../refusal.js';
import { readTokenTable } from '../token-table.js';
import type { Answer } from './grammar-thread.js';
import { Matchers } from './matchers.js';

const port = parentPort as MessagePort;
const matchers = new Matchers(await readTokenTable(workerData.folder, workerData.vocabSize));

for await (const [[method, args]] of on(port, 'message')) {
  try {
    const result = await Reflect.apply(matchers[method as keyof Matchers], matchers, args);
    port.postMessage({ result } satisfies Answer);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    port.postMessage({ refusal: error.message } satisfies Answer);
  }
}
