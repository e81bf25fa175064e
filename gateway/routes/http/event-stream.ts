import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { FastifyReply } from 'fastify';
import { stringifyLater } from '../../ground/json/stringify.js';
import { EventSink } from './event-sink.js';

export const doneFrame = 'data: [DONE]\n\n';

export function frame(data: unknown, event?: string): string {
  return `${event ? `event: ${event}\n` : ''}data: ${stringifyLater(data)}\n\n`;
}

/** Proxies close a connection that is silent for a minute or so, as one is while its request waits in a queue. */
export const keepAliveMs = 15_000;

/** Server-sent events. A reader that takes nothing for `stallMs` is cut off. */
export class EventStream extends EventSink {
  private readonly response: ServerResponse;
  /**
   * Node writes a chunk as four pieces on a later tick, which takes a quarter of a streamed token's cost, so chunks go
   * to the socket directly. An HTTP/1.0 reply has no chunks, and a pipelined one has no socket yet.
   */
  private readonly socket: Socket | null;
  private readonly keepAlive: NodeJS.Timeout;
  private silent = true;

  constructor(reply: FastifyReply, stallMs: number) {
    super();
    reply.hijack();
    reply.headers({
      'content-type': 'text/event-stream; charset=utf-8',
      'cache-control': 'no-cache',
      'x-accel-buffering': 'no',
    });
    this.response = reply.raw.writeHead(200, reply.getHeaders() as OutgoingHttpHeaders);
    this.response.flushHeaders();
    this.socket = this.response.chunkedEncoding ? this.response.socket : null;
    // The comments keep a healthy socket active, so this fires only when writes have stopped moving.
    this.response.setTimeout(stallMs, () => this.response.destroy());
    this.keepAlive = setInterval(
      () => {
        if (this.silent && this.complete && this.response.writableLength === 0) this.response.write(':\n\n');
        this.silent = true;
      },
      Math.min(keepAliveMs, stallMs / 4),
    );
    this.response.once('close', () => clearInterval(this.keepAlive));
  }

  get blocked(): boolean {
    const sink = this.socket ?? this.response;
    return sink.writableNeedDrain || sink.destroyed;
  }

  onDrain(listener: () => void): void {
    const sink = this.socket ?? this.response;
    sink.on('drain', listener);
    this.response.once('close', () => sink.off('drain', listener));
  }

  /** A frame that is incomplete cannot be followed by another, so the client then sees a broken connection. */
  end(frames: string): void {
    clearInterval(this.keepAlive);
    if (this.complete) this.response.end(frames);
    else this.response.destroy();
  }

  protected send(text: string): void {
    this.silent = false;
    if (this.socket) this.socket.write(`${Buffer.byteLength(text).toString(16)}\r\n${text}\r\n`);
    else this.response.write(text);
  }
}
