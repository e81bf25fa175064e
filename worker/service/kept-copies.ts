// Where a worker finds kept weights: in a folder that it shares with the gateways, or among the copies that it has fetched.
import { randomUUID } from 'node:crypto';
import { existsSync } from 'node:fs';
import { mkdir, readdir, rename, rm } from 'node:fs/promises';
import { dirname, join, relative, resolve } from 'node:path';
import { TOUCH_MS, tendFolders } from '../../proto/held-folders.js';
import { type KeptSet, pathOf } from '../../proto/kept-sets.js';
import { Refusal } from '../ground/refusal.js';

const PREFIX = '.worker-';
const SCRATCH = '.scratch';
/** How long a copy waits for its commit, and how many copies of a whole model may. */
const UNCOMMITTED = { ms: 600_000, bases: 2 };

/** A gateway answers this by sending the set. */
export class Lacking extends Error {}

export class KeptCopies {
  private readonly shared: string;
  private readonly own: string;
  private readonly making = new Map<string, Promise<unknown>>();
  /** When each copy came that has yet to be used, the oldest first. */
  private readonly uncommitted = new Map<string, { shelf: string; at: number }>();
  /** The copies that were not there at the start. */
  private readonly made = new Set<string>();
  private readonly timer: NodeJS.Timeout;
  private tidied: Promise<unknown>;

  /**
   * A worker that starts again under the same `name` takes its copies over. `needed` says which must stay, and is undefined
   * while the fleet's state is unknown, when all that were taken over stay.
   */
  constructor(
    checkpointDir: string,
    name: string,
    private readonly needed: () => KeptSet[] | undefined,
  ) {
    this.shared = resolve(checkpointDir);
    this.own = join(this.shared, PREFIX + encodeURIComponent(name));
    this.tidied = rm(join(this.own, SCRATCH), { recursive: true, force: true }).catch(() => {});
    this.timer = setInterval(() => this.tidy(), TOUCH_MS).unref();
    void this.tidy();
  }

  find(set: KeptSet): string | undefined {
    if (!/^[0-9a-f]{1,128}$/.test(set.digest)) throw new Refusal('A checkpoint digest must be lower-case hexadecimal.');
    if (!/^[a-z]*$/.test(set.shelf)) throw new Refusal('A shelf must be named in lower-case letters.');
    return [this.own, this.shared].map((root) => join(root, pathOf(set))).find((folder) => existsSync(folder));
  }

  folderOf(set: KeptSet): string {
    const folder = this.find(set);
    if (folder) return folder;
    throw new Lacking(`${pathOf(set)} is not in this worker's --checkpoint-dir.`);
  }

  /** Has `fill` write the set into an empty folder, unless it is there once any earlier call for it has ended. */
  async make(set: KeptSet, fill: (folder: string) => Promise<void>): Promise<void> {
    const path = pathOf(set);
    while (this.making.has(path)) await this.making.get(path)?.catch(() => {});
    if (this.find(set)) return;
    const made = this.write(set, fill).finally(() => this.making.delete(path));
    this.making.set(path, made);
    await made;
  }

  /** Removes the copies that are not needed. It never rejects, since the next round tries again. */
  tidy(): Promise<unknown> {
    const tidy = async () => {
      await tendFolders(this.shared, PREFIX, [this.own]);
      const copies = await this.list();
      for (const path of copies) if (!this.stays(path)) await this.remove(path);
    };
    this.tidied = this.tidied.then(tidy).catch(() => {});
    return this.tidied;
  }

  /** These are in use, so from now on they stay only while they are needed. */
  committed(sets: KeptSet[]): void {
    for (const set of sets) this.uncommitted.delete(pathOf(set));
    void this.tidy();
  }

  close(): void {
    clearInterval(this.timer);
  }

  private async write(set: KeptSet, fill: (folder: string) => Promise<void>): Promise<void> {
    const path = pathOf(set);
    const bases = [...this.uncommitted].filter(([, { shelf }]) => shelf === '').reverse();
    if (set.shelf === '') for (const [old] of bases.slice(UNCOMMITTED.bases - 1)) this.uncommitted.delete(old);
    await this.tidy();
    const scratch = this.scratchPath();
    try {
      await mkdir(scratch, { recursive: true });
      await fill(scratch);
      await mkdir(dirname(join(this.own, path)), { recursive: true });
      this.uncommitted.set(path, { shelf: set.shelf, at: performance.now() });
      this.made.add(path);
      await rename(scratch, join(this.own, path));
    } catch (error) {
      const { syscall, code } = error as NodeJS.ErrnoException;
      if (!syscall) throw error;
      throw new Error(`${path} is not in --checkpoint-dir ${this.shared}, and no copy can be written there (${code}).`);
    } finally {
      await rm(scratch, { recursive: true, force: true }).catch(() => {});
    }
  }

  private stays(path: string): boolean {
    const came = this.uncommitted.get(path)?.at;
    if (came !== undefined && performance.now() - came < UNCOMMITTED.ms) return true;
    this.uncommitted.delete(path);
    return this.needed()?.some((set) => pathOf(set) === path) ?? !this.made.has(path);
  }

  /** A set is a folder of files, where a shelf is a folder of folders. */
  private async list(): Promise<string[]> {
    const entries = await readdir(this.own, { recursive: true, withFileTypes: true });
    const folders = entries.filter((each) => each.isFile()).map(({ parentPath }) => relative(this.own, parentPath));
    return [...new Set(folders)].filter((path) => path && !path.startsWith(SCRATCH));
  }

  /** By a rename, so that a set is whole or absent. */
  private async remove(path: string): Promise<void> {
    const scratch = this.scratchPath();
    await mkdir(dirname(scratch), { recursive: true });
    this.made.delete(path);
    await rename(join(this.own, path), scratch);
    await rm(scratch, { recursive: true, force: true });
  }

  private scratchPath(): string {
    return join(this.own, SCRATCH, randomUUID());
  }
}
