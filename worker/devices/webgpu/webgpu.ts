// Device memory through onnxruntime's WebGPU provider. A buffer is a handle and no address, so graphs fill and copy it.
import koffi from 'koffi';
import { Graph } from '../../ground/onnx/graph.js';
import type { Provider } from '../../ground/onnx/provider.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import type { Session } from '../../ground/onnx/session.js';
import { type FloatType, hostTensor, int64s, type Tensor } from '../../ground/onnx/tensor.js';
import type { BlockCopy, CacheNeeds, Device, OperatorChoice, OperatorOptions } from '../device.js';
import { gpuOperators } from '../gpu/operators.js';

const provider: Provider = {
  memory: ['WebGPU_Buf', 0],
  // Otherwise products are summed in float16.
  append: (api, options) =>
    api.call('SessionOptionsAppendExecutionProvider', options, 'WebGPU', ['enableMatmulFp32Accumulation'], ['1'], 1),
};

/** From 32 tokens on, a windowed layer goes to a shader whose logprobs are off by over 1 on Mesa's adapter. */
const limits = { blockSize: 64, prefillTokens: 256, longestWindowedSpan: 31 };
/** WebGPU does not tell how much memory there is. */
const cacheBytes = 2 ** 30;
/** The largest buffer that any adapter binds. */
const mostTensorBytes = 2 ** 27;

/** Each graph takes a buffer as 32-bit words, whatever it holds. */
const helpers = {
  transfer: (graph: Graph) => graph.op('Identity', [graph.input('from', 'int32')]),
  zero: (graph: Graph) => graph.op('Expand', [graph.input('zero', 'int32'), graph.input('shape', 'int64')]),
  copy(graph: Graph) {
    const blocks = graph.input('blocks', 'int32');
    const sources = graph.op('Gather', [blocks, graph.input('from', 'int32')]);
    return graph.op('ScatterND', [blocks, graph.input('targets', 'int64'), sources]);
  },
};

const wordsIn = (bytes: number) => Math.ceil(bytes / 4);
const words = (data: bigint | Int32Array, bytes: number): Tensor => ({ type: 'int32', shape: [wordsIn(bytes)], data });

/** Host memory has room up to the next word, since tensors start at multiples of four. */
function hostWords(at: bigint | Uint8Array, bytes: number): Tensor {
  const length = wordsIn(bytes);
  if (typeof at === 'bigint') return words(new Int32Array(koffi.view(at, 4 * length)), bytes);
  return words(new Int32Array(at.buffer, at.byteOffset, length), bytes);
}

export class WebGpu implements Device {
  readonly name = 'webgpu';
  readonly provider = provider;
  readonly decodesApart = true;
  /** The sampler's sums and noise are in float64, which WebGPU lacks. */
  readonly samplesOnHost = true;
  private readonly sessions = new Map<keyof typeof helpers, Session>();
  /** Each buffer's bytes. */
  private readonly allocations = new Map<bigint, number>();

  /** Throws if there is no adapter. */
  constructor(private readonly runtime: Runtime) {
    this.helper('transfer');
  }

  operators(_stored: FloatType, options: OperatorOptions): OperatorChoice {
    return gpuOperators('float16', limits, options);
  }

  cacheBudget({ largestShare, spareBytes }: CacheNeeds): number {
    return Math.min(cacheBytes, mostTensorBytes / largestShare - spareBytes);
  }

  allocate(bytes: number): bigint {
    const buffer = this.helper('transfer').allocate(4 * wordsIn(bytes));
    this.allocations.set(buffer, bytes);
    // The provider hands out used buffers again.
    const inputs = { zero: hostTensor(Int32Array.of(0)), shape: int64s([wordsIn(bytes)]) };
    this.helper('zero').run(inputs, { to: words(buffer, bytes) });
    return buffer;
  }

  free(buffer: bigint): void {
    this.helper('transfer').free(buffer);
    this.allocations.delete(buffer);
  }

  upload(to: bigint, from: bigint | Uint8Array, bytes: number): void {
    this.helper('transfer').run({ from: hostWords(from, bytes) }, { to: words(to, bytes) });
  }

  download(to: bigint, from: bigint, bytes: number): void {
    this.helper('transfer').run({ from: words(from, bytes) }, { to: hostWords(to, bytes) });
  }

  copyWithin(buffers: bigint[], copies: BlockCopy[], blockBytes: number): void {
    // They are made all at once, so of two copies into one block only the last may stay.
    const sources = new Map(copies.map(({ from, to }) => [to, from]));
    const from = hostTensor(Int32Array.from(sources.values()));
    const targets = int64s([...sources.keys()], [sources.size, 1]);
    for (const data of buffers) {
      const shape = [(this.allocations.get(data) as number) / blockBytes, blockBytes / 4];
      const blocks: Tensor = { type: 'int32', shape, data };
      this.helper('copy').run({ blocks, from, targets }, { to: blocks });
    }
  }

  /** The provider keeps freed buffers until its last session has closed. */
  release(): void {
    for (const buffer of this.allocations.keys()) this.free(buffer);
    for (const session of this.sessions.values()) session.close();
    this.sessions.clear();
  }

  private helper(name: keyof typeof helpers): Session {
    const known = this.sessions.get(name);
    if (known) return known;
    const graph = new Graph();
    graph.output('to', 'int32', helpers[name](graph));
    const session = this.runtime.createSession(graph, provider);
    this.sessions.set(name, session);
    return session;
  }
}
