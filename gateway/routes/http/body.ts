import { move } from 'piscina';
import { ApiError } from '../../ground/errors.js';
import { JsonDocument } from '../../ground/json/document.js';
import { forEachInSlices, nextSlice } from '../../ground/time-slices.js';
import type { TextThreads } from '../../resources/text/threads.js';
import { BODY, decodeBody, type ParsedBody, type parseBody } from './body-thread.js';

/** A larger body would hold up the event loop for more than about 20 ms. */
const LARGEST_INLINE = 1 << 21;
/** A larger one leaves so much garbage on its thread that starting another costs less. */
const LARGEST_ON_SHARED_THREAD = 1 << 23;

/** The reader takes a large body's buffer over, so its caller must not use that again. */
export function bodyReader(threads: TextThreads): (body: Buffer | undefined) => JsonDocument | Promise<JsonDocument> {
  const url = new URL('./body-thread.js', import.meta.url);
  const onShared = threads.tasksOf<{ parseBody: typeof parseBody }>(url);
  const onOwn = threads.tasksOf<{ parseBody: typeof parseBody }>(url, 'fresh');

  async function readLarge(body: Buffer): Promise<JsonDocument> {
    const onThread = body.length > LARGEST_ON_SHARED_THREAD ? onOwn : onShared;
    const parsed = await onThread('parseBody', move(body) as Buffer);
    if ('problem' in parsed) throw new ApiError('invalid', parsed.problem);
    await fillGaps(parsed);
    await nextSlice();
    const { buffer, byteOffset, length } = parsed.body;
    // The thread has checked the bytes, and this decoder is several times faster.
    const decode = () => Buffer.from(buffer, byteOffset, length).toString().trimStart();
    return new JsonDocument({ value: parsed.value, decode }, BODY);
  }

  return (body) => (body && body.length > LARGEST_INLINE ? readLarge(body) : new JsonDocument(decodeBody(body), BODY));
}

function fillGaps({ gaps, integers }: ParsedBody): Promise<void> {
  let next = 0;
  return forEachInSlices(gaps, ([holder, key, length]) => {
    const list = Array<number>(length);
    for (let at = 0; at < length; at++) list[at] = integers[next++] as number;
    holder[key] = list;
  });
}
