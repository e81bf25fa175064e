import { createHash } from 'node:crypto';
import type { FastifyRequest } from 'fastify';
import { digest } from '../../conversations/sessions/history.js';
import type { RetryMarks } from '../../conversations/sessions/replay.js';
import type { TurnOfSession } from '../../conversations/token-turns.js';
import { invalid } from '../../ground/errors.js';
import { limits } from '../../ground/limits.js';
import { secretIdOf } from '../http/caller.js';

/** A route's two addresses: the plain one, and the one under a session's base URL. */
export const withSessionUrl = (url: string) => [url, `/sessions/:session${url}`];

/** The session that a request's URL names. It builds the prompt, so fields that would replace or cut one are refused. */
export function sessionOf(request: FastifyRequest, fields: { input_ids?: unknown; truncate_prompt_tokens?: unknown }) {
  const { session } = request.params as { session?: string };
  if (session === undefined) return undefined;
  if (!session || session.length > limits.nameCharacters) {
    throw invalid('session', `an ID has 1 to ${limits.nameCharacters} characters`);
  }
  for (const name of ['input_ids', 'truncate_prompt_tokens'] as const) {
    if (fields[name] !== undefined) throw invalid(name, 'cannot be used in a session');
  }
  return { id: session, retry: retryMarks(request), keyed: request.role() === 'session' };
}

/** The same for a route that takes prompts. */
export function turnOf(request: FastifyRequest, dialect: string): TurnOfSession | undefined {
  const session = sessionOf(request, {});
  return session && { dialect, id: secretIdOf(request), session };
}

function retryMarks({ headers, document, routeOptions }: FastifyRequest): RetryMarks {
  // `digest` copies what it is given, twice.
  const { text } = document;
  const body = text.length > limits.promptCharacters ? createHash('sha256').update(text).digest('base64') : text;
  return {
    body: digest([routeOptions.url, body]),
    idempotencyKey: headers['idempotency-key'] ? digest(headers['idempotency-key']) : undefined,
    retried: Number(headers['x-stainless-retry-count']) > 0,
  };
}
