// Our engine's adapters: how one is loaded, gets onto the device and leaves it.
import { inTurns } from '../../ground/in-turns.js';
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
  /** With its merged weights. */
  bytes: number;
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
  /** What the loaded ones take. */
  bytes = 0;

  constructor(private readonly parts: AdapterParts) {
    this.count = parts.count;
    // Loads that began together would each be promised the same room.
    const inTurn = inTurns();
    const load = (digest: string, folder: string) => inTurn(() => this.load(digest, folder));
    this.shelf = new AdapterShelf(load, this.free.bind(this), parts.count);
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
    const { lowRank, frozen, invocation } = loaded;
    const busy = held.flatMap((each) => this.shelf.peek(each)?.lowRank ?? []);
    try {
      return { frozen, invocation, slot: this.parts.model.adapters.take(lowRank, busy) };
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
    const bytes = lowRank.memory.bytes + (merged?.memory.bytes ?? 0);
    const frozen = `merged ${digest}`;
    try {
      if (merged) model.addMerged(frozen, merged);
    } catch (error) {
      loader.free(lowRank);
      if (!(error instanceof OutOfMemory)) throw error;
      throw new Refusal(`The device has no room for the adapter's merged weights. Lower --kv-memory. ${error.message}`);
    }
    this.bytes += bytes;
    if (!merged) return { lowRank, bytes, invocation };
    const loaded = { lowRank, bytes, frozen };
    if (!overtaken()) return loaded;
    this.free(loaded);
    return this.load(digest, folder);
  }

  private free({ lowRank, bytes, frozen }: LoadedAdapter): void {
    const { model, loader } = this.parts;
    this.bytes -= bytes;
    model.adapters.vacate(lowRank);
    loader?.free(lowRank);
    if (frozen) model.removeMerged(frozen);
  }
}
