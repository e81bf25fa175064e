// The kernels in c/, from a library that build.ts has made.
import { loadLibrary } from '../../ground/onnx/c-api.js';
import { encodeHeader, type Kernels, matrixTypes } from './kernels.js';

export function nativeKernels(file: string): Kernels {
  const library = loadLibrary(file);
  const matrixBytes = library.func('size_t matrix_bytes(void *)');
  const packRows = library.func('void pack_rows(void *, size_t, size_t, int, void *)');
  return {
    embed: library.symbol('embed'),
    linear: library.symbol('linear'),
    attention: library.symbol('attention'),
    gatedDelta: library.symbol('gated_delta'),
    route: library.symbol('route'),
    experts: library.symbol('experts'),
    matrixBytes: (header) => Number(matrixBytes(encodeHeader(header))),
    packRows: (matrix, first, count, stored, rows) => packRows(matrix, first, count, matrixTypes.indexOf(stored), rows),
  };
}
