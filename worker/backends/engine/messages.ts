// What the main thread and the engine thread say to each other.

import type { OperatorOptions } from '../../devices/device.js';
import type { AdapterLimits } from '../../devices/model-graph.js';
import type { BackendCounters, Ending, Orders, Staged } from '../backend.js';
import type { PackedReport } from './packed-report.js';
import type { SizeOptions } from './plan.js';

export interface EngineOptions extends SizeOptions, OperatorOptions {
  folder: string;
  /** auto, cpu, webgpu, cuda or cuda:i. */
  device: string;
  threads?: number;
  ortLibrary?: string;
  adapterLimits?: AdapterLimits;
  disableDrafts?: boolean;
  /** Module specifiers. */
  logitsProcessors: string[];
}

/** How often the engine thread updates its pulse. */
export const pulseMs = 100;

export interface ThreadData {
  options: EngineOptions & { threads: number };
  /** Shared memory: the last `process.hrtime` at which the engine thread's event loop was free. */
  pulse: BigInt64Array;
}

/** The methods of `Backend`, with parameters that survive the trip between threads. */
export interface Commands {
  submit(encoded: Uint8Array): void;
  cancel(attempts: number[]): void;
  end(attempts: number[], ending: Ending, queuedOnly?: boolean): void;
  flushCache(recompute?: boolean): void;
  stage(digest: string, folder: string): Promise<void> | undefined;
  stageAdapter(digest: string, folder: string, idle?: boolean): Promise<void>;
  holdSnapshot(digest: string, folder: string | undefined): Promise<void>;
  score(staged: Staged, tokenIds: number[]): Promise<number[] | undefined>;
  prepareWake(): void;
  apply(orders: Orders): void;
  close(): Promise<void>;
}

/** A call with an `id` gets a reply. */
export interface Call {
  id?: number;
  name: keyof Commands;
  parameters: unknown[];
}

export interface EngineFacts {
  device: string;
  /** Why this device was chosen. */
  reason: string;
  onnxruntime: string;
  operators: string;
  precision: string;
  slots: number;
  maxModelLen: number;
  /** The longest context that the model allows. */
  modelPositions: number;
  kvMemory: number;
  kvTokens: number;
  /** How many recurrent states a hybrid has room for. */
  states?: number;
  /** What proposes drafts. */
  drafts: 'off' | 'look-up' | 'look-up and int8 copy';
}

export type Notice =
  | { kind: 'ready'; facts: EngineFacts; warning?: string }
  | { kind: 'report'; report: PackedReport; counters: BackendCounters }
  | { kind: 'warning'; message: string }
  | { kind: 'reply'; id: number; result?: unknown; error?: { message: string; refusal: boolean } };
