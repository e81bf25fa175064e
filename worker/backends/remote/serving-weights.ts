import { isDeepStrictEqual } from 'node:util';
import type { Logger } from 'pino';
import { type Probe, probeMismatch } from '../../../proto/contract.js';
import { Refusal } from '../../ground/refusal.js';
import { initialOrders } from '../backend.js';
import { EngineError } from './engine-client.js';
import type { EngineDriver, Traffic } from './engine-driver.js';
import type { EngineHealth } from './engine-health.js';

const LONGEST_RETRY_MS = 300_000;

export interface Weights {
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

/** The weights that the fleet serves, and how an engine is brought back to them. Calls must not overlap. */
export class ServingWeights {
  orders = initialOrders;
  loading = false;
  /** The engine was found without them. */
  lacking = false;
  private failure?: { error: unknown; waitMs: number; until: number };

  constructor(
    private readonly deps: WeightsDeps,
    public weights: Weights,
  ) {}

  get inEngine(): boolean {
    return this.deps.driver.has?.digest === this.weights.digest;
  }

  replace(weights: Weights): void {
    this.weights = weights;
    this.retryAtOnce();
  }

  retryAtOnce(): void {
    this.failure = undefined;
  }

  /** Has the engine load any weights, while `check` runs beside it. */
  async load(weights: Weights, check?: () => Promise<void>): Promise<void> {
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

  /** Makes sure that the engine has the serving weights under their label, and does what the orders say. */
  async restore(isUnchanged?: () => Promise<boolean>): Promise<void> {
    const { weights, orders } = this;
    const { driver, logger, watchMs } = this.deps;
    if (this.failure && performance.now() < this.failure.until) throw this.failure.error;
    let loads = false;
    try {
      if (!driver.trusted && this.inEngine) await this.confirm(isUnchanged);
      loads = !this.inEngine;
      if (loads && !weights.path) return this.awaitBroadcast();
      if (loads) await this.load(weights);
      if (!driver.trusted) await this.compareWith(orders.probe ?? weights.probe);
      await driver.trust(orders.weightVersion);
      await driver.obey(orders.running);
      this.lacking = false;
      this.failure = undefined;
    } catch (error) {
      this.lacking = true;
      // A load that keeps failing must not keep the disk busy. One that follows a failed load may need a second try.
      const waitMs = this.failure ? Math.min(2 * this.failure.waitMs || watchMs, LONGEST_RETRY_MS) : 0;
      if (loads) this.failure = { error, waitMs, until: performance.now() + waitMs };
      logger.error({ problem: (error as Error).message }, "the engine lacks the fleet's weights");
      throw error;
    }
  }

  /** Takes note if the engine no longer has the weights that it had. */
  async confirm(isUnchanged = () => this.deps.driver.isUnchanged()): Promise<void> {
    if (await isUnchanged()) return;
    this.deps.logger.error("the engine's weights have changed: it has restarted, or somebody else has updated it");
    this.deps.driver.has = undefined;
    this.lacking = true;
  }

  /** The fleet now serves a broadcast that this engine did not receive. */
  miss(digest: string): void {
    const { driver } = this.deps;
    driver.distrust();
    driver.has = undefined;
    this.replace({ digest, path: '' });
    this.awaitBroadcast();
  }

  private awaitBroadcast(): void {
    if (!this.lacking) this.deps.logger.error("the engine lacks the fleet's weights, and waits for the next update");
    this.lacking = true;
    this.deps.traffic.withdraw();
  }

  private async compareWith(expected: Probe | undefined): Promise<void> {
    const { driver } = this.deps;
    const own = driver.has?.probe;
    if (!expected || !own) return;
    const alike = isDeepStrictEqual(own.tokenIds, expected.tokenIds);
    const figures = alike ? probeMismatch(own.logprobs, expected) : await driver.mismatchWith(expected);
    if (!figures) return;
    driver.has = undefined;
    throw new Refusal(
      `With ${this.weights.path || 'the weights that it received'}, the engine's logprobs differ from this version's by ${figures}.`,
    );
  }
}
