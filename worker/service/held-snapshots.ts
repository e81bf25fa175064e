import type { v1 } from '../../proto/contract.js';
import { inTurns } from '../ground/in-turns.js';
import { internal, type Refusal, unavailable } from '../ground/refusal.js';

/** The fleet's snapshots on this worker. One that it cannot load is no reason to stop serving the live weights. */
export class HeldSnapshots {
  /** For the digests whose weights are not held: what their sequences are told. */
  private readonly refusals = new Map<string, Refusal>();
  private readonly inTurn = inTurns();

  /** `hold` rejects with why the weights cannot be held. */
  constructor(private readonly hold: (digest: string) => Promise<void>) {}

  /** As `StageSnapshot`. A gateway has sent what files it could by now, so sequences cease to wait for them. */
  async stage(digest: string): Promise<void> {
    try {
      await this.load(digest);
    } catch (error) {
      if (this.refusals.has(digest))
        this.refusals.set(digest, internal(`A worker lacks the snapshot. ${(error as Error).message}`));
      throw error;
    }
  }

  /** Tries for those that `state` adds to `previous`. Never rejects: a gateway stages each that the status lists as lacked. */
  async holdNew(state: v1.FleetState, previous: v1.FleetState): Promise<void> {
    for (const { id, checkpointDigest: digest } of state.snapshots) {
      if (previous.snapshots.some((each) => each.id === id)) continue;
      await this.load(digest).catch(() =>
        this.refusals.set(digest, unavailable('The worker has yet to load the snapshot.')),
      );
    }
  }

  /** The IDs of those that are not held. */
  lacked({ snapshots }: v1.FleetState): string[] {
    return snapshots.filter(({ checkpointDigest }) => this.refusals.has(checkpointDigest)).map(({ id }) => id);
  }

  /** Throws a `Refusal` if a submission names one that is lacked. */
  check({ snapshot }: v1.Submission, { snapshots }: v1.FleetState): void {
    const named = snapshots.find(({ id }) => id === snapshot);
    const refusal = named && this.refusals.get(named.checkpointDigest);
    if (refusal) throw refusal;
  }

  private load(digest: string): Promise<void> {
    return this.inTurn(async () => {
      await this.hold(digest);
      this.refusals.delete(digest);
    });
  }
}
