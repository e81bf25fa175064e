interface Closable {
  close(): void;
}

/**
 * The model that is loaded and waits for its switch. The memory budget has room for one beside the serving one, so of
 * two updates that race, the winner may have to load again when it commits.
 */
export class StagedWeights<Model extends Closable> {
  #staged?: { digest: string; model: Model; expiry: NodeJS.Timeout };
  #loading?: Promise<Model>;

  constructor(
    private readonly load: (folder: string) => Promise<Model>,
    private readonly lifetimeMs = 10 * 60_000,
  ) {}

  /** Calls must not overlap. Staging the same digest again renews it. */
  async stage(digest: string, folder: string): Promise<void> {
    let model = this.take(digest);
    if (!model) {
      this.#discard();
      this.#loading = this.load(folder);
      model = await this.#loading;
    }
    this.#staged = { digest, model, expiry: setTimeout(() => this.#discard(), this.lifetimeMs).unref() };
  }

  /** Hands the model over to the caller, who must close it. */
  take(digest: string): Model | undefined {
    if (this.#staged?.digest !== digest) return undefined;
    const { model, expiry } = this.#staged;
    clearTimeout(expiry);
    this.#staged = undefined;
    return model;
  }

  async close(): Promise<void> {
    await Promise.allSettled([this.#loading]);
    this.#discard();
  }

  #discard(): void {
    if (this.#staged) this.take(this.#staged.digest)?.close();
  }
}
