interface Closable {
  close(): void;
}

/** Two updates may race, and each must find its weights when it commits. */
const mostStaged = 2;

/** Models that are loaded and wait for their switch, by checkpoint digest. */
export class StagedWeights<Model extends Closable> {
  readonly #staged = new Map<string, { model: Model; expiry: NodeJS.Timeout }>();
  #loading: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly load: (folder: string) => Promise<Model>,
    private readonly lifetimeMs = 10 * 60_000,
  ) {}

  /** Loads one checkpoint at a time, to bound memory. Staging a digest again renews it. */
  stage(digest: string, folder: string): Promise<void> {
    const staged = this.#loading.then(async () => {
      const model = this.take(digest) ?? (await this.#makeRoomAndLoad(folder));
      const expiry = setTimeout(() => this.take(digest)?.close(), this.lifetimeMs).unref();
      this.#staged.set(digest, { model, expiry });
    });
    this.#loading = staged.catch(() => {});
    return staged;
  }

  /** Hands a model over to the caller, who must close it. */
  take(digest: string): Model | undefined {
    const entry = this.#staged.get(digest);
    clearTimeout(entry?.expiry);
    this.#staged.delete(digest);
    return entry?.model;
  }

  async close(): Promise<void> {
    await this.#loading;
    for (const digest of this.#staged.keys()) this.take(digest)?.close();
  }

  #makeRoomAndLoad(folder: string): Promise<Model> {
    const [oldest] = this.#staged.keys();
    if (oldest !== undefined && this.#staged.size >= mostStaged) this.take(oldest)?.close();
    return this.load(folder);
  }
}
