// Finds devices, and chooses one.
import { Cpu } from './cpu.js';
import { Cuda, countCudaDevices, loadCudaRuntime } from './cuda.js';
import type { Device } from './device.js';
import { Runtime } from './runtime.js';

/** How many GPUs this build of onnxruntime can use, and if none, why not. */
export function findGpus(runtime: Runtime): { count: number; obstacle?: string } {
  try {
    runtime.withCudaOptions(0);
    return { count: countCudaDevices(loadCudaRuntime()) };
  } catch (error) {
    // onnxruntime puts its own source location before the loader's words.
    return { count: 0, obstacle: (error as Error).message.replace(/^.*(?=Failed to load library)/s, '') };
  }
}

/** The number of usable CUDA devices. */
export function countGpus(ortLibrary?: string): number {
  const runtime = new Runtime({ ortLibrary, threads: 1 });
  const { count } = findGpus(runtime);
  runtime.close();
  return count;
}

/** Opens `auto`, `cpu`, `cuda` or `cuda:i`. Only `auto` falls back to the CPU. */
export function openDevice(runtime: Runtime, choice: string): { device: Device; reason: string } {
  const reason = `--device is ${choice}`;
  if (choice === 'cpu') return { device: new Cpu(), reason };
  const match = /^(?:auto|cuda(?::(\d+))?)$/.exec(choice);
  if (!match) throw new Error(`Unknown device "${choice}". Expected auto, cpu, cuda or cuda:N.`);

  const gpu = Number(match[1] ?? 0);
  const { count, obstacle = `${count} CUDA devices were found` } = findGpus(runtime);
  if (gpu < count) {
    return { device: new Cuda(loadCudaRuntime(), gpu), reason: choice === 'auto' ? obstacle : reason };
  }
  if (choice === 'auto') return { device: new Cpu(), reason: `CUDA is not usable: ${obstacle}` };
  throw new Error(`Cannot use ${choice}: ${obstacle}. Run \`tokenwire doctor\` to see what is missing.`);
}
