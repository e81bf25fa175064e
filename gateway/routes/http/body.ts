import { ApiError } from '../../ground/errors.js';
import { JsonDocument } from '../../ground/json/document.js';
import { forEachInSlices, nextSlice } from '../../ground/time-slices.js';
import type { TextThreads } from '../../resources/text/threads.js';
import { BODY, decodeBody, type parseBody } from './body-thread.js';

/** A larger body would hold up the event loop for more than about 20 ms. */
const LARGEST_INLINE = 1 << 21;

export function bodyReader(threads: TextThreads): (body: Buffer | undefined) => JsonDocument | Promise<JsonDocument> {
  const onThread = threads.tasksOf<{ parseBody: typeof parseBody }>(new URL('./body-thread.js', import.meta.url));

  async function readLarge(body: Buffer): Promise<JsonDocument> {
    const parsed = await onThread('parseBody', body);
    if ('problem' in parsed) throw new ApiError('invalid', parsed.problem);
    let next = 0;
    await forEachInSlices(parsed.gaps, ([holder, key, length]) => {
      const list = Array<number>(length);
      for (let at = 0; at < length; at++) list[at] = parsed.integers[next++] as number;
      holder[key] = list;
    });
    await nextSlice();
    // The thread has checked the bytes, and this decoder is several times faster.
    return new JsonDocument({ value: parsed.value, decode: () => body.toString().trimStart() }, BODY);
  }

  return (body) => (body && body.length > LARGEST_INLINE ? readLarge(body) : new JsonDocument(decodeBody(body), BODY));
}
