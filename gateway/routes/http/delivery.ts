// How a generation reaches its client, in any dialect.

import type { FastifyBaseLogger, FastifyReply } from 'fastify';
import { Cursor, type Delta, wholeDelta } from '../../generation/cursor.js';
import type { Generation } from '../../generation/generation.js';
import type { ApiError } from '../../ground/errors.js';
import { LazyList } from '../../ground/json/stringify.js';
import { inSlice, nextSlice, streamLane } from '../../ground/time-slices.js';
import type { EventSink } from './event-sink.js';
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
  /** Each frame repeats all that came before. */
  cumulative?: boolean;
  /** Replaces the usual error event. */
  fail?(error: ApiError): string;
  /** Replaces the `[DONE]` that ends a stream. */
  lastFrame?: string;
}

/** How many characters a stream may write before the others have their turn. */
const share = 32 * 1024;

/** What a reply shows. Its end is held back until all is `stored`. */
interface Source {
  generation: Generation;
  stored?: Promise<void>;
}

/**
 * Waits until a reply may begin. False if its client has gone. A refusal by the pool or a worker is thrown, and so is
 * still an HTTP error, since nothing is sent until all choices are queued.
 */
export async function hasBegun({ generation, stored }: Source): Promise<boolean> {
  await (generation.caller.stream ? generation.accepted : generation.over);
  if (generation.state !== 'failed') return generation.state !== 'cancelled';
  await stored;
  throw generation.error;
}

export async function deliver(reply: FastifyReply, source: Source, view: View, stallMs: number): Promise<unknown> {
  if (!(await hasBegun(source))) return reply.hijack();
  if (source.generation.caller.stream) return streamView(new EventStream(reply, stallMs), reply.log, source, view);
  await source.stored;
  await nextSlice();
  return sendJson(reply, view.whole(), stallMs);
}

export function streamView(
  stream: EventSink,
  log: FastifyBaseLogger,
  { generation, stored }: Source,
  view: View,
): void {
  const cursor = new Cursor(generation.records, view.cumulative);
  const { lastFrame = doneFrame } = view;
  let phase: 'tokens' | 'storing' | 'closing' | 'ended' = 'tokens';
  let scheduled = false;
  const lane = streamLane();

  const fail = (cause: unknown) => {
    const error = toApiError(cause, log);
    phase = 'ended';
    generation.fail(error);
    const last = (view.fail?.(error) ?? frame(error.body)) + lastFrame;
    Promise.allSettled([stored]).then(() => stream.end(last));
  };
  const close = () => {
    phase = 'closing';
    stream.write(() => view.close?.() ?? '');
    schedule();
  };
  /** Writes what there is, up to one share. */
  const flush = () => {
    for (let written = 0; written < share; ) {
      if (phase === 'storing' || phase === 'ended' || stream.blocked) return;
      const delta = stream.complete && phase === 'tokens' ? cursor.next() : undefined;
      if (delta) written += 1 + stream.write(() => view.frames(delta));
      else if (!stream.complete) written += 1 + stream.resume();
      else if (phase === 'closing') {
        phase = 'ended';
        stream.end(lastFrame);
      } else if (generation.state === 'failed') fail(generation.error);
      else if (cursor.done) {
        phase = 'storing';
        Promise.resolve(stored).then(close).catch(fail);
      } else return;
    }
    schedule();
  };
  const task = () => {
    scheduled = false;
    try {
      flush();
    } catch (error) {
      fail(error);
    }
  };
  const schedule = () => {
    if (!scheduled) inSlice(lane, task);
    scheduled = true;
  };
  stream.write(() => view.open?.() ?? '');
  generation.watch(schedule);
  stream.onDrain(schedule);
  schedule();
}

/** Every finished choice, built as it is written. */
export function wholeChoices(generation: Generation, build: (delta: Delta) => unknown) {
  return new LazyList(generation.records, (record) => build(wholeDelta(record)));
}
