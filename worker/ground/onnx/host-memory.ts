// Memory outside JavaScript's heap. Its addresses are valid on every thread of the process.

import { OutOfMemory } from '../out-of-memory.js';
import { loadLibrary } from './c-api.js';

const libc = loadLibrary(process.platform === 'win32' ? 'msvcrt.dll' : null);
/** koffi's own allocator stops at 2 GiB. */
const calloc = libc.func('void *calloc(size_t, size_t)');
const free = libc.func('void free(void *)');
const memset = libc.func('void memset(void *, int, size_t)');
const madvise = process.platform === 'linux' ? libc.func('int madvise(void *, size_t, int)') : undefined;
const MADV_HUGEPAGE = 14;
const pageBytes = 4096n;

/** V8 counts every view of native memory as newly allocated, so copying through views sets off full collections. */
export const copyBytes: (to: bigint | ArrayBufferView, from: bigint | ArrayBufferView, bytes: number) => void =
  libc.func('void memcpy(void *, void *, size_t)');

export interface HostMemory {
  /** The start of a page. */
  address: bigint;
  allocation: bigint;
  bytes: number;
}

/** Zeroed memory, in which a page costs nothing until it is written. Huge pages make a pass over it faster. */
export function allocateHost(bytes: number): HostMemory {
  const allocation: bigint | null = calloc(1, bytes + Number(pageBytes));
  if (!allocation) throw new OutOfMemory(`The host has no room for ${Math.ceil(bytes / 2 ** 20)} MiB more.`);
  const address = allocation + pageBytes - (allocation % pageBytes);
  madvise?.(address, bytes, MADV_HUGEPAGE);
  return { address, allocation, bytes };
}

/** The same memory as if it were new, without the cost of new pages. */
export function zeroed(memory: HostMemory): HostMemory {
  memset(memory.address, 0, memory.bytes);
  return memory;
}

export function freeHost({ allocation }: HostMemory): void {
  free(allocation);
}
