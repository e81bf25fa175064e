import type { Weights } from './serving-weights.js';

/** The weights that wait for their commit, and for how long they may stand in the engine meanwhile. */
export class EngineStage {
  /** The last that passed staging. */
  candidate?: Weights;
  private timer?: NodeJS.Timeout;

  /** `expired` is given a function that says whether that lease is still the last. */
  constructor(private readonly expired: (stillDue: () => boolean) => void) {}

  /** True for as long as the engine has the candidate in place of the serving weights. */
  get leased(): boolean {
    return this.timer !== undefined;
  }

  holds(digest: string): boolean {
    return this.leased && this.candidate?.digest === digest;
  }

  renew(ms: number): void {
    this.endLease();
    const timer = setTimeout(() => this.expired(() => this.timer === timer), ms);
    this.timer = timer;
  }

  endLease(): void {
    clearTimeout(this.timer);
    this.timer = undefined;
  }
}
