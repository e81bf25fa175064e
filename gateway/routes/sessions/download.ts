// Sends an export, which counts as one only if it reaches its client.
import type { Socket } from 'node:net';
import { Readable } from 'node:stream';
import type { FastifyReply } from 'fastify';
import { z } from 'zod';
import type { Download } from '../../conversations/sessions/downloads.js';

export const peekField = z
  .stringbool()
  .default(false)
  .describe('Reads without letting a full store evict the sessions');

/** For each connection, the last export that it carried, and how many bytes of requests had come by then. */
const lastExports = new WeakMap<Socket, { bytesRead: number; revoke(): void }>();

/** A client that takes nothing for `stallMs` is cut off. */
export function sendDownload(
  reply: FastifyReply,
  download: Download,
  { peek, stallMs }: { peek: boolean; stallMs: number },
): FastifyReply {
  const { raw } = reply;
  const { socket } = reply.request;
  let counted: Promise<void> | undefined;
  const revoke = () => void counted?.then(() => download.setExported(false));
  // It is counted before the reply ends, so a client that has it all can rely on the room.
  async function* chunks() {
    yield* download.chunks;
    if (peek || socket.destroyed) return;
    counted = download.setExported(true);
    await counted;
  }
  raw.once('close', () => (raw.writableFinished && !socket.errored ? revokeOnReset(socket, revoke) : revoke()));
  raw.setTimeout(stallMs, () => raw.destroy());
  return reply.send(Readable.from(chunks(), { objectMode: false }));
}

/** Megabytes can wait in the kernels' buffers. A client that leaves without reading them resets the connection. */
function revokeOnReset(socket: Socket, revoke: () => void): void {
  if (!lastExports.has(socket)) watchReset(socket);
  lastExports.set(socket, { bytesRead: socket.bytesRead, revoke });
}

function watchReset(socket: Socket): void {
  socket.once('error', () => {
    const last = lastExports.get(socket);
    if (last?.bytesRead === socket.bytesRead) last.revoke();
  });
}
