import { once } from 'node:events';
import { createServer, type Server } from 'node:http';
import { Counter, collectDefaultMetrics, exponentialBuckets, Gauge, Histogram, Registry } from 'prom-client';
import type { v1 } from '../../proto/contract.js';
import type { BackendCounters } from '../backends/backend.js';

/** What is measured as sequences pass. */
export interface SequenceMetrics {
  queueTime: Histogram;
  timeToFirstToken: Histogram;
  timePerToken: Histogram;
  ended: Counter<'outcome'>;
  refused: Counter<'code'>;
}

/** What is read when Prometheus asks. */
export interface MetricSources {
  status(): v1.WorkerStatus;
  counters(): BackendCounters;
}

export function createMetrics(sources: MetricSources): SequenceMetrics & { registry: Registry } {
  const registry = new Registry();
  const named = (name: string, help: string) => ({ name: `tokenwire_worker_${name}`, help, registers: [registry] });
  const seconds = (name: string, help: string) =>
    new Histogram({ ...named(name, help), buckets: exponentialBuckets(0.001, 2, 20) });
  const gauge = (name: string, help: string, read: (status: v1.WorkerStatus) => number) =>
    new Gauge({
      ...named(name, help),
      collect() {
        this.set(read(sources.status()));
      },
    });
  const total = (name: string, help: string, read: (counters: BackendCounters) => number) =>
    new Counter({
      ...named(name, help),
      collect() {
        this.reset();
        this.inc(read(sources.counters()));
      },
    });

  gauge('slots', 'Sequences that can run at once.', (status) => status.slots);
  gauge('running_sequences', 'Sequences that have been admitted.', (status) => status.running);
  gauge('queued_sequences', 'Sequences that wait to be admitted.', (status) => status.queued);
  gauge('kv_cache_tokens', 'Tokens that the KV cache fits.', (status) => status.cache?.capacityTokens ?? 0);
  gauge('kv_cache_used_tokens', 'Of those, what running sequences hold.', (status) => status.cache?.usedTokens ?? 0);
  gauge('epoch', 'The epoch of the last fleet state that was applied.', (status) => status.state.epoch);
  total('steps_total', 'Model steps.', ({ steps }) => steps);
  total('prompt_tokens_total', 'Prompt tokens, cached or not.', ({ promptTokens }) => promptTokens);
  total('cached_tokens_total', 'Prompt tokens that came from the prefix cache.', ({ cachedTokens }) => cachedTokens);
  total('output_tokens_total', 'Sampled tokens.', ({ outputTokens }) => outputTokens);
  total('draft_proposed_tokens_total', 'Tokens that were drafted.', ({ proposedTokens = 0 }) => proposedTokens);
  total(
    'draft_accepted_tokens_total',
    'Of those, the ones that spared a step.',
    ({ acceptedTokens = 0 }) => acceptedTokens,
  );
  total('preemptions_total', 'Times that a sequence gave up its blocks.', ({ cache }) => cache?.preemptions ?? 0);
  return {
    registry,
    queueTime: seconds('queue_time_seconds', "From a sequence's arrival to its first step."),
    timeToFirstToken: seconds('time_to_first_token_seconds', "From a sequence's arrival to its first token."),
    timePerToken: seconds('time_per_output_token_seconds', "A sequence's mean time between tokens."),
    ended: new Counter({ ...named('sequences_total', 'Sequences that ended.'), labelNames: ['outcome'] }),
    refused: new Counter({ ...named('refusals_total', 'Submissions that were not queued.'), labelNames: ['code'] }),
  };
}

/** Serves `GET /metrics`, with the process's own metrics added. */
export async function serveMetrics(registry: Registry, host: string, port: number): Promise<Server> {
  collectDefaultMetrics({ register: registry });
  const server = createServer(async (request, response) => {
    if (request.url?.split('?')[0] !== '/metrics') response.writeHead(404).end();
    else response.writeHead(200, { 'content-type': registry.contentType }).end(await registry.metrics());
  });
  await once(server.listen(port, host), 'listening');
  return server;
}
