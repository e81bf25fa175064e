import { readFileSync } from 'node:fs';
import {
  type ChannelCredentials,
  type ChannelOptions,
  Client,
  type ClientUnaryCall,
  credentials,
  Metadata,
} from '@grpc/grpc-js';
import { CONTRACT_KEY, CONTRACT_VERSION, channelOptions, workerService } from '../../../proto/contract.js';
import { TRANSFER_WINDOW_BYTES } from '../../../proto/kept-sets.js';
import type { Endpoint } from './discovery.js';
import type { PoolOptions, PoolSettings } from './options.js';
import { Transfers } from './transfers.js';

interface UnaryMethod<Request, Response> {
  path: string;
  requestSerialize(request: Request): Buffer;
  responseDeserialize(bytes: Buffer): Response;
}

/** Reads the files on every call, so that a renewed certificate needs no restart. */
export function readChannelCredentials({ workerTlsCa, workerTlsCert, workerTlsKey }: PoolOptions): ChannelCredentials {
  if (!workerTlsCert !== !workerTlsKey) throw new Error('--worker-tls-cert and --worker-tls-key go together');
  if (!workerTlsCa && !workerTlsCert) return credentials.createInsecure();
  const read = (file: string | undefined) => (file ? readFileSync(file) : null);
  return credentials.createSsl(read(workerTlsCa), read(workerTlsKey), read(workerTlsCert));
}

/** One TCP connection to one worker process: its Generate stream and its other calls, which all end together. */
export class Channel {
  readonly stream;
  readonly transfers: Transfers;
  private readonly client: Client;
  private readonly calls = new Set<ClientUnaryCall>();
  private readonly timeoutMs: number;
  private readonly metadata = new Metadata();

  constructor(endpoint: Endpoint, options: PoolSettings) {
    this.timeoutMs = options.controlTimeout * 1000;
    this.metadata.set(CONTRACT_KEY, String(CONTRACT_VERSION));
    if (options.workerKey) this.metadata.set('authorization', `Bearer ${options.workerKey}`);
    const name = options.workerTlsName || endpoint.name;
    const connect = (more?: ChannelOptions) =>
      new Client(`dns:${endpoint.address}`, readChannelCredentials(options), {
        ...channelOptions,
        ...more,
        ...(name && { 'grpc.ssl_target_name_override': name }),
        // A shared subchannel would hand a hung socket, or its back-off, to the next channel.
        'grpc.use_local_subchannel_pool': 1,
        'grpc.enable_retries': 0,
        'grpc.enable_channelz': 0,
        'grpc.enable_http_proxy': 0,
        'grpc.service_config_disable_resolution': 1,
      });
    this.client = connect();
    const wide = { 'grpc-node.flow_control_window': TRANSFER_WINDOW_BYTES };
    this.transfers = new Transfers(() => connect(wide), this.metadata, this.timeoutMs);
    const { path, requestSerialize, responseDeserialize } = workerService.generate;
    this.stream = this.client.makeBidiStreamRequest(path, requestSerialize, responseDeserialize, this.metadata);
  }

  call<Request, Response>(method: UnaryMethod<Request, Response>, request: Request): Promise<Response> {
    const { path, requestSerialize, responseDeserialize } = method;
    return new Promise((resolve, reject) => {
      const call = this.client.makeUnaryRequest(
        path,
        requestSerialize,
        responseDeserialize,
        request,
        this.metadata,
        { deadline: Date.now() + this.timeoutMs },
        (error, reply) => {
          this.calls.delete(call);
          if (error) reject(error);
          else resolve(reply as Response);
        },
      );
      this.calls.add(call);
    });
  }

  close(): void {
    for (const call of [this.stream, ...this.calls]) call.cancel();
    this.client.close();
    this.transfers.close();
  }
}
