// Our engine's adapters: how one is loaded, gets onto the device and leaves it.
import { OutOfMemory } from '../../ground/out-of-memory.js';
import { asRefusal, internal, Refusal } from '../../ground/refusal.js';
import type { Model } from '../../model/model.js';
import type { BaseFolder, PackedAdapter } from '../../model/weights/adapter-loading.js';
import type { WeightLoader } from '../../model/weights/loader.js';
import type { WeightSet } from '../../model/weights/packing.js';
import { AdapterShelf } from '../adapter-shelf.js';
import type { AdapterHost } from './adapter-gate.js';
import type { Seat } from './sequence.js';

export interface LoadedAdapter extends Omit<Seat, 'slot'> {
  lowRank: WeightSet;
}

export interface AdapterParts {
  model: Pick<Model, 'adapters' | 'addMerged' | 'removeMerged'>;
  /** Absent if the worker takes no adapters. */
  loader?: WeightLoader<PackedAdapter>;
  count: number;
  /** Where the serving weights came from. It is another object after each update. */
  base(): BaseFolder;
  /** How many bytes of the host's memory merged weights may take. */
  room(): number;
  /** For an error that leaves the device in an unknown state. */
  endThread(error: unknown): never;
}

export class LocalAdapters implements AdapterHost {
  readonly shelf: AdapterShelf<LoadedAdapter>;
  readonly count: number;

  constructor(private readonly parts: AdapterParts) {
    this.count = parts.count;
    this.shelf = new AdapterShelf(this.load.bind(this), this.free.bind(this), parts.count);
  }

  pin(digest: string): () => void {
    return this.shelf.pin(digest);
  }

  /** The adapter was good when it was staged, so a request is not at fault. */
  fetch(digest: string): Promise<unknown> {
    return this.shelf.fetch(digest).catch((error) => {
      throw internal(`The adapter could not be loaded again. ${asRefusal(error).message}`);
    });
  }

  seat(digest: string, held: string[]): Seat | undefined {
    const loaded = this.shelf.peek(digest);
    if (!loaded) return undefined;
    const { lowRank, ...rest } = loaded;
    const busy = held.flatMap((each) => this.shelf.peek(each)?.lowRank ?? []);
    try {
      return { ...rest, slot: this.parts.model.adapters.take(lowRank, busy) };
    } catch (error) {
      return this.parts.endThread(error);
    }
  }

  /** For when the serving weights have been replaced. */
  rebase(): void {
    this.shelf.outdate(({ frozen }) => frozen !== undefined);
  }

  private async load(digest: string, folder: string): Promise<LoadedAdapter> {
    const { loader, model, room } = this.parts;
    if (!loader) throw new Refusal('This worker takes no adapters.');
    const base = this.parts.base();
    const overtaken = () => base !== this.parts.base();
    const packed = await loader.load({ folder }, { base, room: room() }).catch((error) => {
      if (!overtaken()) throw error;
    });
    if (!packed) return this.load(digest, folder);
    const { merged, invocation, ...lowRank } = packed;
    if (!merged) return { lowRank, invocation };
    const loaded = { lowRank, frozen: `merged ${digest}` };
    try {
      model.addMerged(loaded.frozen, merged);
    } catch (error) {
      loader.free(lowRank);
      if (!(error instanceof OutOfMemory)) throw error;
      throw new Refusal(`The device has no room for the adapter's merged weights. Lower --kv-memory. ${error.message}`);
    }
    if (!overtaken()) return loaded;
    this.free(loaded);
    return this.load(digest, folder);
  }

  private free({ lowRank, frozen }: LoadedAdapter): void {
    const { model, loader } = this.parts;
    model.adapters.vacate(lowRank);
    loader?.free(lowRank);
    if (frozen) model.removeMerged(frozen);
  }
}
