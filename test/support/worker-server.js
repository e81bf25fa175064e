/** The worker's real gRPC server in this process, over a backend of the test's choosing. */
import { ServerCredentials } from '@grpc/grpc-js';
import { pino } from 'pino';
import { v1 } from '#proto/contract.js';
import { startWorkerServer } from '#worker/service/worker-server.js';
import { workerClient } from './worker-client.js';

/** Returns the server, a client of it, and its log lines. */
export async function serveBackend(t, backend, options = {}) {
  const logs = [];
  const server = await startWorkerServer({
    backend,
    description: new v1.DescribeResponse({
      vocabSize: 1000,
      maxModelLen: backend.maxModelLen,
      logitsProcessors: ['loaded'],
    }),
    host: '127.0.0.1',
    port: 0,
    credentials: ServerCredentials.createInsecure(),
    folder: 'starting-weights',
    maxQueuedRequests: 1000,
    maxQueuedTokens: 1_000_000,
    heartbeatMs: 1000,
    stepTimeoutMs: 60_000,
    logger: pino({}, { write: (line) => logs.push(JSON.parse(line)) }),
    ...options,
  });
  t.teardown(() => server.close(0).then(() => backend.close()));
  return { server, logs, client: workerClient(t, server.port) };
}

/** A backend that notes its calls, as [name, ...arguments], and reports only what the test tells it to. */
export function scriptedBackend(overrides) {
  const calls = [];
  const noted =
    (name) =>
    async (...values) =>
      void calls.push([name, ...values]);
  return {
    device: 'scripted',
    slots: 2,
    maxModelLen: 100,
    calls,
    /** The process-wide attempts, in the order in which they were submitted. */
    attempts: [],
    ...Object.fromEntries(
      ['cancel', 'end', 'flushCache', 'stage', 'apply', 'close'].map((name) => [name, noted(name)]),
    ),
    listen(listener) {
      this.listener = listener;
    },
    submit({ sequences }) {
      this.attempts.push(...sequences.map(({ attempt }) => attempt));
    },
    report(report) {
      this.listener.report({
        accepted: [],
        started: [],
        updates: [],
        weightVersion: 'default',
        running: 0,
        queued: 0,
        ...report,
      });
    },
    stepAge: () => 0,
    counters: () => ({ steps: 7, promptTokens: 30, cachedTokens: 20, outputTokens: 5 }),
    ...overrides,
  };
}
