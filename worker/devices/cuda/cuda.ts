import type { Provider } from '../../ground/onnx/provider.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import type { FloatType } from '../../ground/onnx/tensor.js';
import type { BlockCopy, CacheNeeds, Device, OperatorChoice, OperatorOptions } from '../device.js';
import { gpuOperators } from '../gpu/operators.js';
import type { CudaRuntime } from './cuda-runtime.js';
import { cudaProvider } from './provider.js';

const computeCapabilityMajor = 75;
const hostToDevice = 1;
const deviceToHost = 2;
const deviceToDevice = 3;

/** With smaller blocks, a prefill first gathers every sequence's keys and values into a dense copy. */
const limits = { blockSize: 256, prefillTokens: 2048 };
/** What stays free in any case, for graphs that are yet to be captured. */
const marginBytes = 2 ** 29;
/** For the CUDA context, cuBLAS, cuDNN and captured graphs, which do not say what they take. */
const unseenBytes = 2 ** 30;

/** One GPU, for the thread that opens it. No other thread calls CUDA. */
export class Cuda implements Device {
  readonly name: string;
  readonly provider: Provider;
  readonly replays = true;
  readonly decodesApart = true;
  readonly budgetsLast = true;
  readonly budgetFlag = '--gpu-memory-utilization';
  private readonly cuda: CudaRuntime;
  /** Each one's bytes. */
  private readonly allocations = new Map<bigint, number>();

  constructor(
    cuda: CudaRuntime,
    private readonly gpu: number,
    private readonly runtime: Runtime,
  ) {
    this.name = `cuda:${gpu}`;
    this.provider = cudaProvider(gpu);
    this.cuda = cuda;
    cuda('cudaSetDevice', gpu);
  }

  /** Attention has no float32 kernel on CUDA, and bfloat16 needs Ampere. */
  operators(stored: FloatType, options: OperatorOptions): OperatorChoice {
    const major: [number] = [0];
    this.cuda('cudaDeviceGetAttribute', major, computeCapabilityMajor, this.gpu);
    return gpuOperators(stored === 'float16' || major[0] < 8 ? 'float16' : 'bfloat16', limits, options);
  }

  /** What is held is counted up, since a fall in what is free may be another process's doing. */
  cacheBudget({ workers, utilization = 0.9, spareBytes }: CacheNeeds): number {
    const free = [0];
    const total = [0];
    this.cuda('cudaMemGetInfo', free, total);
    let held = unseenBytes + this.runtime.arenaBytes();
    for (const bytes of this.allocations.values()) held += bytes;
    const share = (utilization * Number(total[0])) / workers;
    return Math.min(share - held, Number(free[0]) - marginBytes) - spareBytes;
  }

  allocate(bytes: number): bigint {
    const address: [bigint] = [0n];
    this.cuda('cudaMalloc', address, bytes);
    this.allocations.set(address[0], bytes);
    this.cuda('cudaMemset', address[0], 0, bytes);
    this.finish();
    return address[0];
  }

  free(address: bigint): void {
    this.cuda('cudaFree', address);
    this.allocations.delete(address);
  }

  upload(to: bigint, from: bigint | Uint8Array, bytes: number): void {
    this.cuda('cudaMemcpy', to, from, bytes, hostToDevice);
    this.finish();
  }

  download(to: bigint | Uint8Array, from: bigint, bytes: number): void {
    this.cuda('cudaMemcpy', to, from, bytes, deviceToHost);
  }

  copyWithin(buffers: bigint[], copies: BlockCopy[], bytes: number): void {
    for (const { from, to } of copies) {
      const target = BigInt(to * bytes);
      const source = BigInt(from * bytes);
      for (const at of buffers) this.cuda('cudaMemcpy', at + target, at + source, bytes, deviceToDevice);
    }
    this.finish();
  }

  release(): void {
    for (const address of this.allocations.keys()) this.free(address);
  }

  /** Writes to the device return early, and onnxruntime's streams do not wait for the default one. */
  private finish(): void {
    this.cuda('cudaDeviceSynchronize');
  }
}
