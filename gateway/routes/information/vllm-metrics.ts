// The pool's load under vLLM's names, from which prime-rl and TRL decide how many rollouts to run at once.
import { Counter, Gauge, Registry } from 'prom-client';
import type { ServedModel } from '../../fleet/served-model.js';

/**
 * Each worker is an engine, since one full cache matters even if the others are empty. Its label and its values come
 * from the worker itself, so scrapes that a load balancer spreads over gateways agree, and no counter jumps.
 */
export async function vllmMetrics({ fleet, pool, model }: ServedModel): Promise<string> {
  const { workers } = await fleet.survey();
  if (!pool.roster.described) return '';
  const [model_name] = (await model()).names;

  // A new registry for each scrape keeps no series of a worker that has gone.
  const registry = new Registry();
  const series = (name: string, help: string, ...labels: string[]) => ({
    name: `vllm:${name}`,
    help,
    labelNames: ['engine', 'model_name', ...labels],
    registers: [registry],
  });
  const running = new Gauge(series('num_requests_running', 'Sequences that have been admitted'));
  const waiting = new Gauge(series('num_requests_waiting', 'Sequences that wait to be admitted'));
  const usage = new Gauge(series('kv_cache_usage_perc', 'The share of the KV cache that running sequences hold'));
  const preemptions = new Counter(series('num_preemptions_total', 'Times that a sequence gave up its blocks'));
  const size = new Gauge(series('cache_config_info', 'The size of the KV cache, as a label', 'kv_cache_size_tokens'));

  if (pool.heldSequences > 0) waiting.set({ engine: 'gateway', model_name }, pool.heldSequences);
  for (const { status } of workers) {
    const labels = { engine: status.instance, model_name };
    running.set(labels, status.running);
    waiting.set(labels, status.queued);
    if (!status.cache?.capacityTokens) continue;
    usage.set(labels, status.cache.usedTokens / status.cache.capacityTokens);
    preemptions.inc(labels, status.cache.preemptions);
    size.set({ ...labels, kv_cache_size_tokens: status.cache.capacityTokens }, 1);
  }
  return registry.metrics();
}
