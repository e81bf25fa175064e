// The calls that carry kept weights to a worker and from it.
import type { Http2Server } from 'node:http2';
import { Readable, type Writable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import type { Server, ServerDuplexStream, ServerWritableStream } from '@grpc/grpc-js';
import type { v1 } from '../../proto/contract.js';
import { isWeightFile } from '../../proto/deltas/kept-deltas.js';
import { readSet, TRANSFER_WINDOW_BYTES, writeSet } from '../../proto/kept-sets.js';
import { Refusal } from '../ground/refusal.js';
import type { KeptCopies } from './kept-copies.js';

export type ReceiveCall = ServerDuplexStream<v1.ReceiveKeptRequest, v1.ReceiveKeptResponse.$Properties>;
export type ReadCall = ServerWritableStream<v1.ReadKeptRequest, v1.ReadKeptResponse.$Properties>;

export async function receiveKept(call: ReceiveCall, copies: KeptCopies): Promise<void> {
  // The stream must outlast its reading, to carry the status.
  const requests: AsyncIterableIterator<v1.ReceiveKeptRequest> = call.iterator({ destroyOnReturn: false });
  const set: v1.KeptSet | undefined = (await requests.next()).value?.set;
  if (!set) throw new Refusal('ReceiveKept must begin with a set.');
  async function* pieces() {
    for await (const { piece } of requests) if (piece) yield piece;
  }
  await copies.make(set, async (folder) => {
    call.write({});
    await writeSet(folder, pieces(), set.digest);
  });
}

export async function readKept(call: ReadCall, copies: KeptCopies, starting: string): Promise<void> {
  const { set } = call.request;
  if (!set) throw new Refusal('ReadKept needs a set.');
  const pieces = set.digest ? readSet(copies.folderOf(set)) : readSet(starting, isWeightFile);
  async function* responses() {
    for await (const piece of pieces) yield { piece };
  }
  await pipeline(Readable.from(responses(), { highWaterMark: 1 }), call as Writable, { end: false });
}

/** grpc-js has an option for a client's window, and none for a server's. */
export function widenWindow(server: Server): void {
  const inner = server as unknown as { createHttp2Server(...parameters: unknown[]): Http2Server };
  const create = inner.createHttp2Server.bind(server);
  inner.createHttp2Server = (...parameters) =>
    create(...parameters).on('session', (session) => {
      if (session.destroyed) return;
      session.settings({ initialWindowSize: TRANSFER_WINDOW_BYTES });
      session.setLocalWindowSize(TRANSFER_WINDOW_BYTES);
    });
}
