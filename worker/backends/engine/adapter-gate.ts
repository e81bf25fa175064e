// Lets a sequence through to the scheduler once its adapter is on the device, where it stays until the last of its
// sequences has left. While one waits for a place, later arrivals wait too, so that a place does become free.
import { goesBefore } from '../admission-queue.js';
import type { Seat, Sequence } from './sequence.js';

export interface AdapterHost {
  /** How many can be on the device. */
  count: number;
  /** As the shelf's. */
  pin(digest: string): () => void;
  fetch(digest: string): Promise<unknown>;
  /** Puts it on the device if it is loaded, in the place of none that is `held`. */
  seat(digest: string, held: string[]): Seat | undefined;
}

export interface GateParts {
  host: AdapterHost;
  /** Whether the orders let it run. One that may not takes no place from one that may. */
  mayRun(sequence: Sequence): boolean;
  admit(sequence: Sequence): void;
  fail(sequence: Sequence, error: unknown): void;
}

interface Hold {
  users: Set<Sequence>;
  unpin(): void;
  /** Absent while the adapter is being loaded. */
  seat?: Seat;
}

export class AdapterGate {
  /** By digest. */
  private holds = new Map<string, Hold>();
  private readonly waiting = new Set<Sequence>();
  /** One that may run waits for a place. */
  private blocked = false;

  constructor(private readonly parts: GateParts) {}

  enter(sequence: Sequence): void {
    const mayRun = this.parts.mayRun(sequence);
    const hold = mayRun && !this.blocked && this.holdFor(sequence);
    this.blocked ||= mayRun && !hold;
    if (hold) this.join(hold, sequence);
    else this.waiting.add(sequence);
  }

  leave(sequence: Sequence): void {
    const hold = this.holds.get(sequence.digest);
    if (hold?.users.delete(sequence) && hold.users.size === 0) {
      this.holds.delete(sequence.digest);
      hold.unpin();
      this.refill();
    } else if (this.waiting.delete(sequence) && !hold && !this.waitsFor(sequence.digest)) this.refill();
  }

  /**
   * Starts again with these sequences, after new orders. A `running` one stays as it is if its adapter is at hand. All
   * others are taken out of the scheduler with `withdraw`.
   */
  reseat(sequences: Sequence[], running: ReadonlySet<Sequence>, withdraw: (sequence: Sequence) => void): void {
    const previous = this.holds;
    this.holds = new Map();
    this.waiting.clear();
    for (const sequence of sequences) {
      const hold = running.has(sequence) ? this.holdFor(sequence) : undefined;
      if (hold) hold.users.add(sequence);
      else this.waiting.add(sequence);
      if (hold?.seat) sequence.take(hold.seat);
      else withdraw(sequence);
    }
    this.refill();
    for (const { unpin } of previous.values()) unpin();
  }

  private waitsFor(digest: string): boolean {
    for (const sequence of this.waiting) if (sequence.digest === digest) return true;
    return false;
  }

  /** An adapter that gets a place serves all who wait for it. */
  private refill(): void {
    const earlier = new Set(this.holds.keys());
    this.blocked = false;
    const next = [...this.waiting].filter(this.parts.mayRun).sort((a, b) => (goesBefore(a, b) ? -1 : 1));
    for (const sequence of next) {
      const hold = this.holdFor(sequence);
      this.blocked ||= !hold;
      if (!hold || (this.blocked && earlier.has(sequence.digest))) continue;
      this.waiting.delete(sequence);
      this.join(hold, sequence);
    }
  }

  private holdFor({ digest }: Sequence): Hold | undefined {
    const { host } = this.parts;
    if (this.holds.has(digest) || this.holds.size >= host.count) return this.holds.get(digest);
    const hold: Hold = { users: new Set(), unpin: host.pin(digest) };
    this.holds.set(digest, hold);
    this.load(digest, hold);
    return hold;
  }

  private load(digest: string, hold: Hold): void {
    const { host, fail } = this.parts;
    hold.seat = host.seat(digest, [...this.holds.keys()]);
    for (const sequence of hold.users) this.join(hold, sequence);
    if (hold.seat) return;
    const current = () => this.holds.get(digest) === hold;
    host.fetch(digest).then(
      () => current() && this.load(digest, hold),
      (error) => {
        if (current()) for (const sequence of [...hold.users]) fail(sequence, error);
      },
    );
  }

  private join({ users, seat }: Hold, sequence: Sequence): void {
    users.add(sequence);
    if (!seat) return;
    sequence.take(seat);
    this.parts.admit(sequence);
  }
}
