import { readFile } from 'node:fs/promises';
import { type AddressInfo, isIPv6 } from 'node:net';
import { setTimeout as delay } from 'node:timers/promises';
import { createSecureContext } from 'node:tls';
import { promisify } from 'node:util';
import { experimental, type handleUnaryCall, type Metadata, Server, ServerCredentials, status } from '@grpc/grpc-js';
import { HealthImplementation } from 'grpc-health-check';
import type { Logger } from 'pino';
import {
  CONTRACT_KEY,
  CONTRACT_VERSION,
  channelOptions,
  contractMismatch,
  v1,
  workerService,
} from '../../proto/contract.js';
import { Refusal } from '../ground/refusal.js';
import { CannotStage } from './fleet-member.js';
import { keyChecks } from './gateway-key.js';
import type { GenerateCall } from './gateway-stream.js';
import { type ReadCall, type ReceiveCall, readKept, receiveKept, widenWindow } from './kept-calls.js';
import { Lacking } from './kept-copies.js';
import { patchKept } from './kept-patches.js';
import { serveMetrics } from './metrics.js';
import { type ServiceOptions, WorkerService } from './worker-service.js';

/** Paths of PEM files. */
export interface TlsFiles {
  grpcCert?: string;
  grpcKey?: string;
  grpcClientCa?: string;
}

export interface ServerOptions extends ServiceOptions {
  host: string;
  port: number;
  credentials: ServerCredentials;
  workerKey?: string;
  metricsPort?: number;
  stepTimeoutMs: number;
  /** How often a client is pinged. It has twice as long to answer. */
  keepaliveMs?: number;
}

export interface WorkerServer {
  port: number;
  metricsPort?: number;
  /** Resolves if the backend fails or is stuck. The server has then closed, and the process should exit. */
  failure: Promise<Error>;
  /** Drains, and then stops listening. The backend is the caller's to close. */
  close(drainMs: number): Promise<void>;
}

/** How long gateways get to read their last messages. A health watcher never hangs up by itself. */
const LINGER_MS = 2_000;

/** The files are read again every `refreshIntervalMs`, so that a renewed certificate needs no restart. */
export async function readServerCredentials(files: TlsFiles, refreshIntervalMs = 10_000): Promise<ServerCredentials> {
  const { grpcCert, grpcKey, grpcClientCa } = files;
  if (!grpcCert && !grpcKey && !grpcClientCa) return ServerCredentials.createInsecure();
  if (!grpcCert || !grpcKey) throw new Error('TLS needs both --grpc-cert and --grpc-key.');
  // A bad pair stops start-up here, where later it would only fail each connection.
  createSecureContext({ cert: await readFile(grpcCert), key: await readFile(grpcKey) });
  const watcher = new experimental.FileWatcherCertificateProvider({
    certificateFile: grpcCert,
    privateKeyFile: grpcKey,
    caCertificateFile: grpcClientCa,
    refreshIntervalMs,
  });
  return experimental.createCertificateProviderServerCredentials(
    watcher,
    grpcClientCa ? watcher : null,
    !!grpcClientCa,
  );
}

/** Puts a backend on the network: the gRPC service, its health, its heartbeats and its metrics. */
export async function startWorkerServer(options: ServerOptions): Promise<WorkerServer> {
  const { backend, host, stepTimeoutMs, keepaliveMs = 20_000 } = options;
  const service = new WorkerService(options);
  const health = new HealthImplementation({ '': 'SERVING', liveness: 'SERVING' });
  const server = new Server({
    ...channelOptions,
    interceptors: keyChecks(options.workerKey),
    // A gateway whose host has vanished closes nothing, and its sequences would run on.
    'grpc.keepalive_time_ms': keepaliveMs,
    'grpc.keepalive_timeout_ms': 2 * keepaliveMs,
  });
  widenWindow(server);
  health.addToServer(server);
  addCalls(server, service, options);

  const address = `${isIPv6(host) ? `[${host}]` : host}:${options.port}`;
  const port = await promisify(server.bindAsync.bind(server))(address, options.credentials).catch((error) => {
    throw new Error(`Cannot listen on ${address}: ${error.message}`);
  });
  const metrics =
    options.metricsPort === undefined
      ? undefined
      : await serveMetrics(service.metrics.registry, host, options.metricsPort).catch((error) => {
          server.forceShutdown();
          throw error;
        });

  let heartbeats: NodeJS.Timeout;
  const stop = () => {
    clearInterval(heartbeats);
    service.fleet.close();
    server.forceShutdown();
    metrics?.close().closeAllConnections();
  };
  const failure = new Promise<Error>((resolve) => {
    // Streams break off as in a crash, so that gateways charge it to the sequences that were running.
    const fail = (error: Error) => {
      health.setStatus('', 'NOT_SERVING');
      health.setStatus('liveness', 'NOT_SERVING');
      stop();
      resolve(error);
    };
    backend.listen({ report: (report) => service.table.deliver(report), fail, changed: () => service.announce() });
    let ready = true;
    heartbeats = setInterval(() => {
      if (ready !== service.ready) health.setStatus('', service.ready ? 'SERVING' : 'NOT_SERVING');
      ready = service.ready;
      if (backend.stepAge() <= stepTimeoutMs) service.announce();
      else fail(new Error(`A model step has run for more than --step-timeout (${stepTimeoutMs / 1000} s).`));
    }, options.heartbeatMs);
  });

  return {
    port,
    metricsPort: (metrics?.address() as AddressInfo | undefined)?.port,
    failure,
    async close(drainMs) {
      health.setStatus('', 'NOT_SERVING');
      await service.drain(drainMs);
      const hungUp = new Promise((resolve) => server.tryShutdown(resolve));
      await Promise.race([hungUp, delay(LINGER_MS, undefined, { ref: false })]);
      stop();
    },
  };
}

function addCalls(
  server: Server,
  service: WorkerService,
  { backend, description, folder, logger }: ServerOptions,
): void {
  const generate = { ...workerService.generate, responseSerialize: (bytes: Buffer) => bytes };
  server.addService(
    { ...workerService, generate },
    {
      describe: unary(logger, async () => description),
      generate: (call: GenerateCall) => {
        const refusal = otherContract(call.metadata);
        if (refusal) call.emit('error', refusal);
        else service.generate(call);
      },
      abort: unary(logger, async (request: v1.AbortRequest) => ({ aborted: await service.control.abort(request) })),
      flushCache: unary(logger, (request: v1.FlushCacheRequest) => backend.flushCache(request.recompute)),
      prepareWake: unary(logger, async () => backend.prepareWake?.()),
      stageWeights: unary(logger, (request: v1.StageWeightsRequest) => service.fleet.stage(request)),
      leaseStage: unary(logger, async ({ checkpointDigest, ms }: v1.LeaseStageRequest) =>
        backend.inPlace?.lease(checkpointDigest, ms),
      ),
      stageAdapter: unary(logger, (request: v1.StageAdapterRequest) => service.fleet.stageAdapter(request)),
      receiveKept: streamed(logger, (call: ReceiveCall) => receiveKept(call, service.fleet.copies)),
      readKept: streamed(logger, (call: ReadCall) => readKept(call, service.fleet.copies, folder)),
      patchKept: unary(logger, (request: v1.PatchKeptRequest) => patchKept(request, service.fleet.copies, folder)),
      stageSnapshot: unary(logger, (request: v1.StageSnapshotRequest) =>
        service.fleet.stageSnapshot(request).then(() => service.announce()),
      ),
      broadcast: unary(logger, async (request: v1.BroadcastRequest) => {
        if (!backend.broadcasts) throw new CannotStage('This worker takes no broadcasts.');
        return backend.broadcasts.step(request);
      }),
      applyState: unary(logger, async (request: v1.ApplyStateRequest) => {
        await service.applyState(request.state);
        return { status: service.status() };
      }),
      getStatus: unary(logger, async ({ checkWeights }: v1.GetStatusRequest) => {
        if (checkWeights) await backend.inPlace?.check();
        return { status: service.status() };
      }),
    },
  );
}

/** A gateway of another version would misread this worker, and one of the first version does not check for itself. */
function otherContract(metadata: Metadata) {
  const gateway = Number(metadata.get(CONTRACT_KEY)[0]);
  if (gateway === CONTRACT_VERSION) return undefined;
  return { code: status.FAILED_PRECONDITION, details: contractMismatch({ gateway, worker: CONTRACT_VERSION }) };
}

function unary<Request>(
  logger: Logger,
  answer: (request: Request) => Promise<unknown>,
): handleUnaryCall<Request, unknown> {
  return (call, reply) => {
    const refusal = otherContract(call.metadata);
    if (refusal) return reply(refusal);
    void answer(call.request).then(
      (response) => reply(null, response ?? {}),
      (error: Error) => reply(failure(logger, call.getPath(), error)),
    );
  };
}

function streamed<Call extends ReceiveCall | ReadCall>(logger: Logger, answer: (call: Call) => Promise<void>) {
  return async (call: Call) => {
    const refusal = otherContract(call.metadata);
    try {
      if (refusal) return void call.emit('error', refusal);
      await answer(call);
      call.end();
    } catch (error) {
      call.emit('error', failure(logger, call.getPath(), error as Error));
    }
  };
}

function failure(logger: Logger, call: string, error: Error) {
  logger[error instanceof Lacking ? 'debug' : 'warn']({ call, reason: error.message }, 'call failed');
  return { code: statusOf(error), details: error.message };
}

function statusOf(error: Error): status {
  if (error instanceof Lacking) return status.NOT_FOUND;
  if (error instanceof CannotStage) return status.UNIMPLEMENTED;
  if (!(error instanceof Refusal) || error.code === v1.ErrorCode.ERROR_CODE_INTERNAL) return status.INTERNAL;
  return error.code === v1.ErrorCode.ERROR_CODE_INVALID ? status.INVALID_ARGUMENT : status.UNAVAILABLE;
}
