// The gRPC contract as TypeScript. A decoded message has every scalar and list, but a field that holds a message is
// null when the sender left it out, whatever its type says.
import type { Writer } from 'protobufjs';
import { tokenwire } from './generated/worker.js';

export import v1 = tokenwire.v1;

/** Goes up with each release that changes what a message or a call means. */
export const CONTRACT_VERSION = 2;

/** The metadata in which every call names its version. */
export const CONTRACT_KEY = 'tokenwire-contract';

/** Why two ends cannot work together. The first contract had no number on the wire. */
export function contractMismatch(versions: { gateway: number; worker: number }): string {
  return (
    `The gateway has version ${versions.gateway || 1} of the gRPC contract, and the worker has version ${versions.worker || 1}. ` +
    'Run one release of Tokenwire in a pool. To upgrade, start a new pool beside the old one, and move the traffic over.'
  );
}

interface Codec<Decoded, Plain> {
  encode(message: Plain): Writer;
  decode(bytes: Uint8Array): Decoded;
}

function serializer<Plain>(codec: Codec<unknown, Plain>) {
  return (message: Plain) => {
    const bytes = codec.encode(message).finish();
    return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
  };
}

function method<Request, PlainRequest, Response, PlainResponse>(
  name: string,
  request: Codec<Request, PlainRequest>,
  response: Codec<Response, PlainResponse>,
  streams?: 'both' | 'responses',
) {
  return {
    path: `/tokenwire.v1.WorkerService/${name}`,
    requestStream: streams === 'both',
    responseStream: streams !== undefined,
    requestSerialize: serializer(request),
    requestDeserialize: (bytes: Buffer) => request.decode(bytes),
    responseSerialize: serializer(response),
    responseDeserialize: (bytes: Buffer) => response.decode(bytes),
  };
}

export const workerService = {
  describe: method('Describe', v1.DescribeRequest, v1.DescribeResponse),
  generate: method('Generate', v1.GenerateRequest, v1.GenerateResponse, 'both'),
  abort: method('Abort', v1.AbortRequest, v1.AbortResponse),
  flushCache: method('FlushCache', v1.FlushCacheRequest, v1.FlushCacheResponse),
  stageWeights: method('StageWeights', v1.StageWeightsRequest, v1.StageWeightsResponse),
  stageAdapter: method('StageAdapter', v1.StageAdapterRequest, v1.StageAdapterResponse),
  stageSnapshot: method('StageSnapshot', v1.StageSnapshotRequest, v1.StageSnapshotResponse),
  receiveKept: method('ReceiveKept', v1.ReceiveKeptRequest, v1.ReceiveKeptResponse, 'both'),
  readKept: method('ReadKept', v1.ReadKeptRequest, v1.ReadKeptResponse, 'responses'),
  patchKept: method('PatchKept', v1.PatchKeptRequest, v1.PatchKeptResponse),
  leaseStage: method('LeaseStage', v1.LeaseStageRequest, v1.LeaseStageResponse),
  broadcast: method('Broadcast', v1.BroadcastRequest, v1.BroadcastResponse),
  applyState: method('ApplyState', v1.ApplyStateRequest, v1.ApplyStateResponse),
  prepareWake: method('PrepareWake', v1.PrepareWakeRequest, v1.PrepareWakeResponse),
  getStatus: method('GetStatus', v1.GetStatusRequest, v1.GetStatusResponse),
};

/**
 * Options for both ends of a connection. The defaults are too small for a tokenizer or a long prompt's scores. Only
 * workers send keepalive pings, because their heartbeats tell a gateway of a hang.
 */
export const channelOptions = {
  'grpc.max_receive_message_length': 256 * 1024 * 1024,
  'grpc-node.max_session_memory': Number.MAX_SAFE_INTEGER,
};

/** A setting whose meaning would change if the output so far were read as prompt. */
export function settingBoundToOutput({ grammar, sampling }: v1.Submission.$Properties): string | undefined {
  if (grammar) return 'grammar';
  if (sampling?.presencePenalty) return 'presence_penalty';
  return sampling?.frequencyPenalty ? 'frequency_penalty' : undefined;
}

/** The folder of kept adapters, under `--checkpoint-dir`. */
export const ADAPTER_FOLDER = 'adapters';

/** A model's own part of `--checkpoint-dir`, so that no update prunes another's weights. The first has the top. */
export const checkpointDirOf = (checkpointDir: string | undefined, pool: string | undefined) =>
  checkpointDir && pool ? `${checkpointDir}/models/${encodeURIComponent(pool)}` : checkpointDir;

/** The most alternatives, and the most given tokens, that may come with one token. */
export const MOST_ALTERNATIVES = 1024;

/** How long a stage that took the place of the serving weights waits for its commit, or for a new lease. */
export const STAGE_LEASE_MS = 20_000;

/** Starts the digest of weights that came by broadcast, of which no checkpoint is kept. */
export const BROADCAST_DIGEST = 'broadcast-';

export const isBroadcast = (digest: string) => digest.startsWith(BROADCAST_DIGEST);

export type Probe = Pick<v1.Probe, 'tokenIds' | 'logprobs' | 'tolerance'>;

/** NaN if a logprob is missing. */
export function meanGap(logprobs: number[], expected: number[]): number {
  const gaps = expected.map((value, index) => Math.abs(value - (logprobs[index] ?? Number.NaN)));
  return gaps.reduce((sum, gap) => sum + gap, 0) / gaps.length;
}

/** The mean gap and the tolerance, in words, unless these logprobs of a probe's tokens agree with it. NaN never does. */
export function probeMismatch(logprobs: number[], expected: Probe): string | undefined {
  const mean = meanGap(logprobs, expected.logprobs);
  if (mean <= expected.tolerance) return undefined;
  return `a mean of ${mean.toPrecision(2)}, where ${expected.tolerance.toPrecision(2)} is allowed`;
}

/** The state that a worker starts in. */
export const initialFleetState = new v1.FleetState({ weightVersion: 'default' });

/** Positive if `a` is the newer state, negative if `b` is, and 0 if they are the same. */
export function compareFleetStates(a: v1.FleetState, b: v1.FleetState): number {
  return a.epoch - b.epoch || Number(a.nonce > b.nonce) - Number(a.nonce < b.nonce);
}
