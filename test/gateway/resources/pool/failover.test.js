import { setTimeout as sleep } from 'node:timers/promises';
import fc from 'fast-check';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { counted, counting, mockWorker, runJob, startPool } from '../../../support/pool.js';
import { until } from '../../../support/processes.js';

const threeTokens = ({ sequence, send }) => send({ tokenIds: counted(3, sequence.choiceIndex) });

/** A job of two choices that has three tokens of each on `first`, while `second` stands by. */
async function midway(t, options) {
  const [first, second] = [await mockWorker(t, { script: threeTokens }), await mockWorker(t)];
  const started = await startPool(t, [first], options);
  const job = runJob(started.pool, { n: 2, maxTokens: 8, requestId: 'moved' });
  await until(() => job.outputs.every((ids) => ids.length === 3));
  started.pool.setWorkers([first.address, second.address]);
  await until(() => started.pool.roster.workers().length === 2);
  return { ...started, first, second, job };
}

/**
 * A worker that crashes on a request named "poison", and comes back on the same port. It first gives that request
 * `poison.tokens` tokens and sees them arrive in `poison.job`, so the pool knows that it had started.
 */
async function fragileWorker(t, poison, port) {
  const script = async (turn) => {
    if (turn.submission.requestId !== 'poison') {
      await sleep(30, undefined, { signal: turn.signal });
      return counting(turn);
    }
    turn.send({ tokenIds: counted(poison.tokens) });
    await until(() => poison.job.outputs[0].length > turn.sequence.outputIds.length, { interval: 1 });
    poison.crashes++;
    worker.close();
    await sleep(200);
    await fragileWorker(t, poison, worker.port);
  };
  const worker = await mockWorker(t, { port, script });
  return worker;
}

const mishaps = {
  crash: (worker) => worker.close(),
  hang: (worker) => Object.assign(worker, { silent: true }),
  drain: (worker) => worker.report({ draining: true }),
};
for (const [reason, mishap] of Object.entries(mishaps)) {
  t.test(`after a ${reason}, sequences go on from their next token`, async (t) => {
    const { first, second, job, logs, metric } = await midway(t, { heartbeatTimeout: 1 });
    mishap(first);
    await job.done;
    t.same([job.error, job.acceptances, job.outputs], [undefined, 1, [counted(8), counted(8, 1)]]);
    t.match(second.submissions, [{ priority: -1, sequences: [{ outputIds: counted(3) }, { choiceIndex: 1 }] }]);
    t.equal(await metric('failovers_total', reason), 2);
    t.ok(logs.some((line) => line.requestId === 'moved' && line.reason === reason));
    await until(() => first.status().running === 0);
  });
}

t.test('a stall of our own event loop is no hang', async (t) => {
  const { job, first, second } = await midway(t, { heartbeatTimeout: 1 });
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1500);
  await sleep(200);
  t.same([first.cancelled, second.submissions, job.error], [[], [], undefined]);
});

t.test('with nowhere to go, a sequence stays on a draining worker', async (t) => {
  const worker = await mockWorker(t);
  const { pool } = await startPool(t, [worker]);
  const job = runJob(pool, { maxTokens: 100 });
  await until(() => job.acceptances);
  worker.report({ draining: true });
  t.same((await job.done).outputs, [counted(100)]);
  await until(() => !pool.ready);
  t.equal(worker.submissions.length, 1);
});

t.test('a drain moves no sequence into a queue while a pause waits for it', async (t) => {
  const { pool, first, second, job } = await midway(t);
  const enter = (state) => [first, second].map((worker) => worker.report({ state }));
  enter({ epoch: 1, pause: v1.PauseMode.PAUSE_MODE_WAIT });
  first.report({ draining: true });
  await until(() => String(pool.roster.workers().map(({ condition }) => condition)) === 'draining,serving');
  // This one is placed by a dispatch that has seen both conditions.
  await runJob(pool).done;
  t.same([first.cancelled, second.submissions.map(({ requestId }) => requestId)], [[], ['job']]);
  enter({ epoch: 2 });
  t.same((await job.done).outputs, [counted(8), counted(8, 1)]);
});

t.test('a sequence with a penalty fails over to a worker that can continue it', async (t) => {
  const [first, able] = [await mockWorker(t, { script: threeTokens }), await mockWorker(t)];
  const remote = await mockWorker(t);
  remote.report({ outputAsPrompt: true });
  const { pool } = await startPool(t, [first]);
  const sampling = { maxTokens: 8, frequencyPenalty: 1 };
  const jobs = Array.from({ length: 12 }, (_, id) => runJob(pool, { promptIds: [id], sampling }));
  await until(() => jobs.every(({ outputs }) => outputs[0].length === 3));
  pool.setWorkers([first, able, remote].map(({ address }) => address));
  await until(() => pool.roster.workers().length === 3);
  first.close();
  await Promise.all(jobs.map(({ done }) => done));
  t.same([able.submissions.length, remote.submissions.length], [12, 0]);
});

t.test('an update that repeats or skips a token never reaches the record', async (t) => {
  for (const start of [2, 4]) {
    const script = (turn) => {
      if (turn.sequence.outputIds.length > 0) return counting(turn);
      threeTokens(turn);
      turn.send({ start, tokenIds: [999] });
    };
    const { pool } = await startPool(t, [await mockWorker(t, { script })]);
    t.same((await runJob(pool, { maxTokens: 6 }).done).outputs, [counted(6)]);
  }
});

t.test('a sequence whose finish was lost is not sampled past its stop token', async (t) => {
  const [first, second] = [await mockWorker(t, { script: threeTokens }), await mockWorker(t)];
  const { pool } = await startPool(t, [first]);
  const job = runJob(pool, { sampling: { maxTokens: 9, stopTokenIds: [2] } });
  await until(() => job.outputs[0].length === 3);
  pool.setWorkers([second.address]);
  first.close();
  t.match((await job.done).choices, [{ last: { finishReason: v1.FinishReason.FINISH_REASON_STOP } }]);
  t.same([job.outputs, second.submissions], [[counted(3)], []]);
});

t.test('a job that is being aborted does not fail over', async (t) => {
  const { pool, first, second, job } = await midway(t);
  pool.abortHeld(() => true);
  first.close();
  t.equal((await job.done).choices[0].last.finishReason, v1.FinishReason.FINISH_REASON_ABORT);
  t.same(second.submissions, []);
});

t.test('a crash is charged only to what had started', async (t) => {
  const first = await mockWorker(t, { script: () => {}, queue: ({ requestId }) => requestId === 'queued' });
  const { pool } = await startPool(t, [first], { crashRetries: 0 });
  const [running, queued] = [runJob(pool), runJob(pool, { requestId: 'queued' })];
  await until(() => running.acceptances && queued.acceptances);
  first.close();
  t.match((await running.done).error, { status: 500, code: 'worker_crashed' });
  pool.setWorkers([(await mockWorker(t)).address]);
  t.same((await queued.done).outputs, [counted(4)]);
});

t.test('a poisonous request fails alone, and its retry costs no crash', async (t) => {
  const poison = { tokens: 1, crashes: 0 };
  const { pool } = await startPool(t, await Promise.all([1, 2, 3].map(() => fragileWorker(t, poison))));
  // One affinity keeps the neighbours beside it for as long as routing may.
  const neighbours = [1, 2, 3, 4, 5].map((id) => runJob(pool, { affinity: 'a', promptIds: [id], maxTokens: 20 }));
  for (const seed of [1, 2]) {
    poison.job = runJob(pool, { affinity: 'a', requestId: 'poison', sampling: { maxTokens: 9, seed } });
    t.same([(await poison.job.done).error.code, poison.crashes], ['worker_crashed', 4]);
  }
  for (const job of neighbours) t.same((await job.done).outputs, [counted(20)]);
  await until(() => pool.roster.workers().length === 3);
});

t.test('a request that ends connections before it starts is not tried for ever', async (t) => {
  const queue = () => {
    pool.roster.workers()[0].connection.end('crash', 'gone');
    return true;
  };
  const worker = await mockWorker(t, { queue });
  const { pool } = await startPool(t, [worker], { crashRetries: 1 });
  // Five are free, and one is retried.
  t.same([(await runJob(pool).done).error.code, worker.submissions.length], ['worker_crashed', 7]);
});

t.test('progress clears the strikes, but not for ever', async (t) => {
  const poison = { tokens: 20, crashes: 0 };
  const { pool } = await startPool(t, [await fragileWorker(t, poison)], { crashRetries: 1 });
  poison.job = runJob(pool, { requestId: 'poison', maxTokens: 1000 });
  // 20 tokens meet the proofs of 8 and 16 that follow the first two crashes, but not that of 32.
  t.same([(await poison.job.done).error.code, poison.crashes], ['worker_crashed', 4]);
  await until(() => pool.ready);
});

t.test('however often and wherever a worker hands sequences back, each record is whole', async (t) => {
  let plan;
  const script = ({ submission, sequence, send }) => {
    const rest = counted(submission.sampling.maxTokens, sequence.choiceIndex).slice(sequence.outputIds.length);
    const count = plan.pop() ?? rest.length;
    send({ tokenIds: rest.slice(0, count) });
    if (count >= rest.length) send({ finishReason: v1.FinishReason.FINISH_REASON_LENGTH });
    else send({ error: { code: v1.ErrorCode.ERROR_CODE_UNAVAILABLE } });
  };
  const workers = await Promise.all([1, 2, 3].map(() => mockWorker(t, { script })));
  const { pool } = await startPool(t, workers, { crashRetries: 100 });
  const property = fc.asyncProperty(
    fc.array(fc.nat(12), { maxLength: 8 }),
    fc.integer({ min: 1, max: 3 }),
    async (counts, n) => {
      plan = counts;
      const job = await runJob(pool, { n, maxTokens: 12 }).done;
      return job.outputs.every((ids, index) => String(ids) === String(counted(12, index)));
    },
  );
  await t.resolves(fc.assert(property, { seed: 1, numRuns: 20 }));
});
