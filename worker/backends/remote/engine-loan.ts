import { Refusal } from '../../ground/refusal.js';
import type { EngineDriver } from './engine-driver.js';
import type { EngineStage } from './engine-stage.js';
import type { ServingWeights } from './serving-weights.js';

/** Lends an engine to a trainer's broadcast. Until it is back, it gets no other call. */
export class EngineLoan {
  /** `had` is the digest that the engine had before. */
  private lent?: { had?: string; blocked?: boolean };

  /** `turn` keeps a step apart from every load, pause and sleep. */
  constructor(
    private readonly driver: EngineDriver,
    private readonly serving: ServingWeights,
    private readonly stage: EngineStage,
    private readonly turn: <Result>(task: () => Promise<Result>) => Promise<Result>,
  ) {}

  get active(): boolean {
    return this.lent !== undefined;
  }

  get blocked(): boolean {
    return Boolean(this.lent?.blocked);
  }

  /** Whether the engine has the serving weights. */
  get whole(): boolean {
    return this.serving.inEngine;
  }

  /** Finds out whether the engine has restarted, before a broadcast counts on it. */
  recognize(): Promise<void> {
    return this.turn(async () => {
      if (await this.driver.hasOurLabel()) return;
      this.serving.lacking = true;
      await this.driver.disown();
    });
  }

  /** Pauses the engine for a broadcast. `receive` or `takeBack` must follow. */
  lend(): Promise<void> {
    return this.turn(async () => {
      const { driver, stage } = this;
      if (stage.leased && stage.candidate?.path) throw new Refusal('An update from disk is under way.');
      stage.endLease();
      this.lent = { ...this.lent, had: driver.has?.digest };
      await driver.beginChange();
      driver.distrust();
    });
  }

  /** Says that the engine may never answer the call that it is in, until `takeBack`. */
  block(): void {
    this.lent = { ...this.lent, blocked: true };
  }

  /** Stages what the engine has received, for `leaseMs`. */
  receive(digest: string, scoreIds: number[], leaseMs: number) {
    return this.turn(async () => {
      const { driver, serving, stage } = this;
      const hadWeights = this.lent?.had === serving.weights.digest;
      if (!(await driver.hasOurLabel())) throw new Refusal('The engine has restarted during the update.');
      const probe = await driver.endChange(digest);
      const logprobs = scoreIds.length > 0 ? await driver.control.score(scoreIds) : [];
      await driver.obey(serving.orders.running);
      this.lent = undefined;
      stage.candidate = { digest, path: '', probe };
      stage.renew(leaseMs);
      return { probe, logprobs, hadWeights };
    });
  }

  /** Gives up a broadcast, or what it has staged as `digest`. An engine that was not `touched` keeps what it had. */
  takeBack(touched: boolean, digest: string): Promise<void> {
    return this.turn(async () => {
      const { driver, lent, serving, stage } = this;
      const staged = stage.holds(digest);
      if (!lent && !staged) return;
      this.lent = undefined;
      if (staged) stage.endLease();
      const had = touched ? undefined : lent?.had;
      serving.lacking = true;
      if (had !== undefined && (await driver.hasOurLabel())) await driver.endChange(had);
      if (!serving.orders.asleep) await serving.restore();
      else if (serving.inEngine) serving.lacking = false;
    });
  }
}
