import { Readable } from 'node:stream';
import type { FastifyReply } from 'fastify';
import { jsonPieces, takeChunk } from '../../ground/json/stringify.js';
import { nextSlice } from '../../ground/time-slices.js';

const chunkLength = 128 * 1024;

/**
 * Sends JSON of any size. A large reply is serialized a chunk at a time, as fast as its client reads it and with other
 * work in between. A client that takes nothing for `stallMs` is cut off.
 */
export function sendJson(reply: FastifyReply, value: unknown, stallMs: number): FastifyReply {
  const pieces = jsonPieces(value)[Symbol.iterator]();
  const nextChunk = () => takeChunk(pieces, chunkLength);
  async function* chunksFrom(first: string) {
    for (let chunk = first; chunk; chunk = nextChunk()) {
      yield chunk;
      await nextSlice();
    }
  }
  const first = nextChunk();
  reply.raw.setTimeout(stallMs, () => reply.raw.destroy());
  reply.type('application/json; charset=utf-8');
  return reply.send(
    first.length < chunkLength ? Buffer.from(first) : Readable.from(chunksFrom(first), { objectMode: false }),
  );
}
