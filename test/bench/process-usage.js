/** CPU time and memory of a process with all its descendants, from Linux's /proc. */
import { readdirSync, readFileSync } from 'node:fs';

const SECONDS_PER_TICK = 0.01;

function family(pid) {
  const children = readdirSync(`/proc/${pid}/task`).flatMap(
    (thread) => readFileSync(`/proc/${pid}/task/${thread}/children`, 'utf8').match(/\d+/g) ?? [],
  );
  return [pid, ...children.flatMap(family)];
}

const total = (pid, measure) => family(pid).reduce((sum, member) => sum + measure(member), 0);

/** User and system time so far. */
export function cpuSeconds(pid) {
  return total(pid, (member) => {
    const stat = readFileSync(`/proc/${member}/stat`, 'utf8');
    const [user, system] = stat
      .slice(stat.lastIndexOf(')') + 2)
      .split(' ')
      .slice(11, 13)
      .map(Number);
    return (user + system) * SECONDS_PER_TICK;
  });
}

function megabytes(pid, field) {
  const pattern = new RegExp(`^${field}:\\s*(\\d+) kB`, 'm');
  return total(pid, (member) => (pattern.exec(readFileSync(`/proc/${member}/status`, 'utf8'))[1] * 1024) / 1e6);
}

/** The sum of each process's own peak resident memory since it started. */
export const lifetimePeakMegabytes = (pid) => megabytes(pid, 'VmHWM');

export const residentMegabytes = (pid) => megabytes(pid, 'VmRSS');

/** Awaits the work, and adds to its result the highest resident memory seen meanwhile, as `peakMegabytes`. */
export async function withPeakMemory(pid, work) {
  const samples = [];
  const sample = () => samples.push(megabytes(pid, 'VmRSS'));
  const timer = setInterval(sample, 100);
  const result = await work.finally(() => clearInterval(timer));
  sample();
  return { ...result, peakMegabytes: Math.max(...samples) };
}
