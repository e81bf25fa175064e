import { partitionPoint } from '../../ground/partition-point.js';
import { type Card, groupKey, isFinished, isTaken } from './cards.js';
import { compareTexts } from './ordering.js';

/** Episodes that can be taken together, oldest first. */
export interface Group {
  key: string;
  cards: Card[];
}

const byAge = (a: Card, b: Card) => (a.created ?? 0) - (b.created ?? 0) || compareTexts(a.id, b.id);

/**
 * The finished groups among a catalog's sessions, oldest first. A change costs only the work on its own group.
 *
 * A name may have more episodes than a group does, as when a prompt comes round again. They then go in the order in
 * which they began, and never in that in which they ended, which would favour short ones.
 */
export class GroupQueue {
  /** Each name's episodes, less the lost ones. */
  private readonly members = new Map<string, Map<string, Card>>();
  private readonly ready = new Map<string, Group>();
  /** The same, newest first. */
  private readonly order: Group[] = [];
  /** The names that have to be looked at again, and from when on. */
  private readonly due = new Map<string, number>();
  /** The episodes that are left out as stale, until they change. */
  private readonly stale = new Set<string>();

  constructor(private readonly groupSize: number) {}

  get staleGroups(): number {
    return Math.floor(this.stale.size / this.groupSize);
  }

  update(before: Card | undefined, after: Card | undefined): void {
    if (before) {
      const key = groupKey(before);
      const members = this.members.get(key);
      members?.delete(before.id);
      if (members?.size === 0) this.members.delete(key);
      this.stale.delete(before.id);
      this.due.set(key, 0);
    }
    if (!after || after.lost) return;
    const key = groupKey(after);
    this.members.set(key, (this.members.get(key) ?? new Map()).set(after.id, after));
    this.due.set(key, 0);
  }

  /** Returns how many groups are ready. */
  settle(): number {
    const now = performance.now();
    const found: Group[] = [];
    for (const [key, time] of [...this.due]) {
      const group = time <= now && this.review(key);
      if (group) found.push(group);
    }
    // Newest first, each goes to the end of a list that was empty.
    for (const group of found.sort((a, b) => byAge(b.cards[0] as Card, a.cards[0] as Card))) {
      this.ready.set(group.key, group);
      this.order.splice(this.placeOf(group), 0, group);
    }
    return this.order.length;
  }

  /** Removes the oldest groups. Each is looked at again once it changes, or else in `ms`. */
  pull(count: number, ms: number): Group[] {
    const groups = this.order.splice(Math.max(0, this.order.length - count)).reverse();
    for (const { key } of groups) {
      this.ready.delete(key);
      this.due.set(key, performance.now() + ms);
    }
    return groups;
  }

  leaveOut({ key, cards }: Group): void {
    for (const { id } of cards) this.stale.add(id);
    this.due.set(key, 0);
  }

  private review(key: string): Group | undefined {
    const earlier = this.ready.get(key);
    if (earlier) this.order.splice(this.placeOf(earlier), 1);
    this.ready.delete(key);
    this.due.delete(key);
    const free: Card[] = [];
    for (const card of this.members.get(key)?.values() ?? []) {
      if (isTaken(card)) this.due.set(key, Math.min(this.due.get(key) ?? Infinity, card.leasedUntil));
      else if (!this.stale.has(card.id)) free.push(card);
    }
    const cards = free.sort(byAge).slice(0, this.groupSize);
    return cards.length === this.groupSize && cards.every(isFinished) ? { key, cards } : undefined;
  }

  /** The place of the first group that is not newer. */
  private placeOf({ cards: [first] }: Group): number {
    return partitionPoint(this.order, ({ cards }) => byAge(cards[0] as Card, first as Card) > 0);
  }
}
