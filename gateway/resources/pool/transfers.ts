import { type Client, type ClientDuplexStream, status as grpc, type Metadata } from '@grpc/grpc-js';
import { type v1, workerService } from '../../../proto/contract.js';
import type { KeptSet, Piece } from '../../../proto/kept-sets.js';

type Call = Pick<ClientDuplexStream<unknown, unknown>, 'cancel'>;

/**
 * Carries kept weights to one worker and from it, on a connection of their own so that no prompt queues behind them. A
 * transfer may take any time, but fails as a late call does once it has stood still for `stallMs`.
 */
export class Transfers {
  private client: Client | undefined;
  private readonly calls = new Set<Call>();
  private closed = false;

  constructor(
    private readonly connect: () => Client,
    private readonly metadata: Metadata,
    private readonly stallMs: number,
  ) {}

  /** Offers a set, and reads `pieces` only if the worker lacks it. Resolves once the worker has it whole. */
  async send(set: KeptSet, pieces: AsyncIterable<Piece>): Promise<void> {
    const { path, requestSerialize, responseDeserialize } = workerService.receiveKept;
    const call = this.open().makeBidiStreamRequest(path, requestSerialize, responseDeserialize, this.metadata);
    const watch = this.watch(call);
    const write = (request: v1.ReceiveKeptRequest.$Properties) => new Promise((done) => call.write(request, done));
    let open = true;
    const pour = async () => {
      for await (const piece of pieces) {
        if (!open) return;
        // A write that a call's end overtakes never calls back.
        await new Promise((resume) => {
          call.once('status', resume);
          void write({ piece })
            .then(resume)
            .then(() => call.off('status', resume));
        });
        watch.moved();
      }
      call.end();
    };
    try {
      await new Promise((resolve, reject) => {
        call.on('status', () => {
          open = false;
        });
        call.on('error', reject).on('end', () => setImmediate(resolve));
        call.on('data', () => pour().catch(reject));
        call.write({ set });
      });
    } catch (error) {
      throw watch.cause(error);
    } finally {
      open = false;
      watch.end();
    }
  }

  async *read(set: KeptSet): AsyncGenerator<Piece> {
    const { path, requestSerialize, responseDeserialize } = workerService.readKept;
    const call = this.open().makeServerStreamRequest(
      path,
      requestSerialize,
      responseDeserialize,
      { set },
      this.metadata,
    );
    const watch = this.watch(call.on('error', () => {}));
    try {
      for await (const { piece } of call) {
        watch.moved();
        yield piece;
      }
    } catch (error) {
      throw watch.cause(error);
    } finally {
      watch.end();
    }
  }

  close(): void {
    this.closed = true;
    for (const call of this.calls) call.cancel();
    this.client?.close();
  }

  private open(): Client {
    if (this.closed) throw Object.assign(new Error('The worker is gone.'), { code: grpc.CANCELLED });
    this.client ??= this.connect();
    return this.client;
  }

  private watch(call: Call) {
    let stalled: Error | undefined;
    const timer = setTimeout(() => {
      stalled = Object.assign(new Error('The transfer stood still.'), { code: grpc.DEADLINE_EXCEEDED });
      call.cancel();
    }, this.stallMs);
    this.calls.add(call);
    return {
      moved: () => this.calls.has(call) && timer.refresh(),
      cause: (error: unknown) => stalled ?? error,
      end: () => {
        clearTimeout(timer);
        this.calls.delete(call);
        call.cancel();
      },
    };
  }
}
