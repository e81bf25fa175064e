// Turns an HTTP request into the plain data that the floors below take.
import type { FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import type { Caller } from '../../generation/caller.js';
import { nameField } from '../../generation/settings/fields.js';
import { randomId } from '../../ground/random-id.js';

/** The fields that say which model a request is for, what it is called, and where and how long it may run. */
export const requestFields = {
  model: z.string().optional(),
  stream: z.boolean().optional(),
  rid: nameField.optional(),
  request_id: nameField.optional(),
  prompt_cache_key: z.string().optional(),
  session_id: z.string().optional().describe('A routing hint, which stores nothing'),
  routing_key: z.string().optional(),
  timeout: z.number().positive().max(2_000_000).optional().describe('Seconds until the request fails with a 504'),
};

export type RequestFields = z.infer<z.ZodObject<typeof requestFields>>;

const traceparentFormat = /^(?!ff)[\da-f]{2}-(?!0{32})[\da-f]{32}-(?!0{16})[\da-f]{16}-[\da-f]{2}$/;

export function callerOf({ request, raw }: FastifyReply, fields: Omit<RequestFields, 'rid'>): Caller {
  const hangUp = new AbortController();
  // The request's own `close` fires as soon as its body is read. The response's tells a hang-up.
  raw.once('close', () => raw.writableFinished || hangUp.abort());
  if (request.socket.destroyed) hangUp.abort();
  return callerFor(request, fields, hangUp.signal);
}

export function callerFor(request: FastifyRequest, fields: Omit<RequestFields, 'rid'>, signal: AbortSignal): Caller {
  const header = (name: string) => request.headers[name]?.toString();
  const traceparent = header('traceparent')?.match(traceparentFormat)?.[0];
  const { session } = request.params as { session?: string };
  const hints = ['x-session-id', 'x-smg-routing-key'].map(header);
  hints.push(fields.prompt_cache_key, fields.session_id, fields.routing_key);
  return {
    route: request.routeOptions.url ?? '',
    arrivedAt: request.arrivedAt,
    signal,
    loan: request.loan,
    stream: Boolean(fields.stream),
    affinity: hints.find(Boolean) ?? session,
    timeoutMs: fields.timeout && fields.timeout * 1000,
    traceparent,
    tracestate: traceparent && header('tracestate')?.slice(0, 512),
  };
}

/** The ID by which a request is logged and can be aborted. */
export function requestIdOf(request: FastifyRequest, fields: RequestFields): string {
  return fields.rid || (request.headers['x-request-id'] ? request.id : fields.request_id) || request.id;
}

/** An ID that cannot be guessed. It is the request's own, unless the client has chosen that. */
export function secretIdOf(request: FastifyRequest): string {
  return request.headers['x-request-id'] ? randomId() : request.id;
}
