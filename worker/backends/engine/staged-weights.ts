/**
 * The weights that are loaded and wait for their switch. The memory budget has room for one set beside the serving one,
 * so of two updates that race, the winner may have to load again when it commits.
 */
export class StagedWeights<Weights> {
  private staged?: { digest: string; weights: Weights; expiry: NodeJS.Timeout };
  private loading?: Promise<Weights>;

  constructor(
    private readonly load: (folder: string) => Promise<Weights>,
    private readonly free: (weights: Weights) => void,
    private readonly lifetimeMs = 10 * 60_000,
  ) {}

  /** Calls must not overlap. Staging the same digest again renews it. */
  async stage(digest: string, folder: string): Promise<void> {
    let weights = this.take(digest);
    if (!weights) {
      this.discard();
      this.loading = this.load(folder);
      weights = await this.loading;
    }
    this.staged = { digest, weights, expiry: setTimeout(() => this.discard(), this.lifetimeMs).unref() };
  }

  has(digest: string): boolean {
    return this.staged?.digest === digest;
  }

  /** They stay staged, and may be freed once the caller yields. */
  peek(digest: string): Weights | undefined {
    return this.has(digest) ? this.staged?.weights : undefined;
  }

  /** Hands the weights over to the caller, who must free them. */
  take(digest: string): Weights | undefined {
    if (this.staged?.digest !== digest) return undefined;
    const { weights, expiry } = this.staged;
    clearTimeout(expiry);
    this.staged = undefined;
    return weights;
  }

  async close(): Promise<void> {
    await Promise.allSettled([this.loading]);
    this.discard();
  }

  private discard(): void {
    if (this.staged) this.free(this.take(this.staged.digest) as Weights);
  }
}
