import { isBroadcast, type Probe, STAGE_LEASE_MS, v1 } from '../../../proto/contract.js';
import { inTurns } from '../../ground/in-turns.js';
import { internal, Refusal } from '../../ground/refusal.js';
import type { InPlaceWeights, Orders } from '../backend.js';
import { checkLayout, checkValues } from './checkpoint-check.js';
import type { EngineDriver } from './engine-driver.js';
import { EngineLoan } from './engine-loan.js';
import { EngineStage } from './engine-stage.js';
import { EngineWatch } from './engine-watch.js';
import { ServingWeights, type Weights, type WeightsDeps } from './serving-weights.js';

/** Decides when an engine should have which weights: the serving ones, or for a while the staged ones. */
export class EngineWeights implements InPlaceWeights {
  /** Runs whatever must not meet a load, a pause or a sleep halfway. */
  readonly inTurn = inTurns();
  readonly loan: EngineLoan;
  private readonly starting: Weights;
  private readonly serving: ServingWeights;
  private readonly staged: EngineStage;
  private readonly driver: EngineDriver;
  private readonly watch: EngineWatch;
  /** Until a gateway has told of the fleet's state, the engine may well have the right weights. */
  private told = false;
  private ordersWaiting = 0;
  private watcher?: NodeJS.Timeout;
  private looking = false;

  constructor(private readonly deps: WeightsDeps) {
    this.driver = deps.driver;
    this.watch = new EngineWatch(deps.driver, deps.traffic, () => this.doubt());
    this.starting = { digest: '', path: this.driver.control.startingPath };
    this.serving = new ServingWeights(deps, this.starting);
    this.staged = new EngineStage((stillDue) => {
      deps.logger.warn('the staged weights were never committed');
      this.turn(async () => (stillDue() ? this.undo() : undefined)).catch(() => {});
    });
    this.loan = new EngineLoan(deps.driver, this.serving, this.staged, (task) => this.turn(task));
  }

  async start(): Promise<void> {
    await this.driver.start();
    this.serving.weights.probe = this.driver.has?.probe;
    this.serving.lacking = !this.driver.has;
    this.watcher = setInterval(() => this.look(), this.deps.watchMs);
  }

  /** Whether the engine may get another request. */
  get open(): boolean {
    const { trusted, paused } = this.driver;
    return this.ordersWaiting === 0 && !this.loan.active && trusted && !paused && this.serving.inEngine;
  }

  /** The engine's memory is another's, so nothing may be loaded or scored. */
  get asleep(): boolean {
    return this.serving.orders.asleep;
  }

  status() {
    const { blocked } = this.loan;
    const loading = !blocked && (this.serving.loading || this.staged.leased || this.loan.active);
    return { loading, lacksWeights: this.serving.lacking || blocked, startingProbe: this.starting.probe };
  }

  probeOf(digest: string): Probe | undefined {
    return [this.serving.weights, this.staged.candidate].find((weights) => weights?.digest === digest)?.probe;
  }

  /** The worker that is `first` also reads every value. Asleep, the load waits for the wake. */
  stage(digest: string, folder: string, first: boolean): Promise<void> {
    return this.turn(async () => {
      this.expectAtHand();
      if (digest === this.serving.weights.digest) return this.undo();
      if (this.staged.holds(digest)) return this.staged.renew(STAGE_LEASE_MS);
      if (this.driver.control.cannotLoad) throw new Refusal(this.driver.control.cannotLoad);
      const weights = digest ? { digest, path: folder } : this.starting;
      if (digest)
        checkLayout(folder, this.deps.folder, this.serving.weights.path || this.starting.path, this.driver.control);
      const check = async () => (first ? checkValues(folder) : undefined);
      // With no checkpoint to go back to, the values are read before the load and not beside it.
      const readFirst = this.asleep || !this.serving.weights.path;
      if (readFirst) await check();
      if (!this.asleep) await this.tryOut(weights, readFirst ? undefined : check, first);
      this.staged.candidate = weights;
    });
  }

  lease(digest: string, ms: number): Promise<void> {
    return this.turn(async () => {
      if (!this.staged.holds(digest)) return;
      if (ms > 0) this.staged.renew(ms);
      else await this.undo();
    });
  }

  /** Runs `score` on the weights of `digest`, if need be in a gap of a pause. Undefined while asleep. */
  whileRunning<Result>(digest: string, score: () => Promise<Result>): Promise<Result | undefined> {
    return this.turn(async () => {
      if (this.asleep) return undefined;
      this.expectAtHand();
      if (digest === this.serving.weights.digest) await this.undo();
      if (this.driver.has?.digest !== digest) throw internal('The staged weights were replaced. Try again.');
      await this.driver.run();
      return score().finally(() => this.driver.obey(this.serving.orders.running));
    });
  }

  /** `adopt` is called at the moment from which tokens belong to the new orders. */
  enter(orders: Orders, adopt: () => void): Promise<void> {
    this.ordersWaiting++;
    const enter = async () => {
      const { driver } = this;
      const commits = orders.checkpointDigest !== this.serving.weights.digest;
      const resumes = orders.admitting && !this.serving.orders.admitting;
      if (commits) await this.commit(orders);
      else if (resumes && this.deps.traffic.inEngine === 0) driver.distrust();
      this.serving.orders = orders;
      this.told = true;
      adopt();
      if (this.loan.active) return;
      if (orders.asleep) {
        // The trainer is about to wake the pool, and another sleep could lose what it has sent.
        if (commits && !this.serving.weights.path && this.serving.inEngine) return;
        this.staged.endLease();
        return driver.sleep();
      }
      if (this.staged.leased) return driver.obey(orders.running);
      // The probe of a stage is fresh, and only a restart since then has to be ruled out.
      if (commits && !driver.asleep) await this.serving.restore(() => driver.hasOurLabel());
      else if (this.mayRepair || driver.trusted || driver.asleep) await this.serving.restore();
      else await driver.obey(orders.running);
    };
    return this.turn(() => enter().finally(() => this.ordersWaiting--));
  }

  wake(): Promise<void> {
    return this.turn(async () => {
      this.serving.retryAtOnce();
      if (this.driver.asleep && !this.loan.active) await this.serving.restore();
    });
  }

  /** Running sequences compute their keys and values again. */
  recompute(): Promise<void> {
    return this.turn(async () => {
      this.deps.traffic.withdraw();
      if (this.deps.traffic.inEngine === 0 || this.asleep || this.loan.active || !this.driver.has) return;
      await this.driver.pause(true).finally(() => this.driver.obey(this.serving.orders.running));
    });
  }

  check(): Promise<void> {
    return this.turn(async () => {
      const { driver } = this;
      if (this.asleep || this.staged.leased || this.loan.active || !driver.has) return;
      await driver.run();
      if (!((await driver.hasOurLabel()) && (await driver.seemsUnchanged()))) {
        driver.distrust();
        await this.serving.confirm();
      }
      if (driver.has) await this.serving.restore();
    });
  }

  /** Holds all tokens back until the engine has shown that it has the serving weights, or has loaded them again. */
  doubt(): void {
    if (!this.driver.trusted) return;
    this.driver.distrust();
    void this.recover();
  }

  close(): void {
    clearInterval(this.watcher);
    this.staged.endLease();
  }

  /** During a pause nobody needs the weights, and whoever has changed them may be about to say so. */
  private get mayRepair(): boolean {
    return this.told && Boolean(this.serving.orders.admitting || this.serving.orders.finishing);
  }

  private expectAtHand(): void {
    if (this.loan.active) throw new Refusal("The engine is taken up by a trainer's broadcast.");
  }

  private turn<Result>(task: () => Promise<Result>): Promise<Result> {
    return this.inTurn(() => task().finally(this.deps.changed));
  }

  private async tryOut(weights: Weights, check: (() => Promise<void>) | undefined, first: boolean): Promise<void> {
    this.staged.endLease();
    try {
      await this.serving.load(weights, check);
      await this.driver.obey(this.serving.orders.running);
      this.staged.renew(STAGE_LEASE_MS);
    } catch (error) {
      const touched = !this.serving.inEngine;
      await this.serving.restore().catch(() => {});
      if (!(first && touched && (error as Refusal).code === v1.ErrorCode.ERROR_CODE_UNAVAILABLE)) throw error;
      // A worker that is only lost would hand the checkpoint on to the next engine.
      throw internal('The engine was lost while it loaded the checkpoint, so no other has tried it.');
    }
  }

  private async commit({ checkpointDigest, asleep }: Orders): Promise<void> {
    const { driver, serving, staged } = this;
    const { candidate } = staged;
    const inEngine = driver.has?.digest === checkpointDigest;
    if (isBroadcast(checkpointDigest) && !inEngine) {
      staged.endLease();
      serving.miss(checkpointDigest);
    } else {
      if (candidate?.digest !== checkpointDigest) throw new Refusal('The checkpoint is not staged.');
      staged.endLease();
      if (!inEngine) await (asleep ? driver.sleep() : serving.load(candidate));
      serving.replace(candidate);
    }
    staged.candidate = undefined;
  }

  private async undo(): Promise<void> {
    this.staged.endLease();
    if (!this.asleep && !this.loan.active) await this.serving.restore();
  }

  private recover(): Promise<void> {
    const recover = async () => {
      const { driver } = this;
      if (this.asleep || this.staged.leased || this.loan.active) return;
      if (driver.has && !driver.trusted) await this.serving.confirm();
      if (driver.has || this.mayRepair) await this.serving.restore(async () => true);
    };
    return this.turn(recover).catch(() => {});
  }

  private async look(): Promise<void> {
    if (this.looking || this.asleep || this.staged.leased || this.loan.active || this.serving.loading) return;
    this.looking = true;
    await (this.driver.trusted && this.driver.has && !this.serving.lacking ? this.watch.look() : this.recover());
    this.looking = false;
  }
}
