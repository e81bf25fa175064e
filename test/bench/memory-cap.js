/** A limit on a process's memory, as a container has: a cgroup inside this process's own. It needs Linux, and rights there. */
import { existsSync, mkdirSync, readFileSync, rmdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

export function memoryCap(bytes) {
  const memberships = readFileSync('/proc/self/cgroup', 'utf8');
  const version1 = /^\d+:memory:(.*)$/m.exec(memberships)?.[1];
  const own = version1 ? `/sys/fs/cgroup/memory${version1}` : `/sys/fs/cgroup${/^0::(.*)$/m.exec(memberships)[1]}`;
  const folder = join(own, `tokenwire-bench-${process.pid}`);
  const [limit, swap] = version1
    ? ['memory.limit_in_bytes', ['memory.swappiness', '0']]
    : ['memory.max', ['memory.swap.max', '0']];
  mkdirSync(folder);
  try {
    writeFileSync(join(folder, limit), String(bytes), { flag: 'r+' });
    if (existsSync(join(folder, swap[0]))) writeFileSync(join(folder, swap[0]), swap[1]);
  } catch (error) {
    rmdirSync(folder);
    throw error;
  }
  return {
    /** The words before a command that start it under the limit, from which Node then sizes its heap. */
    launcher: ['sh', '-c', 'echo $$ >"$0" && exec "$@"', join(folder, 'cgroup.procs')],
    remove: () => rmdirSync(folder),
  };
}
