import { isDeepStrictEqual } from 'node:util';
import type { Logger } from 'pino';
import { isBroadcast, type Probe, probeMismatch, STAGE_LEASE_MS, v1 } from '../../../proto/contract.js';
import { inTurns } from '../../ground/in-turns.js';
import { internal, Refusal } from '../../ground/refusal.js';
import { type InPlaceWeights, initialOrders, type Orders } from '../backend.js';
import { checkLayout, checkValues } from './checkpoint-check.js';
import { EngineError } from './engine-client.js';
import type { EngineDriver, Traffic } from './engine-driver.js';
import type { EngineHealth } from './engine-health.js';
import { EngineWatch } from './engine-watch.js';

const LONGEST_RETRY_MS = 300_000;

interface Weights {
  digest: string;
  /** What the engine loads them from. Empty if they came by broadcast. */
  path: string;
  /** The first that this engine gave with them. */
  probe?: Probe;
}

export interface WeightsDeps {
  driver: EngineDriver;
  traffic: Traffic;
  health: EngineHealth;
  /** The folder of --model. */
  folder: string;
  /** How often the engine's label and probe are checked. */
  watchMs: number;
  logger: Logger;
  /** The status, or what the sequences may do, has changed. */
  changed(): void;
}

/** Decides which weights an engine should have, and keeps it on them: the serving ones, or for a while the staged ones. */
export class EngineWeights implements InPlaceWeights {
  /** Runs whatever must not meet a load, a pause or a sleep halfway. */
  readonly inTurn = inTurns();
  private readonly driver: EngineDriver;
  private readonly watch: EngineWatch;
  private orders = initialOrders;
  private readonly starting: Weights;
  private serving: Weights;
  /** The last that passed staging. */
  private candidate?: Weights;
  /** Set for as long as the engine has the candidate in place of the serving weights. */
  private leased?: NodeJS.Timeout;
  /** Set while a broadcast has the engine, which then gets no other call. `had` is the digest that it had before. */
  private lent?: { had?: string; blocked?: boolean };
  private loading = false;
  private lacking = false;
  /** Until a gateway has told of the fleet's state, the engine may well have the right weights. */
  private told = false;
  private ordersWaiting = 0;
  private failure?: { error: unknown; waitMs: number; until: number };
  private watcher?: NodeJS.Timeout;
  private looking = false;

  constructor(private readonly deps: WeightsDeps) {
    this.driver = deps.driver;
    this.watch = new EngineWatch(deps.driver, deps.traffic, () => this.doubt());
    this.starting = { digest: '', path: this.driver.control.startingPath };
    this.serving = this.starting;
  }

  async start(): Promise<void> {
    await this.driver.start();
    this.serving.probe = this.driver.has?.probe;
    this.lacking = !this.driver.has;
    this.watcher = setInterval(() => this.look(), this.deps.watchMs);
  }

  /** Whether the engine may get another request. */
  get open(): boolean {
    const { trusted, paused, has } = this.driver;
    return this.ordersWaiting === 0 && !this.lent && trusted && !paused && has?.digest === this.serving.digest;
  }

  /** The engine's memory is another's, so nothing may be loaded or scored. */
  get asleep(): boolean {
    return this.orders.asleep;
  }

  get whole(): boolean {
    return this.driver.has?.digest === this.serving.digest;
  }

  status() {
    const blocked = Boolean(this.lent?.blocked);
    const loading = !blocked && (this.loading || Boolean(this.leased || this.lent));
    return { loading, lacksWeights: this.lacking || blocked, startingProbe: this.starting.probe };
  }

  probeOf(digest: string): Probe | undefined {
    return [this.serving, this.candidate].find((weights) => weights?.digest === digest)?.probe;
  }

  /** The worker that is `first` also reads every value. Asleep, the load waits for the wake. */
  stage(digest: string, folder: string, first: boolean): Promise<void> {
    return this.turn(async () => {
      this.expectAtHand();
      if (digest === this.serving.digest) return this.undo();
      if (this.leased && digest === this.candidate?.digest) return this.renew(STAGE_LEASE_MS);
      if (this.driver.control.cannotLoad) throw new Refusal(this.driver.control.cannotLoad);
      const weights = digest ? { digest, path: folder } : this.starting;
      if (digest) checkLayout(folder, this.deps.folder, this.serving.path || this.starting.path, this.driver.control);
      const check = async () => (first ? checkValues(folder) : undefined);
      // With no checkpoint to go back to, the values are read before the load and not beside it.
      const readFirst = this.asleep || !this.serving.path;
      if (readFirst) await check();
      if (!this.asleep) await this.tryOut(weights, readFirst ? undefined : check, first);
      this.candidate = weights;
    });
  }

  lease(digest: string, ms: number): Promise<void> {
    return this.turn(async () => {
      if (!this.leased || digest !== this.candidate?.digest) return;
      if (ms > 0) this.renew(ms);
      else await this.undo();
    });
  }

  /** Finds out whether the engine has restarted, before a broadcast counts on it. */
  recognize(): Promise<void> {
    return this.turn(async () => {
      if (await this.driver.hasOurLabel()) return;
      this.lacking = true;
      await this.driver.disown();
    });
  }

  /** Pauses the engine for a broadcast. `receive` or `takeBack` must follow. */
  lend(): Promise<void> {
    return this.turn(async () => {
      if (this.leased && this.candidate?.path) throw new Refusal('An update from disk is under way.');
      this.endLease();
      this.lent = { ...this.lent, had: this.driver.has?.digest };
      await this.driver.beginChange();
      this.driver.distrust();
    });
  }

  /** Says that the engine may never answer the call that it is in, until `takeBack`. */
  block(): void {
    this.lent = { ...this.lent, blocked: true };
  }

  /** Stages what the engine has received, for `leaseMs`. */
  receive(digest: string, scoreIds: number[], leaseMs: number) {
    return this.turn(async () => {
      const { driver } = this;
      const hadWeights = this.lent?.had === this.serving.digest;
      if (!(await driver.hasOurLabel())) throw new Refusal('The engine has restarted during the update.');
      const probe = await driver.endChange(digest);
      const logprobs = scoreIds.length > 0 ? await driver.control.score(scoreIds) : [];
      await driver.obey(this.orders.running);
      this.lent = undefined;
      this.candidate = { digest, path: '', probe };
      this.renew(leaseMs);
      return { probe, logprobs, hadWeights };
    });
  }

  /** Gives up a broadcast, or what it has staged as `digest`. An engine that was not `touched` keeps what it had. */
  takeBack(touched: boolean, digest: string): Promise<void> {
    return this.turn(async () => {
      const { driver, lent } = this;
      const staged = this.leased && this.candidate?.digest === digest;
      if (!lent && !staged) return;
      this.lent = undefined;
      if (staged) this.endLease();
      const had = touched ? undefined : lent?.had;
      this.lacking = true;
      if (had !== undefined && (await driver.hasOurLabel())) await driver.endChange(had);
      if (!this.asleep) await this.restore();
      else if (this.whole) this.lacking = false;
    });
  }

  /** Runs `score` on the weights of `digest`, if need be in a gap of a pause. Undefined while asleep. */
  whileRunning<Result>(digest: string, score: () => Promise<Result>): Promise<Result | undefined> {
    return this.turn(async () => {
      if (this.asleep) return undefined;
      this.expectAtHand();
      if (digest === this.serving.digest) await this.undo();
      if (this.driver.has?.digest !== digest) throw internal('The staged weights were replaced. Try again.');
      await this.driver.run();
      return score().finally(() => this.driver.obey(this.orders.running));
    });
  }

  /** `adopt` is called at the moment from which tokens belong to the new orders. */
  enter(orders: Orders, adopt: () => void): Promise<void> {
    this.ordersWaiting++;
    const enter = async () => {
      const { driver } = this;
      const commits = orders.checkpointDigest !== this.serving.digest;
      const resumes = orders.admitting && !this.orders.admitting;
      if (commits) await this.commit(orders);
      else if (resumes && this.deps.traffic.inEngine === 0) driver.distrust();
      this.orders = orders;
      this.told = true;
      adopt();
      if (this.lent) return;
      if (orders.asleep) {
        // The trainer is about to wake the pool, and another sleep could lose what it has sent.
        if (commits && !this.serving.path && this.whole) return;
        this.endLease();
        return driver.sleep();
      }
      if (this.leased) return driver.obey(orders.running);
      // The probe of a stage is fresh, and only a restart since then has to be ruled out.
      if (commits && !driver.asleep) await this.restore(() => driver.hasOurLabel());
      else if (this.mayRepair || driver.trusted || driver.asleep) await this.restore();
      else await driver.obey(orders.running);
    };
    return this.turn(() => enter().finally(() => this.ordersWaiting--));
  }

  wake(): Promise<void> {
    return this.turn(async () => {
      this.failure = undefined;
      if (this.driver.asleep && !this.lent) await this.restore();
    });
  }

  /** Running sequences compute their keys and values again. */
  recompute(): Promise<void> {
    return this.turn(async () => {
      this.deps.traffic.withdraw();
      if (this.deps.traffic.inEngine === 0 || this.asleep || this.lent || !this.driver.has) return;
      await this.driver.pause(true).finally(() => this.driver.obey(this.orders.running));
    });
  }

  check(): Promise<void> {
    return this.turn(async () => {
      const { driver } = this;
      if (this.asleep || this.leased || this.lent || !driver.has) return;
      await driver.run();
      if (!((await driver.hasOurLabel()) && (await driver.seemsUnchanged()))) {
        driver.distrust();
        await this.confirm(() => driver.isUnchanged());
      }
      if (driver.has) await this.restore();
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
    this.endLease();
  }

  /** During a pause nobody needs the weights, and whoever has changed them may be about to say so. */
  private get mayRepair(): boolean {
    return this.told && Boolean(this.orders.admitting || this.orders.finishing);
  }

  private expectAtHand(): void {
    if (this.lent) throw new Refusal("The engine is taken up by a trainer's broadcast.");
  }

  private turn<Result>(task: () => Promise<Result>): Promise<Result> {
    return this.inTurn(() => task().finally(this.deps.changed));
  }

  private async tryOut(weights: Weights, check: (() => Promise<void>) | undefined, first: boolean): Promise<void> {
    this.endLease();
    try {
      await this.load(weights, check);
      await this.driver.obey(this.orders.running);
      this.renew(STAGE_LEASE_MS);
    } catch (error) {
      const touched = this.driver.has?.digest !== this.serving.digest;
      await this.restore().catch(() => {});
      if (!(first && touched && (error as Refusal).code === v1.ErrorCode.ERROR_CODE_UNAVAILABLE)) throw error;
      // A worker that is only lost would hand the checkpoint on to the next engine.
      throw internal('The engine was lost while it loaded the checkpoint, so no other has tried it.');
    }
  }

  private async load(weights: Weights, check?: () => Promise<void>): Promise<void> {
    const { driver, health, changed } = this.deps;
    const put = async () => {
      const [checked, loaded] = await Promise.allSettled([check?.(), driver.control.load(weights.path)]);
      if (checked.status === 'rejected') throw checked.reason;
      if (loaded.status === 'fulfilled') return;
      if (!(loaded.reason instanceof EngineError)) throw loaded.reason;
      throw new Refusal(`The engine could not load ${weights.path}. ${loaded.reason.message}`);
    };
    this.loading = true;
    changed();
    try {
      const probe = await health.excuse(() => driver.change(weights.digest, put));
      weights.probe ??= probe;
    } finally {
      this.loading = false;
    }
  }

  private async commit({ checkpointDigest, asleep }: Orders): Promise<void> {
    const { candidate, driver } = this;
    if (isBroadcast(checkpointDigest) && driver.has?.digest !== checkpointDigest) return this.miss(checkpointDigest);
    if (candidate?.digest !== checkpointDigest) throw new Refusal('The checkpoint is not staged.');
    this.endLease();
    if (driver.has?.digest !== checkpointDigest) await (asleep ? driver.sleep() : this.load(candidate));
    this.serving = candidate;
    this.candidate = undefined;
    this.failure = undefined;
  }

  private miss(digest: string): void {
    this.endLease();
    this.driver.distrust();
    this.driver.has = undefined;
    this.serving = { digest, path: '' };
    this.candidate = undefined;
    this.failure = undefined;
    this.awaitBroadcast();
  }

  private awaitBroadcast(): void {
    if (!this.lacking) this.deps.logger.error("the engine lacks the fleet's weights, and waits for the next update");
    this.lacking = true;
    this.deps.traffic.withdraw();
  }

  private renew(ms: number): void {
    this.endLease();
    const timer = setTimeout(() => {
      this.deps.logger.warn('the staged weights were never committed');
      this.turn(async () => (this.leased === timer ? this.undo() : undefined)).catch(() => {});
    }, ms);
    this.leased = timer;
  }

  private endLease(): void {
    clearTimeout(this.leased);
    this.leased = undefined;
  }

  private async undo(): Promise<void> {
    this.endLease();
    if (!this.asleep && !this.lent) await this.restore();
  }

  /** Makes sure that the engine has the serving weights under their label, and does what the orders say. */
  private async restore(isUnchanged = () => this.driver.isUnchanged()): Promise<void> {
    const { driver, serving, orders } = this;
    if (this.failure && performance.now() < this.failure.until) throw this.failure.error;
    let loads = false;
    try {
      if (!driver.trusted && driver.has?.digest === serving.digest) await this.confirm(isUnchanged);
      loads = driver.has?.digest !== serving.digest;
      if (loads && !serving.path) return this.awaitBroadcast();
      if (loads) await this.load(serving);
      if (!driver.trusted) await this.compareWith(orders.probe ?? serving.probe);
      await driver.trust(orders.weightVersion);
      await driver.obey(orders.running);
      this.lacking = false;
      this.failure = undefined;
    } catch (error) {
      this.lacking = true;
      // A load that keeps failing must not keep the disk busy. One that follows a failed load may need a second try.
      const waitMs = this.failure ? Math.min(2 * this.failure.waitMs || this.deps.watchMs, LONGEST_RETRY_MS) : 0;
      if (loads) this.failure = { error, waitMs, until: performance.now() + waitMs };
      this.deps.logger.error({ problem: (error as Error).message }, "the engine lacks the fleet's weights");
      throw error;
    }
  }

  private async confirm(isUnchanged: () => Promise<boolean>): Promise<void> {
    if (await isUnchanged()) return;
    this.deps.logger.error("the engine's weights have changed: it has restarted, or somebody else has updated it");
    this.driver.has = undefined;
    this.lacking = true;
  }

  private async compareWith(expected: Probe | undefined): Promise<void> {
    const { driver } = this;
    const own = driver.has?.probe;
    if (!expected || !own) return;
    const alike = isDeepStrictEqual(own.tokenIds, expected.tokenIds);
    const figures = alike ? probeMismatch(own.logprobs, expected) : await driver.mismatchWith(expected);
    if (!figures) return;
    driver.has = undefined;
    throw new Refusal(
      `With ${this.serving.path || 'the weights that it received'}, the engine's logprobs differ from this version's by ${figures}.`,
    );
  }

  private recover(): Promise<void> {
    const recover = async () => {
      const { driver } = this;
      if (this.asleep || this.leased || this.lent) return;
      if (driver.has && !driver.trusted) await this.confirm(() => driver.isUnchanged());
      if (driver.has || this.mayRepair) await this.restore(async () => true);
    };
    return this.turn(recover).catch(() => {});
  }

  private async look(): Promise<void> {
    if (this.looking || this.asleep || this.leased || this.lent || this.loading) return;
    this.looking = true;
    await (this.driver.trusted && this.driver.has && !this.lacking ? this.watch.look() : this.recover());
    this.looking = false;
  }
}
