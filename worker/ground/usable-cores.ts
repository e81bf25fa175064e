import { existsSync, readFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';

/** The cores that this process may keep busy. Node 20 counts the host's, even in a container with a CPU limit. */
export function usableCores(cgroup = '/sys/fs/cgroup', cores = availableParallelism()): number {
  // The quota and its period, in version 2's one file or version 1's two.
  const files = ['cpu.max', 'cpu/cpu.cfs_quota_us', 'cpu/cpu.cfs_period_us'].map((name) => join(cgroup, name));
  const [quota, period] = files.filter(existsSync).flatMap((file) => readFileSync(file, 'utf8').trim().split(' '));
  const limit = Number(quota) / Number(period);
  // Threads that wait for each other lose more to throttling than a part of a core would gain.
  return limit > 0 ? Math.min(cores, Math.max(Math.floor(limit), 1)) : cores;
}
