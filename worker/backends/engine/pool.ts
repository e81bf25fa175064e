// Numbered places in a tensor, and who uses them. A place is held, or idle (it keeps what is in it for whoever needs
// that next), or empty.
import { Queue } from '../queue.js';

export function expectCount(condition: boolean, fault: string): void {
  if (!condition) throw new Error(`The KV cache's counts are wrong: ${fault}.`);
}

/** What a pool asks of the index that lists its places' contents. */
export interface Contents {
  has(place: number): boolean;
  delete(place: number): void;
}

/** Puts a time before all that the clock will ever show. */
const longAgo = 2 ** 52;

export class Pool {
  /** For each place that has ever been used, how many hold it. The others' memory stays untouched. */
  private readonly holders: number[] = [];
  private readonly releasedAt: number[] = [];
  /** Until its contents change, a place counts as released no earlier than this. */
  private readonly keptUntil: number[] = [];
  private readonly idle = new Queue<number>((a, b) => (this.releasedAt[a] as number) < (this.releasedAt[b] as number));
  private readonly empty: number[] = [];
  private readonly spent = new Set<number>();
  private clock = 0;

  constructor(
    private readonly noun: string,
    private readonly size: number,
    private readonly contents: Contents,
  ) {}

  /** How many places nobody holds. */
  get available(): number {
    return this.size - this.holders.length + this.empty.length + this.idle.size;
  }

  holdersOf(place: number): number {
    return this.holders[place] ?? 0;
  }

  /** Holds an empty place if there is one, and otherwise the idle one that was used longest ago. */
  take(): number {
    const unused = this.holders.length < this.size ? this.holders.length : undefined;
    const place = this.empty.pop() ?? unused ?? (this.idle.first() as number);
    this.hold(place);
    this.contents.delete(place);
    this.keptUntil[place] = -Infinity;
    return place;
  }

  hold(place: number): number {
    this.idle.delete(place);
    this.spent.delete(place);
    this.holders[place] = this.holdersOf(place) + 1;
    return place;
  }

  /** With a `chance` that its contents are needed again, the place outlasts up to twice the pool's worth of others. */
  letGo(place: number, chance = 0): void {
    if (chance > 0)
      this.keptUntil[place] = Math.max(this.keptUntil[place] as number, ++this.clock + 2 * chance * this.size);
    this.holders[place] = this.holdersOf(place) - 1;
    if (this.holdersOf(place) === 0) this.shelve(place);
  }

  /** Until it is held anew, the place is among the first to be taken. */
  spend(place: number): void {
    this.spent.add(place);
    this.reshelve(place);
  }

  /** For a place whose contents the index has forgotten, or that counts as just used. */
  reshelve(place: number): void {
    if (!this.idle.has(place)) return;
    this.idle.delete(place);
    this.shelve(place);
  }

  /** For when the index has forgotten everything. */
  flush(): void {
    for (let place = this.idle.first(); place !== undefined; place = this.idle.first()) this.reshelve(place);
  }

  /** Throws if a place is lost or is counted twice. `held` names each place once for each of its holders. */
  audit(held: number[]): void {
    const holders = this.holders.map(() => 0);
    const empty = new Set(this.empty);
    for (const place of held) holders[place] = (holders[place] as number) + 1;
    for (const [place, count] of holders.entries()) {
      const name = `${this.noun} ${place}`;
      expectCount(count === this.holders[place], `${name} has ${count} holders, not ${this.holders[place]}`);
      const lists = Number(count > 0) + Number(this.idle.has(place)) + Number(empty.has(place));
      expectCount(lists === 1, `${name} is in ${lists} places`);
      const agrees = count > 0 || this.idle.has(place) === this.contents.has(place);
      expectCount(agrees, `${name} is listed and empty, or neither`);
    }
    expectCount(empty.size === this.empty.length, `a ${this.noun} is empty twice`);
  }

  private shelve(place: number): void {
    const now = Math.max(++this.clock, this.keptUntil[place] as number);
    this.releasedAt[place] = now - (this.spent.has(place) ? longAgo : 0);
    if (this.contents.has(place)) this.idle.add(place);
    else this.empty.push(place);
  }
}
