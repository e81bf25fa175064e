import type { Room } from './room.js';

export interface Lender {
  room: Room;
  /** Ends the wait for room, with that error. */
  patience(): AbortSignal;
  refusal(): Error;
}

/** A request's room for what it holds beside its body, such as images that it has named by URL. */
export class Loan {
  private bytes = 0;
  private ended = false;

  constructor(private readonly lender: Lender) {}

  /** Waits until there is room for the `most` that `load` can give, and then keeps what that has taken. */
  async cover<Loaded>(most: number, load: () => Promise<Loaded>, sizeOf: (loaded: Loaded) => number): Promise<Loaded> {
    if (most === 0) return load();
    const { room, patience, refusal } = this.lender;
    // It waits with empty hands, so that no two can block each other.
    let held = this.giveBack();
    const taken = held + most;
    if (!room.takeNow(taken) && !(await room.takeLater(taken, held, patience()))) throw refusal();
    try {
      const loaded = await load();
      held += Math.min(sizeOf(loaded), most);
      return loaded;
    } finally {
      if (this.ended) held = 0;
      this.bytes += held;
      room.giveBack(taken - held);
    }
  }

  end(): void {
    this.ended = true;
    this.giveBack();
  }

  private giveBack(): number {
    const { bytes } = this;
    this.bytes = 0;
    if (bytes > 0) this.lender.room.giveBack(bytes);
    return bytes;
  }
}
