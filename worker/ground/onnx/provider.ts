import type { CApi, Handle } from './c-api.js';

/** One of onnxruntime's execution providers, other than the CPU's. */
export interface Provider {
  /** onnxruntime's name for the device's memory, and the device's number. */
  memory: [name: string, index: number];
  /** Its sessions keep the memory of a run's values, and say how much that is. */
  hasArena?: boolean;
  /** Adds it to a session's options. With `captures`, runs can be captured as graphs. */
  append(api: CApi, options: Handle, captures: boolean): void;
}
