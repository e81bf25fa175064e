// The weights of the fleet's snapshots: where they come from, whether there is room for them, and when they go.
import { OutOfMemory } from '../../ground/out-of-memory.js';
import { Refusal } from '../../ground/refusal.js';
import type { Model } from '../../model/model.js';
import type { WeightSet } from '../../model/weights/packing.js';
import type { Orders } from '../backend.js';

/** How long weights wait for the orders that name them. */
const UNUSED_MS = 10 * 60_000;

const NO_ROOM =
  'There is too little memory for a snapshot. Delete another, or start the workers with a smaller --kv-memory.';

export interface ShelfParts {
  model: Pick<Model, 'frozen' | 'copyWeights' | 'addFrozen' | 'changeFrozen' | 'weightBytes'>;
  servingDigest(): string;
  load(folder: string): Promise<WeightSet>;
  /** How many bytes of the host's memory a snapshot may take. */
  room(): number;
}

export class FrozenShelf {
  private expiry?: NodeJS.Timeout;

  constructor(private readonly parts: ShelfParts) {}

  /** Calls must not overlap. Without a `folder`, only the serving weights can be had. */
  async hold(digest: string, folder: string | undefined): Promise<void> {
    const { model } = this.parts;
    clearTimeout(this.expiry);
    try {
      if (!model.frozen.has(digest)) model.addFrozen(digest, await this.obtain(digest, folder));
    } catch (error) {
      throw error instanceof OutOfMemory ? new Refusal(`${NO_ROOM} ${error.message}`) : error;
    } finally {
      this.expiry = setTimeout(() => model.changeFrozen(model.frozen.names, () => true), UNUSED_MS).unref();
    }
  }

  /** Frees the weights of the snapshots that are gone. */
  use(snapshots: Orders['snapshots'] = []): void {
    const { model } = this.parts;
    const used = new Set(model.frozen.names.values());
    if (used.size + snapshots.length === 0) return;
    const names = new Map(snapshots.map(({ id, checkpointDigest }) => [id, checkpointDigest]));
    model.changeFrozen(names, (digest) => used.has(digest));
  }

  /** The folder that the worker started from may have been written to since, so its weights are only ever copied. */
  private obtain(digest: string, folder: string | undefined): WeightSet | Promise<WeightSet> {
    const { model, servingDigest, load } = this.parts;
    this.expectRoom();
    if (digest === servingDigest()) return model.copyWeights();
    if (folder) return load(folder);
    throw new Refusal("This worker has no copy of the snapshot's weights.");
  }

  private expectRoom(): void {
    const [needed, free] = [this.parts.model.weightBytes, this.parts.room()];
    const mebibytes = (bytes: number) => Math.ceil(bytes / 2 ** 20);
    if (needed > free) throw new OutOfMemory(`It needs ${mebibytes(needed)} MiB, and ${mebibytes(free)} are free.`);
  }
}
