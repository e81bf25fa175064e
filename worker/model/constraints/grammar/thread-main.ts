// The entry point of a grammar thread. It answers calls one at a time.
import { type MessagePort, parentPort, receiveMessageOnPort, workerData } from 'node:worker_threads';
import { Refusal } from '../../../ground/refusal.js';
import { TooCostly } from './compile-cost.js';
import { FairQueue } from './fair-queue.js';
import type { Answer, Call, ThreadData } from './grammar-thread.js';
import { Matchers } from './matchers.js';
import { unpackVocabulary } from './packed-vocabulary.js';

const port = parentPort as MessagePort;
const { vocabulary, current, servesSlow } = workerData as ThreadData;
const matchers = new Matchers(unpackVocabulary(vocabulary));
const queue = new FairQueue<Call>();
await matchers.start();

/** What is about to be released. The calls that still wait for such a matcher are not worth their time. */
const leaving = new Set<unknown>();
let wake = () => {};
port.on('message', receive);

for (;;) {
  // The event loop does not run between calls, so those that came meanwhile are fetched here.
  for (let next = receiveMessageOnPort(port); next; next = receiveMessageOnPort(port)) receive(next.message);
  // Masks that were asked for before the thread's turn to compile must not wait for that.
  const call = queue.take(({ method }) => method === 'compile');
  if (!call) {
    await new Promise<void>((resolve) => {
      wake = resolve;
    });
    continue;
  }
  Atomics.store(current, 0, call.id);
  const outcome = await perform(call);
  Atomics.store(current, 0, 0);
  port.postMessage({ id: call.id, heapBytes: matchers.heapBytes, ...outcome } satisfies Answer);
}

function receive(call: Call): void {
  if (call.method === 'release') leaving.add(call.args[0]);
  queue.add(call);
  wake();
}

async function perform({ grammar, method, args }: Call): Promise<Partial<Answer>> {
  const matches = method === 'feed' || method === 'advance';
  const [subject] = args;
  if (matches && leaving.has(subject)) return { refusal: 'its sequence has ended' };
  if (matches && !servesSlow && queue.isSlow(grammar)) return { misfit: { slowMasks: true } };
  if (method === 'release') leaving.delete(subject);
  if (method === 'release' && subject === grammar) queue.forget(grammar);
  const start = performance.now();
  try {
    return { result: await Reflect.apply(matchers[method], matchers, args) };
  } catch (error) {
    if (error instanceof TooCostly) return { misfit: { cost: error.cost } };
    if (error instanceof Refusal) return { refusal: error.message };
    throw error;
  } finally {
    if (matches) queue.charge(grammar, performance.now() - start);
  }
}
