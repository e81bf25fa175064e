// Decode steps in a few fixed shapes, each of which is captured as a CUDA graph when it is first met, and then replayed.
//
// A replay takes no inputs. It reads and writes the addresses of its capture, so those must be on the device, and stay
// where they are for as long as this object lives. It also keeps its capture's `reach`, which must so hold for any step
// of its shape. Fixed shapes serve without graphs too, as cuDNN makes a plan for each one.
import type { Device } from '../../devices/device.js';
import type { Session, Tensors } from '../../ground/onnx/session.js';
import { hostTensor, type Tensor } from '../../ground/onnx/tensor.js';
import { type Span, slotAt, spareBlocks, stateToRead, tableWidth } from './feeds.js';

export interface DecodeLimits {
  sequences: number;
  context: number;
  blocks: number;
  blockSize: number;
  /** The rows of a hybrid's fixed states. */
  states?: number;
  /** The graph takes each token's adapter slot. */
  slots?: boolean;
  /** Nothing is captured. */
  eager?: boolean;
}

export interface Bucket {
  rows: number;
  width: number;
  reach: [span: number, most: number, least: number];
}

const leastWidth = 4;
const powerOfTwo = (least: number) => 2 ** (32 - Math.clz32(least - 1));

/** The shape for so many spans, the longest of which has so many blocks. */
export function bucketOf(spans: number, blocks: number, { sequences, context, blockSize }: DecodeLimits): Bucket {
  const step = Math.max(powerOfTwo(spans) / 8, 16);
  const rows = Math.min(spans <= 16 ? powerOfTwo(spans) : Math.ceil(spans / step) * step, sequences);
  const unbounded = Math.max(powerOfTwo(blocks), leastWidth);
  const width = Math.min(unbounded, Math.ceil(context / blockSize));
  const least = unbounded > leastWidth ? (unbounded / 2) * blockSize + 1 : 1;
  return { rows, width, reach: [1, Math.min(width * blockSize, context), least] };
}

export class DecodeGraphs {
  /** All of a step's inputs, so that one copy sends them: its vectors with a stride between them, then the table. */
  private readonly staging: Int32Array;
  private readonly vectors = ['token_ids', 'bounds', 'starts', 'wanted'];
  private readonly address: bigint;
  /** The ID of each shape that has been captured. */
  private readonly graphs = new Map<string, number>();
  private lastId = 0;

  constructor(
    private readonly session: Session,
    private readonly device: Device,
    private readonly limits: DecodeLimits,
  ) {
    const { sequences, context, blockSize } = limits;
    if (limits.slots) this.vectors.push('slots');
    if (limits.states) this.vectors.push('states_from', 'states_to');
    const table = sequences * Math.ceil(context / blockSize);
    this.staging = new Int32Array(this.vectors.length * strideOf(sequences) + table);
    this.address = device.allocate(this.staging.byteLength);
  }

  /** Each span is one token, and `wanted` is as long. `logits` has room for a row of every sequence. */
  run(spans: Span[], wanted: number[], logits: Tensor, moreOutputs?: (rows: number) => Tensors): void {
    const { eager, states = 0 } = this.limits;
    const bucket = bucketOf(spans.length, tableWidth(spans), this.limits);
    const { rows, width } = bucket;
    const shape = `${rows}x${width}`;
    if (!this.graphs.has(shape)) {
      // A run that fails may leave part of a graph behind, so its ID is never used again.
      const id = eager ? undefined : ++this.lastId;
      // A capture runs the model several times, which would advance a state as often. So it leaves them as they are.
      const rehearsal = !eager && states > 0;
      const discarding = (span: Span) => ({
        ...span,
        state: { from: span.state?.from ?? 0, to: spareBlocks(states).sink },
      });
      this.send(rehearsal ? spans.map(discarding) : spans, wanted, bucket);
      const outputs = { logits: { ...logits, shape: logits.shape.with(0, rows) }, ...moreOutputs?.(rows) };
      this.session.run(this.inputs(bucket), outputs, id);
      if (id !== undefined) this.graphs.set(shape, id);
      if (!rehearsal) return;
    }
    this.send(spans, wanted, bucket);
    this.session.replay(this.graphs.get(shape) as number);
  }

  private send(spans: Span[], wanted: number[], { rows, width }: Bucket): void {
    const { staging, vectors, limits } = this;
    const stride = strideOf(rows);
    const { blank, sink } = spareBlocks(limits.blocks);
    const spareStates = spareBlocks(limits.states ?? 0);
    const filler: Span = { blocks: [sink], start: 0, tokens: [0], state: { from: 0, to: spareStates.sink } };
    const table = vectors.length * stride;
    const end = table + rows * width;
    staging.fill(0, 0, table).fill(blank, table, end);
    for (let row = 0; row < rows; row++) {
      const span = spans[row] ?? filler;
      const { blocks, start, tokens, slot } = span;
      staging[row] = tokens[0] as number;
      staging[stride + row + 1] = row + 1;
      staging[2 * stride + row] = start;
      staging[3 * stride + row] = wanted[row] ?? row;
      if (slot) staging[4 * stride + row] = slotAt(span, start);
      if (limits.states) {
        staging[table - 2 * stride + row] = stateToRead(span, spareStates.blank);
        staging[table - stride + row] = span.state?.to ?? 0;
      }
      for (let at = 0; at < blocks.length; at++) staging[table + row * width + at] = blocks[at] as number;
    }
    this.device.upload?.(this.address, new Uint8Array(staging.buffer, 0, 4 * end), 4 * end);
  }

  private inputs({ rows, width, reach }: Bucket): Tensors {
    const part = (index: number, ...shape: number[]): Tensor => ({
      type: 'int32',
      shape,
      data: this.address + BigInt(4 * index * strideOf(rows)),
    });
    const vectors = this.vectors.map((name, index) => [name, part(index, name === 'bounds' ? rows + 1 : rows)]);
    return {
      ...Object.fromEntries(vectors),
      block_table: part(this.vectors.length, rows, width),
      reach: hostTensor(Int32Array.from(reach)),
    };
  }
}

/** Room for the bounds of so many rows. Kernels may expect a tensor to start at a multiple of 256 bytes. */
function strideOf(rows: number): number {
  return Math.ceil((rows + 1) / 64) * 64;
}
