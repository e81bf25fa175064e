import type { IncomingMessage, Server, ServerResponse } from 'node:http';
import type { Readable } from 'node:stream';
import compress from '@fastify/compress';
import fastify, {
  type FastifyBaseLogger,
  type FastifyError,
  type FastifyInstance,
  type FastifyReply,
  type FastifyRequest,
} from 'fastify';
import type { ZodTypeProvider } from 'fastify-type-provider-zod';
import type { Registry } from 'prom-client';
import type { z } from 'zod';
import { ApiError } from '../../ground/errors.js';
import type { JsonDocument } from '../../ground/json/document.js';
import { stringifyJson } from '../../ground/json/stringify.js';
import { limits } from '../../ground/limits.js';
import type { Loan } from '../../ground/loan.js';
import { randomId } from '../../ground/random-id.js';
import { inBurst, nextSlice, noteConnection } from '../../ground/time-slices.js';
import { ignoredFields, validate } from '../../ground/validation.js';
import type { TextThreads } from '../../resources/text/threads.js';
import { bodyReader } from './body.js';
import { BodyIntake, type IntakeOptions } from './body-intake.js';
import { refusalRecorder } from './refusals.js';
import { SelectiveUpgrade } from './sockets/upgrade.js';

/** The fastify instance that routes are added to. A route's zod schemas validate it, type it and document it. */
export type HttpServer = FastifyInstance<Server, IncomingMessage, ServerResponse, FastifyBaseLogger, ZodTypeProvider>;

type RefusalListener = (request: FastifyRequest, error: Error) => unknown;

declare module 'fastify' {
  interface FastifyInstance {
    /** How bodies are taken in and parsed, and so a socket's messages too. */
    bodies: { intake: BodyIntake; parse: ReturnType<typeof bodyReader> };
    /** Tells the listeners of each request or message that is answered with an error. */
    refusals: { listen(listener: RefusalListener): void; note(request: FastifyRequest, error: Error): Promise<void> };
  }
  interface FastifyContextConfig {
    /** Which key a route needs: none, an API key (the default), or the admin key. */
    access?: 'open' | 'api' | 'admin';
    /** Whether a request has a pass of the route's own, and so needs no key. */
    admits?(request: FastifyRequest): boolean;
    /** The body is no JSON, and the handler gets it as a stream. */
    streamsBody?: boolean;
    /** Replaces OpenAI's error shape. */
    errorBody?(error: ApiError, requestId: string): object;
  }
  interface FastifyRequest {
    /** The body as the client wrote it. */
    document: JsonDocument;
    /** When its body had come, on `performance`'s clock. */
    arrivedAt: number;
    bodyBytes: number;
    /** Every request with a body has one. */
    loan: Loan;
  }
}

export interface ServerOptions extends IntakeOptions {
  /** In seconds. It must exceed the load balancer's, or that one sends requests into closing sockets. */
  keepAliveTimeout: number;
}

export async function createServer(
  options: ServerOptions,
  logger: FastifyBaseLogger,
  registry: Registry,
  threads: TextThreads,
): Promise<HttpServer> {
  const recordRefusal = refusalRecorder(registry);
  const uploadMs = Math.ceil(options.uploadTimeout * 1000);
  const server = fastify({
    loggerInstance: logger,
    logController: new fastify.LogController({ disableRequestLogging: true, requestIdLogLabel: 'requestId' }),
    genReqId: (request) => String(request.headers['x-request-id'] || randomId()).slice(0, limits.nameCharacters),
    http: {
      IncomingMessage: SelectiveUpgrade as typeof IncomingMessage,
      headersTimeout: uploadMs,
      // A body's time is the intake's to judge, since it may have to wait for room.
      requestTimeout: 0,
      connectionsCheckingInterval: Math.ceil(uploadMs / 4),
    },
    keepAliveTimeout: options.keepAliveTimeout * 1000,
    // Our own compilers are set below. Without this, fastify would still load Ajv and fast-json-stringify.
    schemaController: { compilersFactory: { buildValidator: noCompiler, buildSerializer: noCompiler } },
    return503OnClosing: false,
    routerOptions: { ignoreTrailingSlash: true, ignoreDuplicateSlashes: true, maxParamLength: 4096 },
    // These come before any route, so no hook runs for them.
    frameworkErrors: (error, request, reply) => {
      recordRefusal(request, clientError(error) ?? hiddenError());
      sendError(reply, error);
    },
  }).withTypeProvider<ZodTypeProvider>();

  // The limit on a body holds for what it is decompressed to. Replies are not compressed.
  await server.register(compress, { globalCompression: false });
  // Every body is JSON, whatever its content type says: `curl -d` calls it a form.
  server.removeAllContentTypeParsers();
  server.addContentTypeParser('*', (_request, payload, done) => done(null, payload));
  server.decorateRequest('document');
  server.decorateRequest('arrivedAt', 0);
  server.decorateRequest('bodyBytes', 0);
  server.decorateRequest('loan');
  server.server.on('connection', noteConnection);
  const intake = new BodyIntake(options);
  const readBody = bodyReader(threads);
  server.decorate('bodies', { intake, parse: readBody });
  server.addHook('onRequest', async (request, reply) => {
    reply.header('x-request-id', request.id);
    if (request.routeOptions.config.access || !inBurst()) return;
    // Node reads all of a burst's sockets in one turn of the loop, so their bodies are left for later.
    const at = performance.now();
    await nextSlice('arrivals');
    if (request.raw.complete) request.arrivedAt = at;
  });
  server.addHook('preValidation', async (request, reply) => {
    if (request.routeOptions.config.streamsBody) return;
    request.body &&= await intake.read(reply, request.body as Readable);
    if (!request.routeOptions.schema?.body) return;
    const queued = request.arrivedAt > 0;
    request.arrivedAt ||= performance.now();
    // Probes and control calls do not queue behind a burst.
    if (!request.routeOptions.config.access && !queued) await nextSlice('arrivals');
    const body = request.body as Buffer | undefined;
    request.bodyBytes = body?.length ?? 0;
    request.document = await readBody(body);
    request.body = request.document.value;
  });
  server.setValidatorCompiler<z.ZodType>(({ schema }) => (input) => {
    try {
      return { value: validate(schema, input) };
    } catch (error) {
      return { error: error as Error };
    }
  });
  server.addHook('preHandler', async (request, reply) => {
    const ignored = ignoredFields(request.document?.value, request.body);
    if (ignored.length > 0) reply.header('x-ignored-fields', headerList(ignored));
    // Validating a large body is a slice's work.
    if (request.bodyBytes > 2 ** 18) await nextSlice();
  });

  server.setSerializerCompiler(() => stringifyJson);
  server.setReplySerializer(stringifyJson);
  const listeners: RefusalListener[] = [
    (request, error) => recordRefusal(request, clientError(error) ?? hiddenError()),
  ];
  server.decorate('refusals', {
    listen: (listener) => void listeners.push(listener),
    note: async (request, error) => void (await Promise.allSettled(listeners.map((each) => each(request, error)))),
  });
  // A hook, so that it also sees the errors of routes that have a handler of their own.
  server.addHook('onError', (request, _reply, error) => server.refusals.note(request, error));
  server.setErrorHandler((error, _request, reply) => sendError(reply, error));
  server.setNotFoundHandler((request) => {
    throw new ApiError('notFound', `There is no route ${request.method} ${request.url.split('?')[0]}`);
  });
  return server;
}

/** What the client is told of an error. One that was not meant for it is logged instead. */
export function toApiError(error: unknown, log: FastifyBaseLogger): ApiError {
  const told = clientError(error);
  if (!told) log.error({ err: error }, 'request failed');
  return told ?? hiddenError();
}

const hiddenError = () => new ApiError('internal', 'Internal server error');

function clientError(error: unknown): ApiError | undefined {
  if (error instanceof ApiError) return error;
  const { statusCode = 500, message } = error as FastifyError;
  if (statusCode === 415) return new ApiError('unsupportedMedia', message);
  return statusCode < 500 ? new ApiError('invalid', message) : undefined;
}

function sendError(reply: FastifyReply, cause: unknown): void {
  const error = toApiError(cause, reply.log);
  if (error.kind === 'overloaded' || error.kind === 'unavailable') reply.header('retry-after', '1');
  // Fastify writes its own `code` onto an error that a validator returns.
  const code = error.code === 'FST_ERR_VALIDATION' ? null : error.code;
  const ownShape = reply.request.routeOptions.config?.errorBody?.(error, reply.request.id);
  reply.code(error.status).send(ownShape ?? { error: { ...error.body.error, code } });
}

/** Names are the client's own text, so they are escaped and bounded. */
function headerList(names: string[]): string {
  return names
    .slice(0, 32)
    .map((name) => encodeURIComponent(name.slice(0, 64).toWellFormed()).slice(0, 96))
    .join(', ');
}

function noCompiler(): never {
  throw new Error('A route was added before the server had its schema compilers.');
}
