// Finds devices, and chooses one.

import { Runtime } from '../ground/onnx/runtime.js';
import { Cpu } from './cpu/cpu.js';
import { Cuda } from './cuda/cuda.js';
import { loadCudaRuntime } from './cuda/cuda-runtime.js';
import { findGpus } from './cuda/provider.js';
import type { Device } from './device.js';
import { WebGpu } from './webgpu/webgpu.js';

/** The device whose memory is the host's. */
export const hostDevice = (): Device => new Cpu();

/** The number of usable CUDA devices. */
export function countGpus(ortLibrary?: string): number {
  const runtime = new Runtime({ ortLibrary, threads: 1 });
  const { count } = findGpus(runtime);
  runtime.close();
  return count;
}

/** Opens `auto`, `cpu`, `webgpu`, `cuda` or `cuda:i`. `auto` is CUDA, or else the CPU. */
export function openDevice(runtime: Runtime, choice: string): { device: Device; reason: string } {
  const reason = `--device is ${choice}`;
  if (choice === 'cpu') return { device: new Cpu(), reason };
  if (choice === 'webgpu') return { device: openWebGpu(runtime), reason };
  const match = /^(?:auto|cuda(?::(\d+))?)$/.exec(choice);
  if (!match) throw new Error(`Unknown device "${choice}". Expected auto, cpu, webgpu, cuda or cuda:N.`);

  const gpu = Number(match[1] ?? 0);
  const { count, obstacle = `${count} CUDA devices were found` } = findGpus(runtime);
  if (gpu < count) {
    return { device: new Cuda(loadCudaRuntime(), gpu, runtime), reason: choice === 'auto' ? obstacle : reason };
  }
  if (choice === 'auto') return { device: new Cpu(), reason: `CUDA is not usable: ${obstacle}` };
  throw new Error(`Cannot use ${choice}: ${obstacle}. Run \`tokenwire doctor\` to see what is missing.`);
}

function openWebGpu(runtime: Runtime): Device {
  try {
    return new WebGpu(runtime);
  } catch (error) {
    const needs = 'It needs an adapter with float16 shaders, and on Linux a Vulkan driver and loader.';
    throw new Error(`Cannot use webgpu. ${needs} onnxruntime says: ${(error as Error).message}`);
  }
}
