// Trainers retry any error blindly, so a loop of refusals has to show on the server.
import type { FastifyRequest } from 'fastify';
import { Counter, type Registry } from 'prom-client';
import type { ApiError } from '../../ground/errors.js';

const longestReason = 300;

export type RefusalRecorder = (request: FastifyRequest, error: ApiError) => void;

/** Logs and counts a request that is answered with an error status. */
export function refusalRecorder(registry: Registry): RefusalRecorder {
  const refusals = new Counter({
    name: 'tokenwire_gateway_refusals_total',
    help: 'Requests that were answered with an error status',
    labelNames: ['route', 'status'],
    registers: [registry],
  });
  return (request, error) => {
    // The route's pattern, since a client could make any number of series out of paths.
    const { url: route = 'unknown', config } = request.routeOptions;
    const { status } = error;
    const access = config?.access ?? 'api';
    refusals.inc({ route, status });
    // A probe fails as a matter of course while a model loads.
    const level = access === 'open' && status === 503 ? 'debug' : 'warn';
    const reason = reasonOf(error, access === 'admin').slice(0, longestReason);
    request.log[level]({ method: request.method, route, status, reason }, 'request refused');
  };
}

/**
 * The message without what it may quote of the request: a URL's query, all between quotation marks, and the words of a
 * parser, template, plug-in or engine, which follow a colon. Control routes carry no prompt, so those words stay there.
 */
function reasonOf({ message, param, code }: ApiError, isControl: boolean): string {
  if (code === 'model_not_found') return message;
  const unquoted = message.replace(/".*"/s, '"…"').replace(/\?\S+/g, '');
  const namesField = param !== null && message.startsWith(`${param}: `);
  return namesField || isControl ? unquoted : unquoted.replace(/: .*/s, '');
}
