import { randomUUID } from 'node:crypto';
import { initialFleetState, type Probe, probeMismatch } from '../../../proto/contract.js';
import { Refusal } from '../../ground/refusal.js';
import type { Orders } from '../backend.js';
import type { EngineControl } from './engine-control.js';
import type { Labels } from './label-check.js';
import { probeTolerance } from './probe.js';

/** The worker's sequences in the engine. */
export interface Traffic {
  readonly inEngine: number;
  /** Takes back into the queue those that can go on from their output. */
  withdraw(): void;
  /** Sends those that have waited in the engine since this time, and one more, to the back of the engine's queue. */
  makeRoom(silentSince: number): void;
  /** Reports what has been held back. */
  release(): void;
  /** Drops what has been held back, and takes its sequences out of the engine. */
  discard(): void;
  /** Hides the engine's cached prefixes from later requests. */
  hideCache(): void;
}

/**
 * Makes a change of an engine's weights safe, wherever they come from: the pause, the label, the cache and the probe.
 * Apart from `seemsUnchanged`, calls must not overlap.
 */
export class EngineDriver {
  /** The weights in the engine, unless they are in doubt. */
  has?: { digest: string; probe: Probe };
  /** Whether the tokens that arrive are those of the serving weights. Others are held back. */
  trusted = false;
  paused = false;
  /** `partly` is between the two steps of a wake, or after a sleep or wake that failed. */
  asleep: boolean | 'partly' = false;
  /** Rises whenever the engine is found with the label that it starts with. */
  restarts = 0;
  private names = new Set([initialFleetState.weightVersion]);
  private label = initialFleetState.weightVersion;

  constructor(
    readonly control: EngineControl,
    private readonly traffic: Traffic,
    private readonly probeIds: number[],
  ) {}

  get labels(): Labels {
    return this.names;
  }

  /** An engine that still has its first label has the weights that it started with. */
  async start(): Promise<void> {
    if (!(await this.hasOurLabel())) return;
    this.has = { digest: '', probe: await this.probe() };
    this.trusted = true;
  }

  /** Has `put` overwrite the weights. Then the engine runs, and what it samples is held back until `trust`. */
  async change(digest: string, put: () => Promise<void>): Promise<Probe> {
    await this.beginChange();
    await put();
    return this.endChange(digest);
  }

  async beginChange(): Promise<void> {
    if (this.asleep) {
      this.asleep = 'partly';
      await this.control.wake('weights');
    } else await this.pause(true);
    this.has = undefined;
    // It is set first, so that a worker that takes over from this one finds the weights in doubt.
    await this.markInDoubt();
  }

  async endChange(digest: string): Promise<Probe> {
    // The engine has sampled nothing since its pause, so all that it sampled before has arrived.
    if (this.trusted) this.distrust();
    else this.traffic.discard();
    this.names = new Set([this.label]);
    this.traffic.hideCache();
    await this.run();
    this.has = { digest, probe: await this.probe() };
    return this.has.probe;
  }

  /** Names the weights in the engine, and reports their tokens from now on. */
  async trust(label: string): Promise<void> {
    if (label !== this.label) await this.setLabel(label);
    this.trusted = true;
  }

  distrust(): void {
    if (this.trusted) this.traffic.release();
    this.trusted = false;
  }

  async hasOurLabel(): Promise<boolean> {
    const { names } = this;
    const label = await this.control.label();
    if (label === initialFleetState.weightVersion && !names.has(label)) this.restarts++;
    return names.has(label) || this.names.has(label);
  }

  /** Takes note that the engine's weights are not known to be any that we have seen. */
  async disown(): Promise<void> {
    this.distrust();
    this.has = undefined;
    await this.markInDoubt();
    this.names = new Set([this.label]);
  }

  /** The probe waits in the engine's queue, and has the noise of whatever batch it falls into. */
  async seemsUnchanged(): Promise<boolean> {
    const { has } = this;
    return has !== undefined && !(await this.mismatchWith(has.probe));
  }

  /** The same with the engine as empty as can be, and with its label. */
  async isUnchanged(): Promise<boolean> {
    this.traffic.withdraw();
    await this.run();
    return (await this.hasOurLabel()) && this.seemsUnchanged();
  }

  async mismatchWith(probe: Probe): Promise<string | undefined> {
    return probeMismatch(await this.control.score(probe.tokenIds), probe);
  }

  /** Brings the sequences in the engine to what the orders say. An empty engine is left running, where it can be probed. */
  async obey(running: Orders['running']): Promise<void> {
    if (running === 'requeue') this.traffic.withdraw();
    // Weights that are half loaded would kill the engine.
    if (!this.has) return;
    if (running === 'go on' || this.traffic.inEngine === 0) await this.run();
    else await this.pause(running === 'requeue');
  }

  async pause(recompute: boolean): Promise<void> {
    this.paused = true;
    if (recompute) this.traffic.withdraw();
    await this.control.pause(recompute);
  }

  async run(): Promise<void> {
    if (this.asleep) {
      this.asleep = 'partly';
      await this.control.wake('weights');
      await this.control.wake('cache');
      this.asleep = false;
    }
    if (this.paused) await this.control.resume();
    this.paused = false;
  }

  async sleep(): Promise<void> {
    if (this.asleep === true) return;
    if (!this.asleep) await this.pause(true);
    this.asleep = 'partly';
    if (this.control.asleep === 'lost') {
      this.has = undefined;
      await this.markInDoubt();
    }
    await this.control.sleep();
    this.asleep = true;
    this.distrust();
  }

  private markInDoubt(): Promise<void> {
    return this.setLabel(`tokenwire-unchecked-${randomUUID()}`);
  }

  private async setLabel(label: string): Promise<void> {
    this.names.add(label);
    await this.control.setLabel(label);
    this.label = label;
  }

  private async probe(): Promise<Probe> {
    const logprobs = await this.control.score(this.probeIds);
    if (!logprobs.every(Number.isFinite))
      throw new Refusal('With these weights, the engine gives logprobs that are NaN.');
    return { tokenIds: this.probeIds, logprobs, tolerance: probeTolerance(this.control.precision) };
  }
}
