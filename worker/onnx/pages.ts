// Advice to Linux about host memory. Nothing depends on its being taken, and other systems get none.
import { readFileSync } from 'node:fs';
import { loadLibrary } from './c-api.js';

const libc = process.platform === 'linux' ? loadLibrary('libc.so.6') : undefined;
const madvise = libc?.func('int madvise(void *, size_t, int)');
const mallopt = libc?.func('int mallopt(int, int)');
const [M_MMAP_THRESHOLD, MADV_NOHUGEPAGE, MADV_COLLAPSE] = [-3, 15, 25];

/** Otherwise malloc keeps the copies that loading a model has freed, which are as large as the model. */
export function unmapLargeBlocksWhenFreed(): void {
  mallopt?.(M_MMAP_THRESHOLD, 512 * 1024);
}

/** For memory that is used sparsely, so that one token does not make two megabytes resident. */
export function keepPagesSmall(address: bigint, bytes: number): void {
  madvise?.(address, bytes, MADV_NOHUGEPAGE);
}

/**
 * Moves the process's large and fully used mappings to huge pages. Each decode step reads all the weights, and is up to
 * a sixth faster for it. onnxruntime does not say where it has put them.
 */
export function gatherIntoHugePages(): void {
  if (!madvise) return;
  const anonymous = /^(\w+)-(\w+) rw-p 0+ 00:00 0 *\nSize: +(\d+) kB\n(?:.*\n)*?Rss: +(\d+)/gm;
  for (const [, start, end, size, resident] of readFileSync('/proc/self/smaps', 'utf8').matchAll(anonymous)) {
    if (Number(resident) < Math.max(4096, 0.8 * Number(size))) continue;
    madvise(BigInt(`0x${start}`), BigInt(`0x${end}`) - BigInt(`0x${start}`), MADV_COLLAPSE);
  }
}
