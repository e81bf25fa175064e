// What the routes that change weights have in common.
import type { FastifyReply, FastifyRequest } from 'fastify';
import { z } from 'zod';
import { ApiError } from '../../ground/errors.js';

export const folder = z.string().min(1).max(4096);
/** A trainer's step number may come as a number. */
export const label = z.union([z.string().min(1).max(256), z.int()]);

/** SGLang's clients read `success` and `message` of a failed update, so those go beside the usual error. */
export function errorHandler(error: Error, _request: FastifyRequest, reply: FastifyReply): void {
  if (!(error instanceof ApiError)) throw error;
  reply.code(error.status).send({ success: false, message: error.message, ...error.body });
}
