import type { v1 } from '../../proto/contract.js';
import type { Backend } from '../backends/backend.js';
import { inTurns } from '../ground/in-turns.js';
import { asRefusal, internal } from '../ground/refusal.js';

/** The fleet's snapshots on this worker. One that it cannot load is no reason to stop serving the live weights. */
export class HeldSnapshots {
  /** Why the weights with this digest are not held. */
  private readonly problems = new Map<string, string>();
  private readonly inTurn = inTurns();

  constructor(
    private readonly backend: Backend,
    private readonly folderOf: (digest: string) => string | undefined,
  ) {}

  hold(digest: string): Promise<void> {
    return this.inTurn(async () => {
      if (!this.backend.holdSnapshot) throw internal(`Its engine, ${this.backend.device}, serves one set of weights.`);
      await this.backend.holdSnapshot(digest, digest ? this.folderOf(digest) : undefined);
      this.problems.delete(digest);
    });
  }

  /** Tries for those that `state` adds to `previous`. Never rejects. */
  async holdNew(state: v1.FleetState, previous: v1.FleetState): Promise<void> {
    for (const { id, checkpointDigest } of state.snapshots) {
      if (previous.snapshots.some((each) => each.id === id)) continue;
      await this.hold(checkpointDigest).catch((error) => this.problems.set(checkpointDigest, asRefusal(error).message));
    }
  }

  lacked({ snapshots }: v1.FleetState): v1.Snapshot[] {
    return snapshots.filter(({ checkpointDigest }) => this.problems.has(checkpointDigest));
  }

  /** Throws a `Refusal` if a submission names one that is lacked. */
  check({ snapshot }: v1.Submission, state: v1.FleetState): void {
    const lacked = snapshot && this.lacked(state).find(({ id }) => id === snapshot);
    if (!lacked) return;
    throw internal(`A worker lacks the snapshot "${lacked.name}". ${this.problems.get(lacked.checkpointDigest)}`);
  }
}
