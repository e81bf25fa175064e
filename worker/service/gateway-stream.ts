import { type ServerDuplexStream, status } from '@grpc/grpc-js';
import { COLUMNS, type ColumnName } from '../../proto/columns.js';
import { type v1, workerService } from '../../proto/contract.js';

/** Replies are encoded before they reach gRPC, so that those that wait can be weighed. */
export type GenerateCall = ServerDuplexStream<v1.GenerateRequest, Buffer>;

/** About what a waiting message costs beyond its bytes. */
const OVERHEAD_BYTES = 256;

/**
 * A prompt's input columns come all at once, and a step may have hundreds of megabytes of them. So an update with this
 * much is a message of its own. It does not count as backlog: a gateway that has stopped reading submits no more.
 */
const BULKY_BYTES = 256 * 1024;

const isBulky = ({ columns }: v1.SequenceUpdate.$Properties) =>
  columns?.some(
    ({ name, values }) => (values?.length ?? 0) > BULKY_BYTES && COLUMNS[name as ColumnName].positions === 'input',
  );

/** The writing side of one gateway's Generate call. It never waits for the gateway, and its memory is bounded. */
export class GatewayStream {
  /** The process-wide attempt behind each of this gateway's attempts that has not ended. */
  readonly attempts = new Map<number, number>();
  private backlog: { bytes: Buffer; weight: number }[] = [];
  private backlogBytes = 0;
  private closed = false;

  /** `onClose` is called once, whichever side ends the call. */
  constructor(
    private readonly call: GenerateCall,
    private readonly maxBacklogBytes: number,
    private readonly onClose: (problem?: string) => void,
  ) {
    call.on('drain', () => this.flush());
    call.on('end', () => this.end());
    call.on('close', () => this.close());
  }

  get open(): boolean {
    return !this.closed;
  }

  send(message: v1.GenerateResponse.$Properties): void {
    if (this.closed) return;
    if (this.backlogBytes > this.maxBacklogBytes) {
      // What was sent is an unbroken start of every output, so the gateway can continue each sequence elsewhere.
      this.fail(status.RESOURCE_EXHAUSTED, 'The gateway has stopped reading its stream.');
      return;
    }
    const { updates, weightVersion } = message;
    if (updates?.some(isBulky)) {
      this.enqueue({ ...message, updates: [] });
      for (const update of updates) this.enqueue({ weightVersion, updates: [update] }, isBulky(update));
    } else this.enqueue(message);
    this.flush();
  }

  /** Ends the call after everything that was sent. */
  end(): void {
    if (this.closed) return;
    for (const { bytes } of this.backlog) this.call.write(bytes);
    this.call.end();
    this.close();
  }

  fail(code: status, details: string): void {
    if (this.closed) return;
    this.call.emit('error', { code, details });
    this.close(details);
  }

  private enqueue(message: v1.GenerateResponse.$Properties, weightless = false): void {
    const bytes = workerService.generate.responseSerialize(message);
    const weight = OVERHEAD_BYTES + (weightless ? 0 : bytes.length);
    this.backlog.push({ bytes, weight });
    this.backlogBytes += weight;
  }

  private flush(): void {
    while (this.backlog.length > 0 && !this.call.writableNeedDrain) {
      const { bytes, weight } = this.backlog.shift() as GatewayStream['backlog'][number];
      this.backlogBytes -= weight;
      this.call.write(bytes);
    }
  }

  private close(problem?: string): void {
    if (this.closed) return;
    this.closed = true;
    this.backlog = [];
    this.onClose(problem);
  }
}
