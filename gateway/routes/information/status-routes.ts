import { prometheusContentType } from 'prom-client';
import { ApiError } from '../../ground/errors.js';
import type { HttpServer } from '../http/server.js';

export interface GatewayStatus {
  draining(): boolean;
  /** Whether it knows which weights the fleet should have. */
  informed(): boolean;
  /** Whether a request would be served, or would be after a broadcast, which no trainer sends to an unhealthy engine. */
  serving(): boolean;
}

export function addStatusRoutes(server: HttpServer, status: GatewayStatus, metrics: () => Promise<string>): void {
  const open = (summary: string) => ({ schema: { summary }, config: { access: 'open' as const } });
  const answer = (needsWorker: boolean) => async () => {
    if (status.draining()) throw new ApiError('unavailable', 'The gateway is shutting down');
    if (!status.informed()) throw new ApiError('unavailable', "The fleet's state has not yet been read from the store");
    if (needsWorker && !status.serving()) throw new ApiError('unavailable', 'No worker is available');
    return { status: 'ok' };
  };
  for (const url of ['/health', '/health_generate'])
    server.get(url, open('200 once a request would be served'), answer(true));
  server.get(
    '/ready',
    open("200 once the fleet's state is known, until shutdown; a request may wait for a worker"),
    answer(false),
  );
  server.get('/metrics', open('Prometheus metrics'), async (_request, reply) =>
    reply.type(prometheusContentType).send(await metrics()),
  );
  server.get('/openapi.json', open('This document'), async () => server.swagger());
}
