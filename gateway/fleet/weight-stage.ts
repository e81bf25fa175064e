import { type Probe, probeMismatch, STAGE_LEASE_MS, workerService } from '../../proto/contract.js';
import { baseSet } from '../../proto/kept-sets.js';
import { ApiError } from '../ground/errors.js';
import type { Roster, Worker } from '../resources/pool/roster.js';
import { expectStaged, isServing, stageOn, stagingWorkers } from './staging.js';
import type { Supply } from './supply.js';
import type { ProbeCheck } from './trainer-probe.js';

const servingAndIdleFirst = (a: Worker, b: Worker) =>
  Number(isServing(b)) - Number(isServing(a)) || a.connection.load - b.connection.load;

/**
 * A checkpoint from its staging to its commit. A worker that loads in place serves nobody meanwhile, so one of them tries
 * the checkpoint while the others serve, and each goes back to the serving weights unless its lease is renewed.
 */
export class WeightStage {
  /** What the first engine gave with these weights. */
  probe?: Probe;
  private readonly leased: Worker[] = [];
  private renewal?: NodeJS.Timeout;
  private undone = false;

  constructor(
    private readonly roster: Roster,
    private readonly supply: Supply,
    private readonly checkpointDigest: string,
    private readonly trainers?: ProbeCheck,
  ) {}

  /** `end` or `undo` must follow, whatever comes of it. */
  async run(): Promise<void> {
    this.renewal = setInterval(() => this.lease(STAGE_LEASE_MS), STAGE_LEASE_MS / 4);
    const workers = stagingWorkers(this.roster);
    const beside = workers.filter(({ status }) => !status.loadsInPlace);
    const inPlace = workers.filter(({ status }) => status.loadsInPlace).sort(servingAndIdleFirst);
    // No engine should stand idle, with the new weights loaded, while the others' files are on their way.
    const [outcomes] = await Promise.all([
      stageOn(beside, (worker) => this.stage(worker, false)),
      stageOn(inPlace, (worker) => this.supply.provide(worker, baseSet(this.checkpointDigest))),
    ]);
    const worthAsking = () => inPlace.some(isServing) || (inPlace.length > 0 && !outcomes.includes('done'));
    while (worthAsking()) {
      const first = this.leased.length === 0;
      const wave = inPlace.splice(0, first ? 1 : Infinity);
      outcomes.push(...(await stageOn(wave, (worker) => this.stage(worker, first))));
    }
    expectStaged(outcomes);
    // Engines that are asleep load at the wake, and must then give the fleet's probe. So the trainer's stands in for it.
    if (this.leased.length > 0 && !this.probe) this.probe = this.trainers?.expected;
    else this.trainers?.expectScored();
  }

  end(): void {
    clearInterval(this.renewal);
  }

  /** Resolves once the engines have the serving weights again. */
  async undo(): Promise<void> {
    this.end();
    this.undone = true;
    await this.lease(0);
  }

  private async stage(worker: Worker, first: boolean): Promise<void> {
    const { checkpointDigest } = this;
    const request = { checkpointDigest, first, scoreIds: this.trainers?.tokenIds };
    const stage = () => worker.connection.channel.call(workerService.stageWeights, request);
    const reply = await this.supply.calling(worker, [baseSet(checkpointDigest)], stage);
    if (worker.status.loadsInPlace) this.leased.push(worker);
    if (this.undone) await this.lease(0);
    this.trainers?.take(worker.address, reply);
    if (reply.probe) this.compare(reply.probe, worker);
  }

  private compare(probe: Probe, { address }: Worker): void {
    this.probe ??= probe;
    const figures = probeMismatch(probe.logprobs, this.probe);
    if (!figures) return;
    const problem = `With these weights, the logprobs of worker ${address} differ from the first worker's by ${figures}.`;
    throw new ApiError('internal', `${problem} One of their engines has not loaded them whole.`);
  }

  private async lease(ms: number): Promise<void> {
    const request = { checkpointDigest: this.checkpointDigest, ms };
    const calls = this.leased.map(({ connection }) => connection.channel.call(workerService.leaseStage, request));
    await Promise.allSettled(calls);
  }
}
