/** A tensor that has not been checked yet, wherever its bytes come from. */
export interface SourceTensor {
  /** Where it lies, for messages. */
  file: string;
  /** As safetensors names it. */
  dtype: string;
  shape: number[];
  bytes: number;
  /** Fills `target` from the tensor's byte `start` on. */
  read(target: Uint8Array, start: number): void;
}

const comparedBytes = 2 ** 22;

/** Whether two tensors are the same, bit for bit. */
export function areEqual(a: SourceTensor, b: SourceTensor): boolean {
  if (a.dtype !== b.dtype || `${a.shape}` !== `${b.shape}` || a.bytes !== b.bytes) return false;
  for (let at = 0; at < a.bytes; at += comparedBytes) {
    if (!readPart(a, at).equals(readPart(b, at))) return false;
  }
  return true;
}

function readPart(tensor: SourceTensor, start: number): Buffer {
  const part = Buffer.allocUnsafe(Math.min(comparedBytes, tensor.bytes - start));
  tensor.read(part, start);
  return part;
}
