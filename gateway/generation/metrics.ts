import type { Logger } from 'pino';
import { Counter, exponentialBuckets, Gauge, Histogram, type Registry } from 'prom-client';
import { ApiError } from '../ground/errors.js';
import type { Generation } from './generation.js';
import { countTokens } from './usage.js';

/** Measures each generation, and logs one line at its end. */
export class GenerationMetrics {
  private readonly active;
  private readonly outcomes;
  private readonly tokens;
  private readonly firstToken;
  private readonly perToken;

  constructor(registry: Registry) {
    const metric = (name: string, help: string) => ({ name: `tokenwire_gateway_${name}`, help, registers: [registry] });
    this.active = new Gauge(metric('active_requests', 'Requests that are queued or generating'));
    this.outcomes = new Counter({
      ...metric('requests_total', 'Generation requests, by how they ended'),
      labelNames: ['route', 'outcome'],
    });
    this.tokens = new Counter({ ...metric('tokens_total', 'Prompt, cached and output tokens'), labelNames: ['kind'] });
    this.firstToken = new Histogram({
      ...metric('time_to_first_token_seconds', "From a request's submission to its first token"),
      buckets: exponentialBuckets(0.005, 2, 17),
    });
    this.perToken = new Histogram({
      ...metric('time_per_token_seconds', "A request's mean time between two tokens of its longest choice"),
      buckets: exponentialBuckets(0.001, 2, 14),
    });
  }

  observe(generation: Generation, route: string, log: Logger): void {
    const submitted = performance.now();
    let first = 0;
    const awaitFirstToken = () => {
      if (!generation.records.some((record) => record.ids.length > 0)) return false;
      first = performance.now();
      this.firstToken.observe((first - submitted) / 1000);
      return true;
    };
    this.active.inc();
    generation.watch(awaitFirstToken);
    generation.over.then(() => {
      const now = performance.now();
      const counts = countTokens(generation);
      const longest = generation.records.reduce((most, record) => Math.max(most, record.ids.length), 0);
      const outcome = generation.error instanceof ApiError ? generation.error.kind : generation.state;
      if (longest > 1) this.perToken.observe((now - first) / 1000 / (longest - 1));
      this.active.dec();
      this.outcomes.inc({ route, outcome });
      this.tokens.inc({ kind: 'prompt' }, counts.promptTokens);
      this.tokens.inc({ kind: 'cached' }, counts.cachedTokens);
      this.tokens.inc({ kind: 'output' }, counts.outputTokens);
      log.info({ route, outcome, ...counts, ms: Math.round(now - submitted) }, 'request ended');
    });
  }
}
