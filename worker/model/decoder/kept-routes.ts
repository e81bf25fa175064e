// The experts that each position went to, kept on the host under the number of the block that has its keys and values.
// So a prefix hit finds them. Only spans that are `routed` write here, and a block takes memory from its first write.
import type { Program } from '../../architectures/program.js';
import type { BlockCopy, Device } from '../../devices/device.js';
import type { Tensors } from '../../ground/onnx/session.js';
import type { Span } from './feeds.js';

/** A step's choices as the graph gives them: [layer with experts][token][experts for a token], `stride` values a layer. */
interface Choices {
  values: Int32Array;
  stride: number;
}

export interface Routes {
  rows: Uint16Array;
  /** Of one position's row. A layer without experts has zeros. */
  shape: [layers: number, perToken: number];
}

export class KeptRoutes {
  private readonly shape: Routes['shape'];
  private readonly blocks = new Map<number, Uint16Array>();
  /** Where replayed steps leave their choices on the device, and the host's copy. */
  private readonly replayed?: Choices & { address: bigint };

  constructor(
    private readonly device: Device,
    private readonly program: Program,
    sequences: number,
  ) {
    this.shape = [program.config.layers, program.routes[0]?.perToken ?? 0];
    // Kernels may expect a tensor to start at a multiple of 256 bytes.
    const stride = Math.ceil((sequences * this.shape[1]) / 64) * 64;
    const length = program.routes.length * stride;
    if (device.replays && length > 0) {
      this.replayed = { stride, values: new Int32Array(length), address: device.allocate(4 * length) };
    }
  }

  /** Calls `run` with the outputs that it must fetch for the sake of these spans: none, unless one is routed. */
  during(spans: Span[], run: (outputs: Tensors) => void): void {
    if (!spans.some(({ routed }) => routed)) {
      run({});
      return;
    }
    const tokens = spans.reduce((sum, span) => sum + span.tokens.length, 0);
    const stride = tokens * this.shape[1];
    const values = new Int32Array(this.program.routes.length * stride);
    run(this.outputs(tokens, (index) => values.subarray(index * stride, (index + 1) * stride)));
    this.keep(spans, { values, stride });
  }

  /** The outputs of a step that will be replayed. It cannot know who will ask, so it always leaves them on the device. */
  replayedOutputs(tokens: number): Tensors {
    if (!this.replayed) return {};
    const { address, stride } = this.replayed;
    return this.outputs(tokens, (index) => address + BigInt(4 * index * stride));
  }

  afterReplay(spans: Span[]): void {
    if (!this.replayed || !spans.some(({ routed }) => routed)) return;
    const { values, address } = this.replayed;
    this.device.download?.(new Uint8Array(values.buffer), address, values.byteLength);
    this.keep(spans, this.replayed);
  }

  copyBlocks(copies: BlockCopy[]): void {
    for (const { from, to } of copies) {
      const rows = this.blocks.get(from);
      if (rows) this.blocks.set(to, rows.slice());
    }
  }

  /** The rows of these positions, one after the other. Routed spans must have computed them. */
  read(blocks: readonly number[], from: number, to: number): Routes {
    const width = this.shape[0] * this.shape[1];
    const rows = new Uint16Array((to - from) * width);
    for (let position = from; position < to; position++)
      rows.set(this.row(blocks, position), (position - from) * width);
    return { rows, shape: this.shape };
  }

  private outputs(tokens: number, dataOf: (index: number) => Int32Array | bigint): Tensors {
    const shape = [tokens, this.shape[1]];
    return Object.fromEntries(
      this.program.routes.map(({ output }, index) => [output, { type: 'int32', shape, data: dataOf(index) }]),
    );
  }

  private keep(spans: Span[], { values, stride }: Choices): void {
    const perToken = this.shape[1];
    let token = 0;
    for (const { blocks, start, tokens, routed } of spans) {
      for (let at = 0; routed && at < tokens.length; at++) {
        const row = this.row(blocks, start + at);
        this.program.routes.forEach(({ layer }, index) => {
          const first = index * stride + (token + at) * perToken;
          for (let rank = 0; rank < perToken; rank++) row[layer * perToken + rank] = values[first + rank] as number;
        });
      }
      token += tokens.length;
    }
  }

  private row(blocks: readonly number[], position: number): Uint16Array {
    const { blockSize } = this.program.operators;
    const width = this.shape[0] * this.shape[1];
    const block = blocks[Math.floor(position / blockSize)] as number;
    const rows = this.blocks.get(block) ?? new Uint16Array(blockSize * width);
    this.blocks.set(block, rows);
    const first = (position % blockSize) * width;
    return rows.subarray(first, first + width);
  }
}
