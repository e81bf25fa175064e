import { Refusal } from '../ground/refusal.js';
import type { Adapter } from './backend.js';

/** A backend's loaded adapters by digest: those in use, and the last `spare` that were staged for a later use. */
export class AdapterShelf<Loaded> {
  /** The one that was staged longest ago comes first. */
  private readonly loaded = new Map<string, Loaded>();
  private used = new Set<string>();

  constructor(
    private readonly load: (digest: string, folder: string) => Promise<Loaded>,
    private readonly free: (loaded: Loaded) => void,
    private readonly spare: number,
  ) {}

  get digests(): string[] {
    return [...this.loaded.keys()];
  }

  /** Calls must not overlap. */
  async stage(digest: string, folder: string): Promise<void> {
    if (this.used.has(digest)) return;
    const loaded = this.loaded.get(digest) ?? (await this.load(digest, folder));
    this.loaded.delete(digest);
    this.loaded.set(digest, loaded);
    this.drop([...this.loaded.keys()].filter((each) => !this.used.has(each)).slice(0, -this.spare));
  }

  get({ name, digest }: Pick<Adapter, 'name' | 'digest'>): Loaded {
    const loaded = this.loaded.get(digest);
    if (loaded === undefined) throw new Refusal(`The adapter "${name}" is not staged.`);
    return loaded;
  }

  /** Frees those that were in use and are not among these. */
  use(adapters: Adapter[]): void {
    const previous = this.used;
    this.used = new Set(adapters.map(({ digest }) => digest));
    this.drop([...previous].filter((digest) => !this.used.has(digest)));
  }

  close(): void {
    this.drop([...this.loaded.keys()]);
  }

  private drop(digests: string[]): void {
    for (const digest of digests) {
      const loaded = this.loaded.get(digest);
      if (loaded !== undefined) this.free(loaded);
      this.loaded.delete(digest);
    }
  }
}
