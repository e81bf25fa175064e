import { spawnSync } from 'node:child_process';

/** Each engine's CUDA_VISIBLE_DEVICES, when several start on one host. Empty if there is nothing to divide. */
export function gpuShares(engines: number): string[] {
  if (engines === 1) return [];
  const visible =
    process.env.CUDA_VISIBLE_DEVICES ??
    spawnSync('nvidia-smi', ['--query-gpu=index', '--format=csv,noheader'], { encoding: 'utf8' }).stdout;
  const gpus = visible?.split(/[,\n]/).flatMap((gpu) => (/^(\d+$|GPU-|MIG-)/.test(gpu.trim()) ? gpu.trim() : [])) ?? [];
  if (gpus.length === 0) return [];
  const each = gpus.length / engines;
  if (!Number.isInteger(each)) {
    throw new Error(`--workers ${engines} cannot divide ${gpus.length} GPUs evenly. Set CUDA_VISIBLE_DEVICES.`);
  }
  return Array.from({ length: engines }, (_, index) => gpus.slice(index * each, (index + 1) * each).join(','));
}
