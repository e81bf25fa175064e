import type { Logger } from 'pino';
import type { v1 } from '../../../proto/contract.js';
import type { AdapterShelf } from '../adapter-shelf.js';
import type { Backend, BackendCounters, BackendListener, Ending, Orders, Staged } from '../backend.js';
import type { CallEngine } from './broadcast-routes.js';
import type { EngineAdapter } from './engine-adapters.js';
import { EngineBroadcasts } from './engine-broadcasts.js';
import type { EngineControl } from './engine-control.js';
import { EngineDriver } from './engine-driver.js';
import type { EngineHealth } from './engine-health.js';
import { EngineWeights } from './engine-weights.js';
import { RemoteScheduler, type WeightsView } from './remote-scheduler.js';
import type { RemoteEngine } from './remote-sequence.js';

export interface RemoteParts extends Pick<Backend, 'slots' | 'maxModelLen' | 'adapterLimits'> {
  engine: RemoteEngine;
  control: EngineControl;
  callInBroadcast: CallEngine;
  health: EngineHealth;
  adapters: AdapterShelf<EngineAdapter>;
  folder: string;
  probeIds: number[];
  watchMs: number;
  logger: Logger;
}

/** A backend on another engine: the scheduler runs its sequences, and `inPlace` looks after its weights. */
export class RemoteBackend implements Backend {
  readonly device: string;
  readonly precision: string;
  readonly slots: number;
  readonly maxModelLen: number;
  readonly adapterLimits: Backend['adapterLimits'];
  readonly outputAsPrompt = true;
  readonly readsImages = true;
  readonly canFreeze = true;
  readonly inPlace: EngineWeights;
  readonly broadcasts: EngineBroadcasts;
  readonly prepareWake?: () => Promise<void>;
  private readonly scheduler: RemoteScheduler;
  private listener?: BackendListener;
  private checkpointDigest = '';

  constructor(private readonly parts: RemoteParts) {
    const { engine, control, health, slots, adapters } = parts;
    this.device = engine.name;
    this.precision = control.precision;
    this.slots = slots;
    this.maxModelLen = parts.maxModelLen;
    this.adapterLimits = parts.adapterLimits;
    const view: WeightsView = {
      open: () => this.inPlace.open,
      trusted: () => driver.trusted,
      labels: () => driver.labels,
      label: control.label,
      doubt: () => {
        void health.checkNow();
        this.inPlace.doubt();
      },
    };
    const traffic = new RemoteScheduler(engine, slots, adapters, view, (report) => this.listener?.report(report));
    const driver = new EngineDriver(control, traffic, parts.probeIds);
    const changed = () => {
      traffic.proceed();
      this.listener?.changed?.();
    };
    this.scheduler = traffic;
    this.inPlace = new EngineWeights({ ...parts, driver, traffic, changed });
    const { callInBroadcast: call, logger } = parts;
    this.broadcasts = new EngineBroadcasts({ call, driver, loan: this.inPlace.loan, health, logger, changed });
    if (control.asleep) this.prepareWake = () => this.inPlace.wake();
  }

  listen(listener: BackendListener): void {
    this.listener = listener;
    this.parts.health.watch(this.parts.engine.dialect.aliveRoute, (error) => listener.fail(error));
  }

  submit(submission: v1.Submission): void {
    this.scheduler.submit(submission);
  }

  cancel(attempts: number[]): void {
    this.scheduler.cancel(attempts);
  }

  async end(attempts: number[], ending: Ending, queuedOnly = false): Promise<void> {
    this.scheduler.end(attempts, ending, queuedOnly);
  }

  async flushCache(recompute?: boolean): Promise<void> {
    this.scheduler.hideCache();
    if (recompute) await this.inPlace.recompute();
  }

  stage(digest: string, folder: string, first = false): Promise<void> {
    return this.inPlace.stage(digest, folder, first);
  }

  /** An engine that sleeps has nowhere to put an adapter. It gets it with the first request for it. */
  stageAdapter(digest: string, folder: string, idle = false): Promise<void> {
    return this.inPlace.inTurn(async () => {
      const { adapters } = this.parts;
      await adapters.stage(digest, folder, idle);
      if (!idle && !this.inPlace.asleep) await adapters.borrow(digest, (adapter) => adapter.place());
    });
  }

  score({ kind, digest }: Staged, tokenIds: number[]): Promise<number[] | undefined> {
    const score = (adapter?: string) => this.parts.control.score(tokenIds, adapter);
    if (kind === 'weights') return this.inPlace.whileRunning(digest, score);
    return this.parts.adapters.borrow(digest, (adapter) =>
      this.inPlace.whileRunning(this.checkpointDigest, () => adapter.use(score)),
    );
  }

  heldAdapters(): string[] {
    return this.parts.adapters.digests;
  }

  apply(orders: Orders): Promise<void> {
    return this.inPlace.enter(orders, () => {
      this.checkpointDigest = orders.checkpointDigest;
      this.scheduler.adopt(orders);
    });
  }

  /** The engine's steps cannot be seen from here. Its health check tells a hang. */
  stepAge(): number {
    return 0;
  }

  counters(): BackendCounters {
    return this.scheduler.totals;
  }

  close(): Promise<void> {
    this.inPlace.close();
    this.broadcasts.close();
    this.scheduler.close();
    return this.parts.health.close();
  }
}
