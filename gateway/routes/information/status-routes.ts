import type { FastifyRequest } from 'fastify';
import { prometheusContentType, type Registry } from 'prom-client';
import type { ServedModel } from '../../fleet/served-model.js';
import type { ServedModels } from '../../fleet/served-models.js';
import { ApiError } from '../../ground/errors.js';
import type { HttpServer } from '../http/server.js';
import { vllmMetrics } from './vllm-metrics.js';

export interface StatusDeps {
  models: ServedModels;
  draining(): boolean;
  /** Has the metrics that belong to no model. */
  registry: Registry;
}

/** Whether a request would be served, or would be after a broadcast or an update, which no trainer sends to an unhealthy engine. */
const isServing = ({ pool, fleet, source }: ServedModel) =>
  (pool.ready || pool.roster.awaitsBroadcast || fleet.supply.awaitsUpdate) && source.loaded;

export function addStatusRoutes(server: HttpServer, { models, draining, registry }: StatusDeps): void {
  /** These routes need no key and never wait, so they take only the names that the metrics show. */
  const chosen = ({ query }: FastifyRequest) => {
    const { model = 'default' } = query as { model?: string };
    const served = models.sole || model === 'default' ? models.first : models.named(model);
    if (served) return served;
    throw new ApiError('notFound', 'Name `default`, or a model that --worker names.', 'model', 'model_not_found');
  };
  const open = (summary: string) => ({ schema: { summary }, config: { access: 'open' as const } });
  const answer = (needsWorker: boolean) => async (request: FastifyRequest) => {
    const served = chosen(request);
    if (draining()) throw new ApiError('unavailable', 'The gateway is shutting down');
    if (!served.pool.roster.informed)
      throw new ApiError('unavailable', "The fleet's state has not yet been read from the store");
    if (needsWorker && !isServing(served)) throw new ApiError('unavailable', 'No worker is available');
    return { status: 'ok' };
  };
  for (const url of ['/health', '/health_generate'])
    server.get(url, open('200 once a request would be served'), answer(true));
  server.get(
    '/ready',
    open("200 once the fleet's state is known, until shutdown; a request may wait for a worker"),
    answer(false),
  );
  server.get('/metrics', open('Prometheus metrics'), async (request, reply) => {
    const parts = await Promise.all([registry.metrics(), models.metrics(), vllmMetrics(chosen(request))]);
    return reply.type(prometheusContentType).send(parts.join(''));
  });
  server.get('/openapi.json', open('This document'), async () => server.swagger());
}
