import { randomUUID } from 'node:crypto';
import { compareFleetStates, initialFleetState, isBroadcast, v1 } from '../../proto/contract.js';
import { adapterSet, baseSet, type KeptSet, keptSetsOf } from '../../proto/kept-sets.js';
import type { Backend, Staged } from '../backends/backend.js';
import { inTurns } from '../ground/in-turns.js';
import { Refusal } from '../ground/refusal.js';
import { storedDtype } from '../model/weights/stored-dtype.js';
import type { Control } from './control.js';
import { HeldSnapshots } from './held-snapshots.js';
import { KeptCopies } from './kept-copies.js';

export interface WeightFolders {
  /** The weights that the worker started with. */
  folder: string;
  checkpointDir?: string;
  /** Tells this worker's copies from those of others with the same `checkpointDir`. */
  copiesName?: string;
}

/** This worker could not stage any checkpoint, however good. */
export class CannotStage extends Error {}

/** Keeps a worker in the newest fleet state that it has been told of. Every call is safe to repeat, in any order. */
export class FleetMember {
  /** The last state that the backend applied. */
  state: v1.FleetState = initialFleetState;
  readonly snapshots: HeldSnapshots;
  /** The newest state that it has been told of. */
  private wanted: v1.FleetState = initialFleetState;
  private readonly applying = inTurns();
  /** Apart from `applying`, so that a pause does not wait for a checkpoint to load. */
  private readonly staging = inTurns();
  private readonly kept: KeptCopies | undefined;

  constructor(
    private readonly backend: Backend,
    private readonly control: Control,
    private readonly folders: WeightFolders,
    private readonly onChange: () => void,
  ) {
    const { checkpointDir, copiesName = randomUUID() } = folders;
    this.kept = checkpointDir ? new KeptCopies(checkpointDir, copiesName, () => this.needed()) : undefined;
    this.snapshots = new HeldSnapshots((digest) => this.holdSnapshot(digest));
  }

  get copies(): KeptCopies {
    if (this.kept) return this.kept;
    throw new CannotStage('This worker was started without --checkpoint-dir.');
  }

  /** Whether the fleet has moved to weights that this worker is still loading, or has failed to load. */
  get lacksWeights(): boolean {
    return this.lacks(this.wanted) || Boolean(this.backend.inPlace?.status().lacksWeights);
  }

  stage({ checkpointDigest: digest, scoreIds, first }: v1.StageWeightsRequest) {
    return this.staging(async () => {
      await this.load(digest, first);
      const scored = await this.score({ kind: 'weights', digest }, scoreIds);
      return { ...scored, probe: this.backend.inPlace?.probeOf(digest) };
    });
  }

  stageAdapter({ digest, scoreIds }: v1.StageAdapterRequest) {
    return this.staging(async () => {
      await this.loadAdapter(digest);
      return this.score({ kind: 'adapter', digest }, scoreIds);
    });
  }

  stageSnapshot({ checkpointDigest }: v1.StageSnapshotRequest): Promise<void> {
    return this.snapshots.stage(checkpointDigest);
  }

  async apply(state: v1.FleetState | null): Promise<void> {
    if (!state) throw new Refusal('ApplyState needs a state.');
    if (!(state.pause in v1.PauseMode)) throw new Refusal(`This worker does not know the pause mode ${state.pause}.`);
    if (state.asleep && !this.backend.prepareWake) throw new Refusal(`A ${this.backend.device} worker cannot sleep.`);
    if (compareFleetStates(state, this.wanted) > 0) this.wanted = state;
    await this.applying(async () => {
      // An engine that was found with other weights is put right only once a gateway has said which are the fleet's.
      const order = compareFleetStates(state, this.state);
      if (order < 0 || (order === 0 && !this.backend.inPlace?.status().lacksWeights)) return;
      const enter = async () => {
        // Asked first, since an engine that loads in place serves nobody from its load until the switch.
        for (const { digest } of this.newAdapters(state)) this.adapterFolder(digest);
        // The weights that it started with can be copied only while they serve.
        await this.snapshots.holdNew(state, this.state);
        await this.load(state.checkpointDigest);
        const fresh = this.newAdapters(state);
        const idle = fresh.length - (this.backend.adapterLimits?.count ?? 0);
        for (const [at, { digest }] of fresh.entries()) await this.loadAdapter(digest, at < idle);
        await this.control.enter(state, this.state);
        this.state = state;
        this.kept?.committed(keptSetsOf(state));
      };
      // No other checkpoint may be staged between the staging of this one and the switch to it.
      await (this.lacks(state) ? this.staging(enter) : enter());
      this.onChange();
    });
  }

  close(): void {
    this.kept?.close();
  }

  private needed(): KeptSet[] | undefined {
    // Copies from before a restart may be of the very weights that a gateway is about to name.
    if (this.wanted.epoch === 0) return undefined;
    return [
      ...keptSetsOf(this.state),
      ...keptSetsOf(this.wanted),
      ...(this.backend.heldAdapters?.() ?? []).map(adapterSet),
    ];
  }

  private newAdapters({ adapters }: v1.FleetState): v1.Adapter[] {
    const own = new Set(this.state.adapters.map(({ digest }) => digest));
    return adapters.filter(({ digest }) => !own.has(digest));
  }

  private lacks(state: v1.FleetState): boolean {
    return state.checkpointDigest !== this.state.checkpointDigest || this.newAdapters(state).length > 0;
  }

  private adapterFolder(digest: string): string {
    if (!this.backend.adapterLimits) throw new CannotStage('This worker was started without --enable-lora.');
    return this.copies.folderOf(adapterSet(digest));
  }

  private async holdSnapshot(digest: string): Promise<void> {
    const { backend, kept } = this;
    if (backend.holdSnapshot) return backend.holdSnapshot(digest, digest ? kept?.find(baseSet(digest)) : undefined);
    const advice = 'Serve the checkpoint as a model of its own, with --pool or --extra-model.';
    throw new CannotStage(
      `Its engine, ${backend.device}, serves one set of weights, so it takes no snapshot. ${advice}`,
    );
  }

  private async loadAdapter(digest: string, idle = false): Promise<void> {
    const folder = this.adapterFolder(digest);
    await this.backend.stageAdapter(digest, folder, idle);
  }

  private async score(staged: Staged, tokenIds: number[]) {
    if (tokenIds.length === 0) return {};
    const base = staged.kind === 'weights' ? staged.digest : this.state.checkpointDigest;
    const folder = base ? !isBroadcast(base) && this.copies.find(baseSet(base)) : this.folders.folder;
    return {
      logprobs: await this.backend.score?.(staged, tokenIds),
      storedDtype: folder ? storedDtype(folder) : undefined,
    };
  }

  private async load(digest: string, first = false): Promise<void> {
    if (digest === this.state.checkpointDigest) return;
    if (isBroadcast(digest)) {
      // An engine that has missed it takes the state all the same, and says that it lacks the weights.
      if (this.backend.broadcasts) return;
      throw new CannotStage("The fleet's weights came by a broadcast, which this worker cannot receive.");
    }
    await this.backend.stage(digest, digest ? this.copies.folderOf(baseSet(digest)) : this.folders.folder, first);
  }
}
