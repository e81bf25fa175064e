import websocket from '@fastify/websocket';
import type { FastifyRequest } from 'fastify';
import { Gauge, type Registry } from 'prom-client';
import { ApiError } from '../../../ground/errors.js';
import { limits } from '../../../ground/limits.js';
import type { Drain } from '../drain.js';
import { isFromWebPage } from '../local-caller.js';
import type { HttpServer } from '../server.js';
import { Connection, type SocketDialect } from './connection.js';

/** Makes a URL take WebSockets. `open` is called for each. */
export type AddSocketRoute = (url: string, summary: string, open: () => SocketDialect) => void;

/** Must come before any hook that can refuse a request, or a refused handshake's socket would stay open. */
export async function acceptSockets(
  server: HttpServer,
  registry: Registry,
  options: { stallMs: number; drain: Drain },
): Promise<AddSocketRoute> {
  await server.register(websocket, {
    options: { maxPayload: limits.bodyBytes },
    // The drain closes each socket, once its replies have ended.
    preClose: (done) => done(),
    errorHandler(error, socket, request) {
      const refusal = protocolError(error);
      if (refusal) void server.refusals.note(request, refusal);
      else socket.terminate();
    },
  });
  new Gauge({
    name: 'tokenwire_gateway_websockets',
    help: 'Open WebSockets',
    registers: [registry],
    collect() {
      this.set(server.websocketServer.clients.size);
    },
  });
  return (url, summary, open) =>
    server.route({
      method: 'GET',
      url,
      schema: { summary },
      exposeHeadRoute: false,
      onRequest: refuseWebPages,
      wsHandler: (socket, request) => void new Connection(socket, request, open(), options),
      handler() {
        throw new ApiError(
          'invalid',
          'A GET here opens a WebSocket. A proxy must pass on the Upgrade and Connection headers.',
        );
      },
    });
}

/** A page can read a socket to any address, as it cannot an HTTP reply. It cannot send these headers. */
async function refuseWebPages({ headers }: FastifyRequest): Promise<void> {
  if (!isFromWebPage(headers) || headers.authorization?.match(/^Bearer /i) || headers['x-api-key']) return;
  throw new ApiError(
    'forbidden',
    'A web page may not open a WebSocket. Other clients: send a key, or no Origin.',
    null,
    'cross_site',
  );
}

/** What the library has refused, and answers by closing the socket. */
function protocolError({ code, message }: Error & { code?: string }): ApiError | undefined {
  if (code === 'WS_ERR_UNSUPPORTED_MESSAGE_LENGTH') return new ApiError('tooLarge', message);
  return code?.startsWith('WS_ERR_') ? new ApiError('invalid', message) : undefined;
}
