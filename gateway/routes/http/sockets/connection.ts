// One WebSocket. Each message is a request of its own, with the headers, URL and key of the handshake.
import type { Socket } from 'node:net';
import type { FastifyRequest } from 'fastify';
import type { WebSocket } from 'ws';
import type { ApiError } from '../../../ground/errors.js';
import type { JsonDocument } from '../../../ground/json/document.js';
import { randomId } from '../../../ground/random-id.js';
import { nextSlice } from '../../../ground/time-slices.js';
import type { BodyClaim } from '../body-budget.js';
import { noRoom } from '../body-intake.js';
import type { Drain } from '../drain.js';
import { keepAliveMs } from '../event-stream.js';
import { toApiError } from '../server.js';
import { MessageIntake } from './message-intake.js';
import { line, SocketEvents } from './socket-events.js';

/** What a dialect makes of one connection's messages. */
export interface SocketDialect {
  /** Messages in one lane are answered in turn, and those in different lanes at once. */
  laneOf(message: unknown): string | undefined;
  /** Ends `events` sooner or later, or rejects before it has written any. */
  answer(request: FastifyRequest, events: SocketEvents, hangUp: AbortSignal): Promise<void>;
  errorEvent(error: ApiError, lane: string | undefined): object;
  close(): void;
}

/** With this many messages unanswered, no more are read. */
const mostUnanswered = 64;
const idleMs = 3_600_000;
/** How long a client has to answer our close. */
const closingMs = 1000;
const closeCodes = { normal: 1000, policy: 1008, restart: 1012, later: 1013 };

/** These name one request, so they cannot hold for every message. */
const singleUse = {
  'x-request-id': undefined,
  'x-override-rid': undefined,
  'idempotency-key': undefined,
  'x-stainless-retry-count': undefined,
};

export class Connection {
  private readonly socket: Socket;
  private readonly intake: MessageIntake;
  private readonly lanes = new Map<string | undefined, Promise<void>>();
  /** One for each message that is unanswered. */
  private readonly hangUps = new Set<AbortController>();
  /** Messages are parsed in the order in which they came. */
  private parsing = Promise.resolve();
  private holds = 0;
  private releaseBacklog: (() => void) | undefined;
  private usedAt = performance.now();

  constructor(
    private readonly webSocket: WebSocket,
    private readonly handshake: FastifyRequest,
    private readonly dialect: SocketDialect,
    private readonly options: { stallMs: number; drain: Drain },
  ) {
    const { intake } = handshake.server.bodies;
    this.socket = handshake.raw.socket.setMaxListeners(0);
    this.intake = new MessageIntake(webSocket, this.socket, intake, {
      message: (...message) => this.receive(...message),
      broken: (error) => void this.breakOff(error),
      hold: () => this.hold(),
    });
    // The pings keep a healthy socket active, so this fires only when writes have stopped moving.
    this.socket.setTimeout(options.stallMs, () => webSocket.terminate());
    const pulse = setInterval(() => this.beat(), Math.min(keepAliveMs, options.stallMs / 4, intake.timeoutMs / 4));
    const untrack = options.drain.track({ retire: () => this.retire(), destroy: () => webSocket.terminate() });
    webSocket.on('ping', () => this.regulate());
    this.socket.on('drain', () => this.regulate());
    webSocket.on('close', () => {
      clearInterval(pulse);
      for (const hangUp of this.hangUps) hangUp.abort();
      untrack();
      dialect.close();
    });
  }

  private get open(): boolean {
    return this.webSocket.readyState === this.webSocket.OPEN;
  }

  private get idle(): boolean {
    return this.hangUps.size === 0 && !this.intake.busy;
  }

  private receive(bytes: Buffer, claim: BodyClaim, admitted: Promise<boolean>): void {
    const hangUp = new AbortController();
    if (!this.open) hangUp.abort();
    this.hangUps.add(hangUp);
    this.regulate();
    const request = this.newRequest(bytes.length);
    const done = () => {
      claim.shrink(0);
      request.loan.end();
      this.hangUps.delete(hangUp);
      this.usedAt = performance.now();
      this.regulate();
      if (this.options.drain.begun) this.retire();
    };
    this.parsing = this.parsing.then(async () => {
      try {
        if (!(await admitted)) throw noRoom();
        await nextSlice('arrivals');
        request.document = await this.parse(bytes);
        request.body = request.document.value;
        const lane = this.dialect.laneOf(request.body);
        this.enqueue(lane, () => this.answer(request, lane, hangUp.signal).then(done));
      } catch (error) {
        await this.refuse(request, error, undefined);
        done();
      }
    });
  }

  /** The reader may take a large buffer over, which must then be the message's own. */
  private parse(bytes: Buffer): JsonDocument | Promise<JsonDocument> {
    return this.handshake.server.bodies.parse(bytes.length === bytes.buffer.byteLength ? bytes : Buffer.from(bytes));
  }

  private newRequest(bodyBytes: number): FastifyRequest {
    const { handshake } = this;
    const request = Object.create(handshake, { headers: { value: { ...handshake.headers, ...singleUse } } });
    const loan = handshake.server.bodies.intake.loan();
    return Object.assign(request, { id: randomId(), arrivedAt: performance.now(), bodyBytes, loan });
  }

  private enqueue(lane: string | undefined, task: () => Promise<void>): void {
    const last = (this.lanes.get(lane) ?? Promise.resolve()).then(task).then(() => {
      if (this.lanes.get(lane) === last) this.lanes.delete(lane);
    });
    this.lanes.set(lane, last);
  }

  /** Never rejects. */
  private async answer(request: FastifyRequest, lane: string | undefined, hangUp: AbortSignal): Promise<void> {
    if (hangUp.aborted) return;
    const events = new SocketEvents(this.webSocket, this.socket, hangUp);
    try {
      await this.dialect.answer(request, events, hangUp);
      await events.over;
    } catch (error) {
      await this.refuse(request, error, lane);
    }
  }

  private async refuse(request: FastifyRequest, cause: unknown, lane: string | undefined): Promise<void> {
    const error = toApiError(cause, request.log);
    await request.server.refusals.note(request, cause instanceof Error ? cause : error);
    this.webSocket.send(line(this.dialect.errorEvent(error, lane)).trimEnd());
  }

  private async breakOff(error: ApiError): Promise<void> {
    if (!this.open) return;
    this.hold();
    await this.refuse(this.newRequest(0), error, undefined);
    this.close(error.kind === 'overloaded' ? closeCodes.later : closeCodes.policy, error.code ?? error.kind);
  }

  private hold(): () => void {
    if (this.holds++ === 0) this.webSocket.pause();
    return () => {
      if (--this.holds === 0) this.webSocket.resume();
    };
  }

  /** A client that is far ahead of its answers, or does not read them, is not read from either. */
  private regulate(): void {
    if (this.hangUps.size >= mostUnanswered || this.socket.writableNeedDrain) this.releaseBacklog ??= this.hold();
    else {
      this.releaseBacklog?.();
      this.releaseBacklog = undefined;
    }
  }

  private beat(): void {
    if (!this.open) return;
    if (this.socket.writableLength === 0) this.webSocket.ping();
    // After a long turn of the event loop, timers run before the sockets are read.
    setImmediate(() => this.intake.checkProgress());
    if (this.idle && performance.now() - this.usedAt > idleMs) this.close(closeCodes.normal, 'idle');
  }

  private retire(): void {
    if (this.idle) this.close(closeCodes.restart, 'The gateway is shutting down');
  }

  /** Replies that have not left yet get their time, and the socket's timeout ends those that never do. */
  private close(code: number, reason: string): void {
    if (!this.open) return;
    this.webSocket.close(code, reason);
    this.socket.write('', () => setTimeout(() => this.webSocket.terminate(), closingMs).unref());
  }
}
