import { Readable } from 'node:stream';
import { setImmediate } from 'node:timers/promises';
import type { FastifyReply } from 'fastify';
import { jsonPieces } from '../../ground/json/stringify.js';

const chunkLength = 128 * 1024;

/**
 * Sends JSON of any size. A large reply is serialized a chunk at a time, as fast as its client reads it and with other
 * work in between. A client that takes nothing for `stallMs` is cut off.
 */
export function sendJson(reply: FastifyReply, value: unknown, stallMs: number): FastifyReply {
  const pieces = jsonPieces(value)[Symbol.iterator]();
  const nextChunk = () => {
    let chunk = '';
    for (let piece = pieces.next(); !piece.done; piece = pieces.next()) {
      chunk += piece.value;
      if (chunk.length >= chunkLength) break;
    }
    return chunk;
  };
  async function* chunksFrom(first: string) {
    for (let chunk = first; chunk; chunk = nextChunk()) yield await setImmediate(chunk);
  }
  const first = nextChunk();
  reply.raw.setTimeout(stallMs, () => reply.raw.destroy());
  reply.type('application/json; charset=utf-8');
  return reply.send(
    first.length < chunkLength ? Buffer.from(first) : Readable.from(chunksFrom(first), { objectMode: false }),
  );
}
