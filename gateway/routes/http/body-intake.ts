// Takes a body off its socket: within the budget, within the limit on its size, and only while it keeps coming.
import type { Readable } from 'node:stream';
import type { FastifyReply } from 'fastify';
import { ApiError } from '../../ground/errors.js';
import { mostBytesOf } from '../../ground/image.js';
import { limits } from '../../ground/limits.js';
import { type Lender, Loan } from '../../ground/loan.js';
import { Room } from '../../ground/room.js';
import { BodyBudget, type BodyClaim, classLimit } from './body-budget.js';

export interface IntakeOptions {
  /** In seconds: the time that a request's headers may take, and each `progressBytes` of its body. */
  uploadTimeout: number;
  bodyBudgetMib: number;
}

export const progressBytes = 2 ** 16;
/** How long a handler is taken to work on after its client has gone, if it never answers. */
const afterHangUp = { ms: 30_000, pollMs: 50 };

const tooLarge = () => new ApiError('tooLarge', `The request body exceeds ${limits.bodyBytes} bytes`);
export const stalled = () => new ApiError('stalled', 'The request body stopped coming (--upload-timeout)');

const unreadable = (error: unknown) =>
  error instanceof ApiError
    ? error
    : new ApiError('invalid', `The request body could not be read: ${(error as Error).message}`);

export function noRoom(): ApiError {
  const message = 'The gateway holds too many request bodies of this size (--body-budget-mib). Try again.';
  return new ApiError('overloaded', message, null, 'body_budget_full');
}

function noRoomForImages(): ApiError {
  const message = 'The gateway holds too many fetched or stored images (--body-budget-mib). Try again.';
  return new ApiError('overloaded', message, null, 'body_budget_full');
}

export class BodyIntake {
  /** Control calls have a budget of their own, since a paused fleet's requests wait for one. */
  private readonly budgets: Record<'control' | 'other', BodyBudget>;
  private readonly lender: Lender;
  readonly budgetBytes: number;
  readonly timeoutMs: number;

  constructor({ uploadTimeout, bodyBudgetMib }: IntakeOptions) {
    const bytes = bodyBudgetMib * 2 ** 20;
    this.budgets = { control: new BodyBudget(bytes / 4), other: new BodyBudget(bytes) };
    // Images claim the most that they could be while they load, which must not wait for every holder to finish.
    const room = new Room(bytes + mostBytesOf(limits.images));
    this.lender = { room, patience: () => this.patience(), refusal: noRoomForImages };
    this.budgetBytes = bytes;
    this.timeoutMs = uploadTimeout * 1000;
  }

  claim(kind: 'control' | 'other' = 'other'): BodyClaim {
    return this.budgets[kind].claim();
  }

  loan(): Loan {
    return new Loan(this.lender);
  }

  /** How long a body waits for room: long enough to outlast a holder that has stalled. */
  patience(): AbortSignal {
    return AbortSignal.timeout(Math.min(2 ** 31 - 1, Math.ceil(2 * this.timeoutMs)));
  }

  /** `payload` is the body after decompression. Its bytes count against the budget until the request has ended. */
  async read(reply: FastifyReply, payload: Readable): Promise<Buffer> {
    const { raw, routeOptions } = reply.request;
    const declared = payload === raw ? Number(raw.headers['content-length'] ?? Number.NaN) : Number.NaN;
    const claim = this.claim(routeOptions.config.access === 'admin' ? 'control' : 'other');
    let body: Buffer | undefined;
    try {
      if (declared > limits.bodyBytes) throw tooLarge();
      body = await this.collect(payload, declared, claim);
    } catch (error) {
      claim.shrink(0);
      reply.header('connection', 'close');
      throw unreadable(error);
    }
    if (!body) throw noRoom();
    claim.shrink(body.length);
    const loan = this.loan();
    reply.request.loan = loan;
    whenEnded(reply, () => {
      claim.shrink(0);
      loan.end();
    });
    return body;
  }

  /** A body of any size, for a reader that holds little of it at a time. */
  async *stream(reply: FastifyReply, payload: Readable): AsyncGenerator<Buffer> {
    try {
      yield* steadily(payload, this.timeoutMs);
    } catch (error) {
      throw unreadable(error);
    } finally {
      if (!payload.readableEnded && !reply.sent) reply.header('connection', 'close');
    }
  }

  /** Undefined if there is no room. The body is then still read, or a client that is sending would miss the answer. */
  private async collect(payload: Readable, declared: number, claim: BodyClaim): Promise<Buffer | undefined> {
    const patience = () => this.patience();
    let chunks: Buffer[] | undefined = [];
    let size = 0;
    for await (const chunk of steadily(payload, this.timeoutMs)) {
      size += chunk.length;
      if (size > limits.bodyBytes) throw tooLarge();
      // A body of unknown length claims the most of its class, and moves up as it outgrows that.
      if (chunks && size > claim.bytes && !(await claim.grow(declared || classLimit(size), patience))) {
        chunks = undefined;
        claim.shrink(0);
      }
      chunks?.push(chunk);
    }
    return chunks && Buffer.concat(chunks, size);
  }
}

/** A stream's chunks. It fails if `progressBytes` take longer than `timeoutMs`, not counting the reader's own time. */
async function* steadily(payload: Readable, timeoutMs: number): AsyncGenerator<Buffer> {
  const chunks: AsyncIterator<Buffer> = payload[Symbol.asyncIterator]();
  for (let bytes = 0, waited = 0; ; ) {
    const start = performance.now();
    let timer: NodeJS.Timeout | undefined;
    const next = await new Promise<IteratorResult<Buffer> | undefined>((resolve, reject) => {
      // After a long turn of the event loop, timers run before the sockets are read.
      timer = setTimeout(() => setImmediate(resolve, undefined), Math.max(0, timeoutMs - waited));
      chunks.next().then(resolve, reject);
    }).finally(() => clearTimeout(timer));
    if (!next) throw stalled();
    if (next.done) return;
    waited += performance.now() - start;
    bytes += next.value.length;
    if (bytes >= progressBytes) bytes = waited = 0;
    yield next.value;
  }
}

/** Calls `listener` once the connection is done with a request, and its handler is too. */
function whenEnded(reply: FastifyReply, listener: () => void): void {
  const { socket } = reply.request.raw;
  // A pipelined reply has no socket yet, and never closes if its connection does first.
  const sources = reply.raw.socket ? [reply.raw] : [reply.raw, socket.setMaxListeners(0)];
  const settle = (waitedMs: number) => {
    if (reply.sent || reply.raw.headersSent || waitedMs >= afterHangUp.ms) listener();
    else setTimeout(settle, afterHangUp.pollMs, waitedMs + afterHangUp.pollMs).unref();
  };
  const closed = () => {
    for (const source of sources) source.off('close', closed);
    settle(0);
  };
  if (socket.destroyed) closed();
  else for (const source of sources) source.on('close', closed);
}
