import type { EngineDriver, Traffic } from './engine-driver.js';

/** How long a probe may wait in a full engine's queue before room is made for it. */
const PATIENCE_MS = 10_000;

/** Looks for a change of the weights that we have not made. An engine that does not answer is for the health check. */
export class EngineWatch {
  /** When the probe that is under way was sent, or last had room made for it. */
  private probingSince?: number;

  constructor(
    private readonly driver: Pick<EngineDriver, 'has' | 'paused' | 'hasOurLabel' | 'seemsUnchanged'>,
    private readonly traffic: Pick<Traffic, 'makeRoom'>,
    private readonly doubt: () => void,
  ) {}

  /** Resolves once the label has been read. The probe may take longer. */
  async look(now = performance.now()): Promise<void> {
    const { driver } = this;
    const { has } = driver;
    const judge = (unchanged: Promise<boolean>) =>
      unchanged.then(
        (same) => same || driver.has !== has || this.doubt(),
        () => {},
      );
    if (!driver.paused && this.probingSince === undefined) {
      this.probingSince = now;
      void judge(driver.seemsUnchanged()).then(() => {
        this.probingSince = undefined;
      });
    } else if (!driver.paused && now - (this.probingSince ?? now) >= PATIENCE_MS) {
      this.traffic.makeRoom(now - PATIENCE_MS);
      this.probingSince = now;
    }
    await judge(driver.hasOurLabel());
  }
}
