import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { counted, mockWorker, runJob, startPool } from '../../../support/pool.js';
import { until } from '../../../support/processes.js';

const { ERROR_CODE_INVALID, ERROR_CODE_OVERLOADED, ERROR_CODE_INTERNAL } = v1.ErrorCode;
const full = () => ({ code: ERROR_CODE_OVERLOADED });
const stuck = () => {};

t.test('runs the choices of a job as one submission', async (t) => {
  const worker = await mockWorker(t, { describe: { model: 'tiny' } });
  const { pool } = await startPool(t, [worker]);
  t.match([pool.ready, pool.weightVersion, (await pool.model).model], [true, 'default', 'tiny']);
  const job = runJob(pool, { n: 2, priority: 3 });
  t.equal(job.acceptances, 0);
  await job.done;
  t.same(job.outputs, [counted(4), counted(4, 1)]);
  t.equal(job.acceptances, 1);
  t.match(worker.submissions, [{ promptIds: [5, 6, 7], priority: 3, sequences: { length: 2 } }]);
  t.same(worker.cancelled, []);
});

t.test('cancels a choice that wants no more, and a job whose client left', async (t) => {
  const worker = await mockWorker(t);
  const { pool } = await startPool(t, [worker]);
  const stopped = await runJob(pool, { maxTokens: 1e6, wantsNoMore: ({ outputIds }) => outputIds.length === 3 }).done;
  const left = runJob(pool, { n: 2, maxTokens: 1e6 });
  await until(() => left.outputs[0].length > 0);
  left.cancel();
  runJob(pool).cancel();
  await until(() => worker.cancelled.length === 3 && worker.status().running === 0);
  t.same(stopped.outputs, [counted(3)]);
  t.equal(worker.submissions.length, 2, 'a job cancelled at once is never sent');
});

t.test("a worker's error or a throwing callback fails that job alone", async (t) => {
  const errors = {
    bad: { code: ERROR_CODE_INVALID, message: 'no such rule', param: 'grammar' },
    nan: { code: ERROR_CODE_INTERNAL, message: 'NaN' },
  };
  const { pool } = await startPool(t, [await mockWorker(t, { refuse: ({ requestId }) => errors[requestId] })]);
  const wantsNoMore = () => JSON.parse('secret');
  const jobs = [{ requestId: 'bad' }, { requestId: 'nan' }, { wantsNoMore }, {}].map((job) => runJob(pool, job).done);
  const [bad, nan, throwing, fine] = await Promise.all(jobs);
  t.match(bad, { acceptances: 0, error: { status: 400, message: 'no such rule', param: 'grammar' } });
  t.match(nan.error, { status: 500, message: 'NaN' });
  t.match(throwing.error, { status: 500, message: /^The reply could not be built/ });
  t.same(fine.outputs, [counted(4)]);
});

t.test('overload is tried on every worker, and then refused', async (t) => {
  const workers = [await mockWorker(t, { refuse: full }), await mockWorker(t, { refuse: full })];
  const { pool } = await startPool(t, workers);
  t.match(await runJob(pool, { n: 2 }).done, { acceptances: 0, error: { status: 429 } });
  for (const { submissions } of workers) t.equal(submissions.length, 1);
  pool.setWorkers([...workers, await mockWorker(t)].map(({ address }) => address));
  await until(() => pool.roster.workers().length === 3);
  for (let id = 0; id < 8; id++) t.same((await runJob(pool, { promptIds: [id] }).done).outputs, [counted(4)]);
});

t.test('a job that was accepted waits out an overload', async (t) => {
  let refusals = 3;
  const first = await mockWorker(t, { script: stuck });
  const second = await mockWorker(t, { refuse: () => refusals-- > 0 && full() });
  const { pool } = await startPool(t, [first]);
  const job = runJob(pool);
  await until(() => job.acceptances);
  pool.setWorkers([second.address]);
  first.close();
  t.same((await job.done).outputs, [counted(4)]);
  t.equal(second.submissions.length, 4);
});

t.test('with no worker, a bounded number of jobs wait a bounded time', async (t) => {
  const { pool, metric } = await startPool(t, [], { workerWait: 0.3, maxHeldRequests: 2 });
  const jobs = [runJob(pool), runJob(pool), runJob(pool)];
  t.equal((await jobs[2].done).error.status, 429);
  t.same([pool.ready, await metric('held_jobs')], [false, 2]);
  for (const job of jobs.slice(0, 2)) t.match((await job.done).error, { status: 503, message: /0.3 seconds/ });
});

t.test('a held job runs once a worker comes, unless it was aborted', async (t) => {
  const { pool } = await startPool(t, []);
  const [kept, aborted] = [runJob(pool, { requestId: 'a10' }), runJob(pool, { requestId: 'a1', n: 2 })];
  t.equal(
    pool.abortHeld((id) => id === 'a1'),
    2,
  );
  t.match(aborted, { acceptances: 1, choices: [{ last: { finishReason: v1.FinishReason.FINISH_REASON_ABORT } }] });
  pool.setWorkers([(await mockWorker(t)).address]);
  t.same((await kept.done).outputs, [counted(4)]);
});

t.test('an abort ends a job that is on its way to a worker, and leaves counting it to that worker', async (t) => {
  const counts = [];
  const worker = await mockWorker(t, { script: stuck, queue: () => counts.push(pool.abortHeld(() => true)) });
  const { pool } = await startPool(t, [worker]);
  const job = await runJob(pool, { n: 2 }).done;
  t.same([counts, job.acceptances, job.choices[1].last.finishReason], [[0], 1, v1.FinishReason.FINISH_REASON_ABORT]);
  await until(() => worker.status().running === 0);
});

t.test('the earlier deadline holds, and stands still during a pause', async (t) => {
  const worker = await mockWorker(t, { script: stuck });
  const { pool } = await startPool(t, [worker], { requestTimeout: 0.2 });
  t.equal((await runJob(pool, { timeoutMs: 1e9 }).done).error.status, 504);

  worker.report({ state: { epoch: 1, pause: v1.PauseMode.PAUSE_MODE_KEEP } });
  await until(() => pool.roster.state.pause);
  const job = runJob(pool, { timeoutMs: 50 });
  await sleep(400);
  t.same([job.error, pool.ready], [undefined, true]);
  worker.report({ state: { epoch: 2 } });
  t.equal((await job.done).error.status, 504);
  await until(() => worker.cancelled.length === 2);
});

t.test('a worker that is behind gets no traffic', async (t) => {
  const [ahead, behind] = [await mockWorker(t), await mockWorker(t)];
  ahead.report({ state: { epoch: 4, weightVersion: '7' } });
  const { pool, metric } = await startPool(t, [ahead, behind]);
  for (let id = 0; id < 10; id++) await runJob(pool, { promptIds: [id], maxTokens: 1 }).done;
  t.same([behind.submissions, ahead.submissions[0].epoch, pool.weightVersion], [[], 4, '7']);
  t.equal(await metric('workers', 'behind'), 1);
});

t.test("messages may pass gRPC's default size limit", async (t) => {
  const logprobs = new Array(1_400_000).fill(-1);
  const script = ({ send }) => send({ promptScores: { logprobs }, finishReason: v1.FinishReason.FINISH_REASON_LENGTH });
  const { pool } = await startPool(t, [await mockWorker(t, { script })]);
  const job = await runJob(pool, { promptIds: new Array(1_500_000).fill(50_000) }).done;
  t.equal(job.choices[0].last.promptScores.columns[0].values.length, 4 * logprobs.length);
});
