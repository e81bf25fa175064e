// What one gateway knows of the writes that Redis has acknowledged, to itself or to any other.
import { LRUCache } from 'lru-cache';

/** How many records' last writes a gateway remembers. */
const REMEMBERED = 100_000;

export interface Write {
  epoch: string;
  /** Its number in that epoch. */
  count: number;
  kind: 'write' | 'delete';
  /** The record's key in Redis. */
  record: string;
}

export interface Testimony {
  /** The epoch that the gateway was in. */
  epoch: string;
  /** The last writes of records that Redis no longer has. */
  missing: Write[];
  /** No other write is missing. */
  complete: boolean;
}

export class Witness {
  /** Empty until the gateway has first reached Redis. */
  epoch = '';
  /** Redis has made at least this many writes. */
  count = 0;
  /** The witness knows every write after number `since`, through number `heard`. */
  private since = 0;
  private heard = 0;
  /** Whether it would have heard of later ones. */
  private listening = false;
  private readonly lastWrites = new LRUCache<string, Write>({
    max: REMEMBERED,
    dispose: ({ epoch, count }, _record, reason) => {
      if (reason === 'evict' && epoch === this.epoch) this.since = Math.max(this.since, count);
    },
  });

  /** Takes one of the gateway's own writes, whose announcement may never come. */
  remember(write: Write): void {
    if (write.epoch !== this.epoch) return;
    this.count = Math.max(this.count, write.count);
    const known = this.lastWrites.peek(write.record);
    if (known?.epoch !== write.epoch || known.count < write.count) this.lastWrites.set(write.record, write);
  }

  /** Takes an announcement. They come in order. */
  hear(message: string): void {
    const [, epoch, number, kind, record] = /^(\S+) (\d+) (write|delete) (.*)$/s.exec(message) ?? [];
    if (epoch !== this.epoch || record === undefined) return;
    const count = Number(number);
    this.skipTo(count - 1);
    this.heard = Math.max(this.heard, count);
    this.remember({ epoch, count, kind: kind as Write['kind'], record });
  }

  /** Takes Redis's word on where it stands in the witness's own epoch. */
  catchUp(count: number, listening: boolean): void {
    this.skipTo(count);
    this.listening = listening;
  }

  /** Moves to another epoch, which has reached `count`. `ends` has the last write that Redis kept of each earlier one. */
  testify(epoch: string, count: number, ends: Map<string, number>): Testimony {
    const kept = (of: string) => (of === epoch ? count : (ends.get(of) ?? 0));
    const missing = [...this.lastWrites.values()].filter((write) => write.count > kept(write.epoch));
    const end = kept(this.epoch);
    // A witness that knows less than Redis has kept was cut off before the end.
    const testimony = {
      epoch: this.epoch,
      missing,
      complete: this.listening && this.since <= end && end <= this.count,
    };
    this.epoch = epoch;
    this.count = this.since = this.heard = count;
    this.listening = false;
    return testimony;
  }

  private skipTo(count: number): void {
    if (count > this.heard) this.since = this.heard = count;
    this.count = Math.max(this.count, count);
  }
}
