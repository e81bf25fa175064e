// An upload lives on the gateway that opened it. A load balancer may give its calls to any, which passes them on.
import { createHash, timingSafeEqual } from 'node:crypto';
import { isIPv6 } from 'node:net';
import { Readable } from 'node:stream';
import type { FastifyReply, FastifyRequest } from 'fastify';
import type { Home, Uploads } from '../../fleet/uploads.js';
import { ApiError } from '../../ground/errors.js';

const PASS = 'x-tokenwire-upload-pass';
const FIND_MS = 5000;

const idOf = ({ params }: FastifyRequest) => (params as { id: string }).id;
const hashed = (text: string) => createHash('sha256').update(text).digest();
const lost = (message: string) => new ApiError('notFound', message, null, 'upload_not_found');

/** Where the client, or its load balancer, has reached this gateway. */
export function originOf({ socket }: FastifyRequest): string {
  const address = (socket.localAddress ?? '').replace(/^::ffff:(?=\d+\.)|%.*/, '');
  return `http://${isIPv6(address) ? `[${address}]` : address}:${socket.localPort}`;
}

/** Whether another gateway has passed this call on, after checking its key. */
export function hasPass(request: FastifyRequest, uploads: Uploads): boolean {
  const [sent, pass] = [request.headers[PASS], uploads.passOf(idOf(request))];
  return Boolean(sent && pass && timingSafeEqual(hashed(String(sent)), hashed(pass)));
}

/** Answers a call for an upload that is not here. */
export async function forward(reply: FastifyReply, uploads: Uploads, body?: string | AsyncIterable<Buffer>) {
  const { request } = reply;
  const id = idOf(request);
  const home = request.headers[PASS] ? undefined : await uploads.homeOf(id);
  if (!home) throw lost('There is no such upload. It was deleted, has expired, or its gateway has ended.');
  const { Client } = await import('undici');
  // A commit takes as long as the workers do.
  const client = new Client(home.origin, { headersTimeout: 0 });
  reply.raw.once('close', () => client.destroy());
  const headers = { [PASS]: home.pass };
  // That address may be another server's on this side of a NAT, so no weights go there before it has shown the upload.
  const shown = await client
    .request({ method: 'GET', path: `/weights/uploads/${id}`, headers, signal: AbortSignal.timeout(FIND_MS) })
    .then((answer) => answer.body.json() as Promise<{ id?: string }>)
    .catch(() => undefined);
  if (shown?.id !== id) throw unreachable(home);

  const length = typeof body === 'object' ? declaredBytes(request) : undefined;
  try {
    const answer = await client.request({
      method: request.method,
      path: request.url,
      headers: { ...headers, ...(length !== undefined && { 'content-length': String(length) }) },
      body: typeof body === 'object' ? Readable.from(body, { objectMode: false }) : body,
    });
    const bytes = Buffer.from(await answer.body.arrayBuffer());
    if (!request.raw.complete) reply.header('connection', 'close');
    return reply.code(answer.statusCode).type('application/json').send(bytes);
  } catch (error) {
    if (error instanceof ApiError) throw error;
    throw new ApiError('unavailable', `The upload's gateway at ${home.origin} broke the call off. Try again.`);
  }
}

/** The length of a body, unless it is chunked or compressed. */
export function declaredBytes({ headers }: FastifyRequest): number | undefined {
  const length = headers['content-length'];
  return length === undefined || headers['content-encoding'] ? undefined : Number(length);
}

function unreachable({ origin }: Home): ApiError {
  return lost(
    `The upload was opened on the gateway at ${origin}, which has ended or cannot be reached from this one. Let gateways ` +
      "reach each other, or send all of an upload's calls to one of them.",
  );
}
