// Decode steps in a few fixed shapes, each of which is captured as a CUDA graph when it is first met, and then replayed.
//
// A replay takes no inputs. It reads and writes the addresses of its capture, so those must be on the device, and stay
// where they are for as long as this object lives. It also keeps its capture's `reach`, which must so hold for any step
// of its shape. Fixed shapes serve without graphs too, as cuDNN makes a plan for each one.
import type { Device } from '../../devices/device.js';
import type { Session, Tensors } from '../../ground/onnx/session.js';
import { hostTensor, type Tensor } from '../../ground/onnx/tensor.js';
import { type Span, spareBlocks, tableWidth } from './feeds.js';

export interface DecodeLimits {
  sequences: number;
  context: number;
  blocks: number;
  blockSize: number;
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
  private readonly vectors: number;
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
    this.vectors = limits.slots ? 5 : 4;
    this.staging = new Int32Array(this.vectors * strideOf(sequences) + sequences * Math.ceil(context / blockSize));
    this.address = device.allocate(this.staging.byteLength);
  }

  /** Each span is one token, and `wanted` is as long. `logits` has room for a row of every sequence. */
  run(spans: Span[], wanted: number[], logits: Tensor, moreOutputs?: (rows: number) => Tensors): void {
    const bucket = bucketOf(spans.length, tableWidth(spans), this.limits);
    const { rows, width } = bucket;
    const bytes = 4 * this.stage(spans, wanted, bucket);
    this.device.upload?.(this.address, new Uint8Array(this.staging.buffer, 0, bytes), bytes);

    const shape = `${rows}x${width}`;
    const captured = this.graphs.get(shape);
    if (captured !== undefined) {
      this.session.replay(captured);
      return;
    }
    // A run that fails may leave part of a graph behind, so its ID is never used again.
    const id = this.limits.eager ? undefined : ++this.lastId;
    const outputs = { logits: { ...logits, shape: logits.shape.with(0, rows) }, ...moreOutputs?.(rows) };
    this.session.run(this.inputs(bucket), outputs, id);
    if (id !== undefined) this.graphs.set(shape, id);
  }

  /** Returns how many numbers it has written. */
  private stage(spans: Span[], wanted: number[], { rows, width }: Bucket): number {
    const staging = this.staging;
    const stride = strideOf(rows);
    const { blank, sink } = spareBlocks(this.limits.blocks);
    const filler: Span = { blocks: [sink], start: 0, tokens: [0] };
    const table = this.vectors * stride;
    const end = this.vectors * stride + rows * width;
    staging.fill(0, 0, table).fill(blank, table, end);
    for (let row = 0; row < rows; row++) {
      const { blocks, start, tokens, slot } = spans[row] ?? filler;
      staging[row] = tokens[0] as number;
      staging[stride + row + 1] = row + 1;
      staging[2 * stride + row] = start;
      staging[3 * stride + row] = wanted[row] ?? row;
      if (slot) staging[4 * stride + row] = slot;
      for (let at = 0; at < blocks.length; at++) staging[table + row * width + at] = blocks[at] as number;
    }
    return end;
  }

  private inputs({ rows, width, reach }: Bucket): Tensors {
    const part = (index: number, ...shape: number[]): Tensor => ({
      type: 'int32',
      shape,
      data: this.address + BigInt(4 * index * strideOf(rows)),
    });
    return {
      token_ids: part(0, rows),
      bounds: part(1, rows + 1),
      starts: part(2, rows),
      wanted: part(3, rows),
      ...(this.limits.slots && { slots: part(4, rows) }),
      block_table: part(this.vectors, rows, width),
      reach: hostTensor(Int32Array.from(reach)),
    };
  }
}

/** Room for the bounds of so many rows. Kernels may expect a tensor to start at a multiple of 256 bytes. */
function strideOf(rows: number): number {
  return Math.ceil((rows + 1) / 64) * 64;
}
