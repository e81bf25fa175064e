// What the control routes have in common.
import type { FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { ApiError } from '../../ground/errors.js';

export const folder = z.string().min(1).max(4096);
/** A trainer's step number may come as a number. */
export const label = z.union([z.string().min(1).max(256), z.int()]);

/**
 * A body or a query with these fields and no others, since a mistyped one would fall back to a default such as "abort
 * all". `peers` are those that vLLM or SGLang takes on the route, and that change nothing here.
 */
export function only<Shape extends z.ZodRawShape>(shape: Shape, ...peers: string[]) {
  const idle: object = Object.fromEntries(
    peers.map((name) => [name, z.unknown().optional().describe('Has no effect')]),
  );
  const error = (issue: z.core.$ZodRawIssue) =>
    issue.code === 'unrecognized_keys'
      ? `Unknown field "${issue.keys[0]?.slice(0, 64)}". This route takes: ${Object.keys(shape).join(', ') || 'none here'}.`
      : undefined;
  return z.strictObject({ ...idle, ...shape }, { error });
}

/** What any of SGLang's control calls may carry. */
export const SGLANG = ['rid', 'http_worker_ipc', 'control_id'];

export const noQuery = only({});

/** SGLang's clients read `success` and `message` of a failed update, so those go beside the usual error. */
export function errorHandler(error: Error, _request: FastifyRequest, reply: FastifyReply): void {
  if (!(error instanceof ApiError)) throw error;
  reply.code(error.status).send({ success: false, message: error.message, ...error.body });
}
