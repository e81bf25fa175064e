import type { OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { Socket } from 'node:net';
import type { FastifyReply } from 'fastify';
import { stringifyJson } from '../../ground/json/stringify.js';

export const doneFrame = 'data: [DONE]\n\n';

export function frame(data: unknown, event?: string): string {
  return `${event ? `event: ${event}\n` : ''}data: ${stringifyJson(data)}\n\n`;
}

/** Proxies close a connection that is silent for a minute or so, as one is while its request waits in a queue. */
const keepAliveMs = 15_000;

/** Server-sent events. A reader that takes nothing for `stallMs` is cut off. */
export class EventStream {
  private readonly response: ServerResponse;
  /**
   * Node writes a chunk as four pieces on a later tick, which takes a quarter of a streamed token's cost, so chunks go
   * to the socket directly. An HTTP/1.0 reply has no chunks, and a pipelined one has no socket yet.
   */
  private readonly socket: Socket | null;
  private readonly keepAlive: NodeJS.Timeout;
  private silent = true;

  constructor(reply: FastifyReply, stallMs: number) {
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
        if (this.silent && this.response.writableLength === 0) this.response.write(':\n\n');
        this.silent = true;
      },
      Math.min(keepAliveMs, stallMs / 4),
    );
    this.response.once('close', () => clearInterval(this.keepAlive));
  }

  /** While the reader is behind, nothing more should be written. */
  get blocked(): boolean {
    return (this.socket ?? this.response).writableNeedDrain;
  }

  onDrain(listener: () => void): void {
    const sink = this.socket ?? this.response;
    sink.on('drain', listener);
    this.response.once('close', () => sink.off('drain', listener));
  }

  write(frames: string): void {
    if (!frames) return;
    this.silent = false;
    if (this.socket) this.socket.write(`${Buffer.byteLength(frames).toString(16)}\r\n${frames}\r\n`);
    else this.response.write(frames);
  }

  end(frames: string): void {
    clearInterval(this.keepAlive);
    this.response.end(frames);
  }
}
