// The ways in which a delta says what changed in one tensor.
import { BadDelta, ByteReader, decompressed, type Span } from './bytes.js';

/** Changes a tensor's bytes, which it is given in order and in parts of whole elements. */
export interface Patcher {
  patch(part: Uint8Array): void;
  end(): void;
}

const BATCH = 1 << 16;

export const unchanged = (): Patcher => ({ patch() {}, end() {} });

/** zstd of the new bytes XOR the old. */
export function xor(blob: Span): Patcher {
  const reader = new ByteReader(decompressed(blob));
  const wordsOf = ({ buffer, length }: Uint8Array) => new Int32Array(buffer, 0, length >> 2);
  return {
    patch(part) {
      const mask = reader.take(part.length);
      xorInto(wordsOf(part), wordsOf(mask));
      for (let at = part.length & ~3; at < part.length; at++) part[at] = (part[at] as number) ^ (mask[at] as number);
    },
    end: () => reader.expectEnd(),
  };
}

function xorInto(words: Int32Array, mask: Int32Array): void {
  for (let at = 0; at < words.length; at++) words[at] = (words[at] as number) ^ (mask[at] as number);
}

/** zstd of a uint32 count, that many uint32 positions, and the new bytes. A decoder each reads the two lists. */
export function overwrite(blob: Span, tensorBytes: number): Patcher {
  const [positions, values] = [new ByteReader(decompressed(blob)), new ByteReader(decompressed(blob))];
  const count = new DataView(positions.take(4).buffer).getUint32(0, true);
  if (count > tensorBytes) throw new BadDelta(`it changes ${count} of ${tensorBytes} bytes`);
  values.skip(4 + 4 * count);
  const { patch, end } = scatter({ count, positions, positionBytes: 4, values, valueBytes: 1 });
  return {
    patch,
    end() {
      end();
      positions.skip(count);
      positions.expectEnd();
    },
  };
}

interface Scattered {
  count: number;
  /** Of elements, rising. */
  positions: ByteReader;
  positionBytes: number;
  values: ByteReader;
  valueBytes: number;
}

export function scatter({ count, positions, positionBytes, values, valueBytes }: Scattered): Patcher {
  let [done, last, partStart] = [0, -1, 0];
  let batch: { positions: DataView; values: Uint8Array; start: number; end: number } | undefined;
  const nextBatch = () => {
    const length = Math.min(BATCH, count - done);
    const view = new DataView(positions.take(length * positionBytes).buffer);
    return { positions: view, values: values.take(length * valueBytes), start: done, end: done + length };
  };
  return {
    patch(part) {
      for (; done < count; done++) {
        if (!batch || done === batch.end) batch = nextBatch();
        const index = done - batch.start;
        const high = positionBytes === 8 ? batch.positions.getUint32(index * 8 + 4, true) : 0;
        const position = high * 2 ** 32 + batch.positions.getUint32(index * positionBytes, true);
        if (position <= last) throw new BadDelta('its positions do not rise');
        const at = position * valueBytes - partStart;
        if (at >= part.length) break;
        for (let byte = 0; byte < valueBytes; byte++)
          part[at + byte] = batch.values[index * valueBytes + byte] as number;
        last = position;
      }
      partStart += part.length;
    },
    end() {
      if (done < count) throw new BadDelta('a position lies outside the tensor');
      values.expectEnd();
    },
  };
}
