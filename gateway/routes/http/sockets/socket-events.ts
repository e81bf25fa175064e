import type { Socket } from 'node:net';
import type { WebSocket } from 'ws';
import { stringifyLater } from '../../../ground/json/stringify.js';
import { EventSink } from '../event-sink.js';

/** An event as a socket's sink takes it. */
export const line = (data: unknown) => `${stringifyLater(data)}\n`;

/** One reply on a socket that may carry several. Each line becomes a message. */
export class SocketEvents extends EventSink {
  /** Resolves once the reply has ended, or its client has gone. */
  readonly over: Promise<void>;
  private finish = () => {};
  private partial = '';

  constructor(
    private readonly webSocket: WebSocket,
    private readonly socket: Socket,
    hangUp: AbortSignal,
  ) {
    super();
    this.over = new Promise((resolve) => {
      this.finish = resolve;
      if (hangUp.aborted) resolve();
      else hangUp.addEventListener('abort', () => resolve());
    });
  }

  get blocked(): boolean {
    return this.socket.writableNeedDrain || this.webSocket.readyState !== this.webSocket.OPEN;
  }

  onDrain(listener: () => void): void {
    this.socket.on('drain', listener);
    void this.over.then(() => this.socket.off('drain', listener));
  }

  /** An event that is not whole has not been sent, and is dropped. */
  end(frames: string): void {
    this.partial = '';
    this.send(frames);
    this.finish();
  }

  protected send(text: string): void {
    const lines = text.split('\n');
    lines[0] = this.partial + lines[0];
    this.partial = lines.pop() as string;
    for (const message of lines) this.webSocket.send(message);
  }
}
