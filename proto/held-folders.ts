// Folders that go with their process. It touches them while it lives, so that whoever shares the disk can clear up after it.
import { readdir, rm, stat, utimes } from 'node:fs/promises';
import { join } from 'node:path';

export const TOUCH_MS = 20_000;
/** Leaves room for a process that stalls, and for clocks that differ. */
const ABANDONED_MS = 300_000;

/** Touches the `own` folders in `parent`, and removes those of the others with this prefix that nobody has touched. */
export async function tendFolders(parent: string, prefix: string, own: string[]): Promise<void> {
  const now = new Date();
  const tend = async (folder: string) => {
    if (own.includes(folder)) await utimes(folder, now, now);
    else if (now.getTime() - (await stat(folder)).mtimeMs > ABANDONED_MS) await rm(folder, { recursive: true });
  };
  // The parent may be absent or read-only, and another process may be clearing it too.
  const names = await readdir(parent).catch(() => []);
  await Promise.allSettled(names.filter((name) => name.startsWith(prefix)).map((name) => tend(join(parent, name))));
}
