// How a generation reaches its client, in any dialect.

import type { FastifyReply } from 'fastify';
import type { ApiError } from '../errors.js';
import { Cursor, type Delta, wholeDelta } from '../generation/cursor.js';
import type { Generation } from '../generation/generation.js';
import { doneFrame, EventStream, frame } from '../http/event-stream.js';
import { sendJson } from '../http/json-reply.js';
import { toApiError } from '../http/server.js';
import { LazyList } from '../json/stringify.js';

/** A dialect's reply to one request. The stream's methods return event frames. */
export interface View {
  /** The reply without streaming, once the generation has finished. */
  whole(): Promise<unknown>;
  open?(): string;
  frames(delta: Delta): string;
  close?(): Promise<string>;
  /** Replaces the usual error event. */
  fail?(error: ApiError): string;
}

/** A refusal by the pool or a worker is still an HTTP error, since nothing is sent until all choices are queued. */
export async function deliver(
  reply: FastifyReply,
  generation: Generation,
  view: View,
  { stream, stallMs }: { stream: boolean | undefined; stallMs: number },
): Promise<unknown> {
  await (stream ? generation.accepted : generation.over);
  if (generation.state === 'cancelled') return reply.hijack();
  if (generation.state === 'failed') throw generation.error;
  if (stream) return streamView(reply, generation, view, stallMs);
  return sendJson(reply, await view.whole(), stallMs);
}

function streamView(reply: FastifyReply, generation: Generation, view: View, stallMs: number): void {
  const stream = new EventStream(reply, stallMs);
  const cursor = new Cursor(generation.records);
  let closed = false;

  const fail = (cause: unknown) => {
    const error = toApiError(cause, reply.log);
    closed = true;
    generation.fail(error);
    stream.end((view.fail?.(error) ?? frame(error.body)) + doneFrame);
  };
  const flush = () => {
    if (closed || stream.blocked) return;
    try {
      for (const delta of cursor.read()) {
        stream.write(view.frames(delta));
        if (stream.blocked) return;
      }
      if (generation.state === 'failed') return fail(generation.error);
      if (!cursor.done) return;
      closed = true;
      Promise.resolve(view.close?.() ?? '').then((frames) => stream.end(frames + doneFrame), fail);
    } catch (error) {
      fail(error);
    }
  };
  stream.write(view.open?.() ?? '');
  generation.watch(flush);
  stream.onDrain(flush);
  flush();
}

/** Every finished choice, built as it is written. */
export function wholeChoices(generation: Generation, build: (delta: Delta) => unknown) {
  return new LazyList(generation.records, (record) => build(wholeDelta(record)));
}
