// How a generation reaches its client, in any dialect.

import type { FastifyReply } from 'fastify';
import { Cursor, type Delta, wholeDelta } from '../../generation/cursor.js';
import type { Generation } from '../../generation/generation.js';
import type { ApiError } from '../../ground/errors.js';
import { LazyList } from '../../ground/json/stringify.js';
import { doneFrame, EventStream, frame } from './event-stream.js';
import { sendJson } from './json-reply.js';
import { toApiError } from './server.js';

/** A dialect's reply to one request. It only formats. The stream's methods return event frames. */
export interface View {
  /** The reply without streaming, once the generation has finished. */
  whole(): unknown;
  open?(): string;
  frames(delta: Delta): string;
  close?(): string;
  /** Replaces the usual error event. */
  fail?(error: ApiError): string;
  /** Replaces the `[DONE]` that ends a stream. */
  lastFrame?: string;
}

/** What a reply shows. Its end is held back until all is `stored`. */
interface Source {
  generation: Generation;
  stored?: Promise<void>;
}

/** A refusal by the pool or a worker is still an HTTP error, since nothing is sent until all choices are queued. */
export async function deliver(reply: FastifyReply, source: Source, view: View, stallMs: number): Promise<unknown> {
  const { generation, stored } = source;
  const { stream } = generation.caller;
  await (stream ? generation.accepted : generation.over);
  if (generation.state === 'cancelled') return reply.hijack();
  if (generation.state === 'failed') {
    await stored;
    throw generation.error;
  }
  if (stream) return streamView(reply, source, view, stallMs);
  await stored;
  return sendJson(reply, view.whole(), stallMs);
}

function streamView(reply: FastifyReply, { generation, stored }: Source, view: View, stallMs: number): void {
  const stream = new EventStream(reply, stallMs);
  const cursor = new Cursor(generation.records);
  const { lastFrame = doneFrame } = view;
  let closed = false;

  const fail = (cause: unknown) => {
    const error = toApiError(cause, reply.log);
    closed = true;
    generation.fail(error);
    const last = (view.fail?.(error) ?? frame(error.body)) + lastFrame;
    Promise.allSettled([stored]).then(() => stream.end(last));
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
      Promise.resolve(stored)
        .then(() => stream.end((view.close?.() ?? '') + lastFrame))
        .catch(fail);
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
