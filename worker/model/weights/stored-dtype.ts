import { listTensors } from '../../ground/checkpoint/safetensors.js';
import { floatTypes } from '../../ground/checkpoint/weight.js';
import { Refusal } from '../../ground/refusal.js';

/** The type of a folder's largest tensor. The worker of another engine may have been given a folder without any. */
export function storedDtype(folder: string): string | undefined {
  try {
    const largest = [...listTensors(folder).values()].reduce((a, b) => (b.bytes > a.bytes ? b : a));
    return floatTypes[largest.dtype];
  } catch (error) {
    if (error instanceof Refusal) return undefined;
    throw error;
  }
}
