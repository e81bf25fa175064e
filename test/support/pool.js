/** A pool over mock workers, and jobs that record what it does to them. */
import { setTimeout as sleep } from 'node:timers/promises';
import { pino } from 'pino';
import { Registry } from 'prom-client';
import { Pool } from '#gateway/resources/pool/pool.js';
import { v1 } from '#proto/contract.js';
import { startMockWorker } from './mock-worker.js';
import { until } from './processes.js';

/** A script whose token at each position is 100 times the choice's index plus the position, on any worker. */
export async function counting({ submission, sequence, send, signal }) {
  const { maxTokens } = submission.sampling;
  for (let position = sequence.outputIds.length; position < maxTokens; position++) {
    await sleep(1, undefined, { signal });
    const finishReason = position === maxTokens - 1 ? v1.FinishReason.FINISH_REASON_LENGTH : undefined;
    send({ tokenIds: [100 * sequence.choiceIndex + position], finishReason });
  }
}

export const counted = (length, choiceIndex = 0) => Array.from({ length }, (_, at) => 100 * choiceIndex + at);

export async function mockWorker(t, options) {
  const worker = await startMockWorker({ script: counting, ...options });
  t.teardown(worker.close);
  return worker;
}

/** Resolves once all of `workers` are connected. */
export async function startPool(t, workers, { resolver, ...options } = {}) {
  const logs = [];
  const registry = new Registry();
  const logger = pino({}, { write: (line) => logs.push(JSON.parse(line)) });
  const pool = new Pool({ worker: workers.map(({ address }) => address), ...options }, { logger, registry, resolver });
  t.teardown(() => pool.close());
  await until(() => pool.roster.workers().length >= workers.length);
  const metric = async (name, label) => {
    const { values } = await registry.getSingleMetric(`tokenwire_gateway_${name}`).get();
    return values.find(({ labels }) => !label || Object.values(labels).includes(label)).value;
  };
  return { pool, logs, logger, metric };
}

/** Runs a job. Its `done` resolves to the job itself, once every choice is over or it has an `error`. */
export function runJob(pool, { n = 1, maxTokens = 4, affinity, timeoutMs, wantsNoMore, ...submission } = {}) {
  const job = { acceptances: 0, affinity, timeoutMs };
  job.submission = { requestId: 'job', promptIds: [5, 6, 7], sampling: { maxTokens }, ...submission };
  job.accepted = () => job.acceptances++;
  job.done = new Promise((resolve) => {
    job.fail = (error) => resolve(Object.assign(job, { error }));
    job.choices = Array.from({ length: n }, (_, choiceIndex) => ({
      choiceIndex,
      outputIds: [],
      update(update) {
        this.outputIds.push(...update.tokenIds);
        this.last = update;
        this.over = Boolean(update.finishReason || wantsNoMore?.(this));
        if (job.choices.every(({ over }) => over)) resolve(job);
        return this.over;
      },
    }));
  });
  job.outputs = job.choices.map(({ outputIds }) => outputIds);
  job.cancel = pool.run(job);
  return job;
}
