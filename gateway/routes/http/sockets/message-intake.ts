// Holds a socket's messages to the rules for bodies: within the budget, and only while they keep coming.
import type { Socket } from 'node:net';
import type { WebSocket } from 'ws';
import type { ApiError } from '../../../ground/errors.js';
import { limits } from '../../../ground/limits.js';
import { type BodyClaim, classLimit } from '../body-budget.js';
import { type BodyIntake, noRoom, progressBytes, stalled } from '../body-intake.js';

/** A client's ping or pong has this much besides its data. */
const controlFrameBytes = 6;

export interface IntakeListener {
  /** `admitted` says whether the message has room, which its `claim` then keeps until that is shrunk. */
  message(bytes: Buffer, claim: BodyClaim, admitted: Promise<boolean>): void;
  /** A message cannot be read to its end, so neither can any other. */
  broken(error: ApiError): void;
  /** Stops reading until the result is called. */
  hold(): () => void;
}

/** A message on its way in. */
class Upload {
  bytes = 0;
  admitted = Promise.resolve(true);
  /** The size that has been asked for. */
  asked = 0;
  /** When it last made progress, and its size then. */
  mark = { at: performance.now(), bytes: 0 };

  constructor(readonly claim: BodyClaim) {}
}

/** The library gives a message only when it is whole, so its bytes are counted on the socket below. */
export class MessageIntake {
  private upload: Upload | undefined;

  constructor(
    private readonly webSocket: WebSocket,
    socket: Socket,
    private readonly intake: BodyIntake,
    private readonly listener: IntakeListener,
  ) {
    socket.prependListener('data', (chunk: Buffer) => this.count(chunk.length));
    for (const event of ['ping', 'pong'] as const) webSocket.on(event, (data: Buffer) => this.discount(data.length));
    webSocket.on('message', (bytes: Buffer) => {
      const upload = this.upload ?? new Upload(intake.claim());
      this.upload = undefined;
      this.reserve(upload, bytes.length, bytes.length);
      void upload.admitted.then(() => upload.claim.shrink(bytes.length));
      listener.message(bytes, upload.claim, upload.admitted);
    });
    webSocket.on('close', () => this.drop());
  }

  get busy(): boolean {
    return this.upload !== undefined;
  }

  /** To be called now and then. Time in which the socket was not read does not count. */
  checkProgress(): void {
    const { upload } = this;
    if (!upload) return;
    if (this.webSocket.isPaused) upload.mark.at = performance.now();
    else if (performance.now() - upload.mark.at > this.intake.timeoutMs) this.listener.broken(stalled());
  }

  private count(bytes: number): void {
    if (this.webSocket.readyState !== this.webSocket.OPEN) return;
    this.upload ??= new Upload(this.intake.claim());
    const { upload } = this;
    upload.bytes += bytes;
    if (upload.bytes - upload.mark.bytes < progressBytes) return;
    upload.mark = { at: performance.now(), bytes: upload.bytes };
    const size = Math.min(upload.bytes, limits.bodyBytes);
    if (size <= upload.asked) return;
    // Its length is not known, so it claims the most of its class.
    this.reserve(upload, size, classLimit(size));
    void upload.admitted.then((admitted) => admitted || this.upload !== upload || this.listener.broken(noRoom()));
  }

  private discount(dataBytes: number): void {
    if (!this.upload) return;
    this.upload.bytes -= dataBytes + controlFrameBytes;
    if (this.upload.bytes <= 0) this.drop();
  }

  private reserve(upload: Upload, size: number, wanted: number): void {
    if (size <= upload.asked) return;
    upload.asked = wanted;
    upload.admitted = upload.admitted.then((admitted) => {
      const grown = admitted && upload.claim.grow(wanted, () => this.intake.patience());
      return typeof grown === 'boolean' ? grown : grown.finally(this.listener.hold());
    });
  }

  private drop(): void {
    const { upload } = this;
    this.upload = undefined;
    void upload?.admitted.then(() => upload.claim.shrink(0));
  }
}
