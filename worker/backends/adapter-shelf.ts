import { Refusal } from '../ground/refusal.js';
import type { Adapter } from './backend.js';

/**
 * A backend's adapters by digest. Of the fleet's, the `count` that were used last stay loaded, and the others come back
 * from their folders. As many again may be staged for a later use. One that is pinned is never freed.
 */
export class AdapterShelf<Loaded> {
  private readonly folders = new Map<string, string>();
  /** The one that was used longest ago comes first. */
  private readonly loaded = new Map<string, Loaded>();
  private readonly loading = new Map<string, Promise<Loaded>>();
  private readonly pins = new Map<string, number>();
  private used = new Set<string>();
  /** The fleet has ceased to use these. */
  private readonly retired = new Set<string>();

  constructor(
    private readonly load: (digest: string, folder: string) => Promise<Loaded>,
    private readonly free: (loaded: Loaded) => void,
    readonly count: number,
  ) {}

  get digests(): string[] {
    return [...new Set([...this.loaded.keys(), ...this.pins.keys()])];
  }

  /** One that is `idle` is not loaded until it is used. */
  async stage(digest: string, folder: string, idle = false): Promise<void> {
    this.folders.set(digest, folder);
    this.retired.delete(digest);
    try {
      if (!idle) await this.fetch(digest);
    } catch (error) {
      if (!this.used.has(digest)) this.folders.delete(digest);
      throw error;
    }
  }

  expect({ name, digest }: Pick<Adapter, 'name' | 'digest'>): void {
    if (!this.folders.has(digest)) throw new Refusal(`The adapter "${name}" is not staged.`);
  }

  peek(digest: string): Loaded | undefined {
    return this.loaded.get(digest);
  }

  /** Unless it is pinned, the result may be freed at once. */
  async fetch(digest: string): Promise<Loaded> {
    const known = this.loaded.get(digest) ?? this.loading.get(digest);
    this.touch(digest);
    if (known) return known;
    this.expect({ name: digest, digest });
    const loading = this.load(digest, this.folders.get(digest) as string);
    this.loading.set(digest, loading);
    try {
      const loaded = await loading;
      this.loaded.set(digest, loaded);
      this.trim();
      return loaded;
    } finally {
      this.loading.delete(digest);
    }
  }

  /** Returns what undoes it, to be called once. */
  pin(digest: string): () => void {
    this.pins.set(digest, (this.pins.get(digest) ?? 0) + 1);
    return () => {
      this.pins.set(digest, (this.pins.get(digest) as number) - 1);
      if (this.pins.get(digest)) return;
      this.pins.delete(digest);
      this.touch(digest);
      this.trim();
    };
  }

  async borrow<Result>(digest: string, use: (loaded: Loaded) => Result | Promise<Result>): Promise<Result> {
    const unpin = this.pin(digest);
    try {
      return await use(await this.fetch(digest));
    } finally {
      unpin();
    }
  }

  /** Forgets those that were in use and are not among these. */
  use(adapters: Adapter[]): void {
    for (const digest of this.used) this.retired.add(digest);
    this.used = new Set(adapters.map(({ digest }) => digest));
    for (const digest of this.used) this.retired.delete(digest);
    this.trim();
  }

  /** Frees these even if they are pinned. They are loaded anew when they are fetched. */
  outdate(isOutdated: (loaded: Loaded) => boolean): void {
    this.drop([...this.loaded].flatMap(([digest, loaded]) => (isOutdated(loaded) ? digest : [])));
  }

  async close(): Promise<void> {
    await Promise.allSettled(this.loading.values());
    this.outdate(() => true);
  }

  private touch(digest: string): void {
    const loaded = this.loaded.get(digest);
    if (this.loaded.delete(digest)) this.loaded.set(digest, loaded as Loaded);
  }

  private trim(): void {
    const idle = (digests: Iterable<string>) => [...digests].filter((digest) => !this.pins.has(digest));
    for (const digest of idle(this.retired)) {
      this.drop([digest]);
      this.folders.delete(digest);
      this.retired.delete(digest);
    }
    for (const used of [true, false]) {
      const alike = [...this.loaded.keys()].filter((each) => this.used.has(each) === used && !this.retired.has(each));
      this.drop(idle(alike).slice(0, Math.max(alike.length - this.count, 0)));
    }
  }

  private drop(digests: string[]): void {
    for (const digest of digests) {
      const loaded = this.loaded.get(digest);
      if (loaded !== undefined) this.free(loaded);
      this.loaded.delete(digest);
    }
  }
}
