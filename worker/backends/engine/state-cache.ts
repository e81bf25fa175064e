// Knows who uses each of a hybrid's recurrent states, and which of them are snapshots. It touches no tensor.
//
// A state cannot be rewound, so a prefix can be resumed only where a snapshot was left. A span reads one state and writes
// one, most often the same. To leave a snapshot, a sequence writes its next span elsewhere, so no state is ever copied.
import { expectCount, Pool } from './pool.js';
import type { Parent } from './prefix-index.js';

/** A position in a text: the prefix index's name for its full blocks, and the tokens after those. */
export interface Spot {
  position: number;
  parent: Parent;
  tail: number[];
}

/** snapshot-places.ts says where each kind is taken, but for the one at a sequence's `end`. */
export type SnapshotKind = 'fork' | 'prompt' | 'trail' | 'end';

export interface Snapshot extends Spot {
  state: number;
  resumed: boolean;
  /** For a snapshot in an output: all that its sequence left, except at forks. */
  turn?: Snapshot[];
}

/** One sequence's states. Only the cache changes it. */
export interface Recurrence {
  /** Its next span reads `from`, which is a snapshot or else `to`, and writes `to`, which is its own. */
  from: number;
  to: number;
  /** The position of the last snapshot that it started from, took, or had no room for. */
  savedAt: number;
  turn: Snapshot[];
  trail: Snapshot[];
}

/** The later of a trail's two snapshots may lie beyond where the output is cut. */
const trailLength = 2;

export class StateCache {
  private readonly pool: Pool;
  private readonly byState = new Map<number, Snapshot>();
  private readonly byParent = new Map<Parent, Set<Snapshot>>();
  /** The snapshots in the trails of open sequences. */
  private readonly trailing = new Set<Snapshot>();

  constructor(readonly size: number) {
    this.pool = new Pool('state', size, {
      has: (state) => this.byState.has(state),
      delete: (state) => this.forget(this.byState.get(state)),
    });
  }

  /** How many states no sequence holds. */
  get available(): number {
    return this.pool.available;
  }

  /** The furthest snapshot under `parent` whose tail is a start of `tokens`. */
  find(parent: Parent, tokens: () => number[]): Snapshot | undefined {
    const candidates = this.byParent.get(parent);
    if (!candidates) return undefined;
    const own = tokens();
    let best: Snapshot | undefined;
    for (const snapshot of candidates) {
      if (best && snapshot.position <= best.position) continue;
      if (snapshot.tail.every((token, at) => token === own[at])) best = snapshot;
    }
    return best;
  }

  /** One state must be available. If that is the snapshot itself, the sequence uses it up. */
  open(snapshot: Snapshot | undefined): Recurrence {
    const from = snapshot ? this.resume(snapshot) : this.pool.take();
    const to = snapshot && this.available > 0 ? this.pool.take() : from;
    if (to === from) this.forget(snapshot);
    return { from, to, savedAt: snapshot?.position ?? 0, turn: [], trail: [] };
  }

  /** Notes that a span has run. */
  advance(recurrence: Recurrence): void {
    if (recurrence.from !== recurrence.to) this.pool.letGo(recurrence.from);
    recurrence.from = recurrence.to;
  }

  /** Leaves the sequence's state, which is that of `spot`, as a snapshot, if there is room. After an `end`, release it. */
  save(recurrence: Recurrence, spot: Spot, kind: SnapshotKind): void {
    recurrence.savedAt = spot.position;
    const twin = this.find(spot.parent, () => spot.tail);
    if (recurrence.from !== recurrence.to || twin?.position === spot.position) return;
    if (kind === 'trail' && !this.shortenTrail(recurrence)) return;
    if (kind !== 'end' && this.available === 0) return;

    const snapshot: Snapshot = { ...spot, state: recurrence.to, resumed: false };
    this.byState.set(snapshot.state, snapshot);
    this.byParent.set(spot.parent, (this.byParent.get(spot.parent) ?? new Set()).add(snapshot));
    if (kind !== 'fork') recurrence.turn.push(snapshot);
    if (kind === 'trail' || kind === 'end') snapshot.turn = recurrence.turn;
    if (kind === 'trail') {
      recurrence.trail.push(snapshot);
      this.trailing.add(snapshot);
    }
    if (kind !== 'end') recurrence.to = this.pool.take();
  }

  release(recurrence: Recurrence): void {
    for (const snapshot of recurrence.trail) this.trailing.delete(snapshot);
    this.advance(recurrence);
    this.pool.letGo(recurrence.to);
  }

  /** For a block that leaves the prefix index. */
  forgetUnder(parent: Parent): void {
    for (const snapshot of this.byParent.get(parent) ?? []) this.forget(snapshot);
  }

  /** Forgets every snapshot. A sequence that is about to read one still can. */
  flush(): void {
    for (const snapshot of this.byState.values()) this.forget(snapshot);
  }

  /** Throws if a state is lost or is counted twice, or if a sequence would write where another reads. */
  audit(open: Recurrence[], isListed: (parent: Parent) => boolean): void {
    this.pool.audit(open.flatMap(({ from, to }) => (from === to ? to : [from, to])));
    for (const { to } of open) {
      expectCount(this.pool.holdersOf(to) === 1 && !this.byState.has(to), `state ${to} is written and shared`);
    }
    for (const { state, parent } of this.byState.values()) {
      expectCount(isListed(parent), `state ${state} has no parent`);
    }
  }

  /** The first to resume an output is its episode's next turn, so the last turn's snapshots have then done their work. */
  private resume(snapshot: Snapshot): number {
    this.pool.hold(snapshot.state);
    for (const each of snapshot.resumed ? [] : (snapshot.turn ?? [])) {
      if (!each.resumed && this.has(each)) this.pool.spend(each.state);
    }
    snapshot.resumed = true;
    return snapshot.state;
  }

  /** Returns whether there is room for one more. Trails get half of the spare states, or they would evict all else. */
  private shortenTrail({ trail, turn }: Recurrence): boolean {
    const crowded = () => this.trailing.size >= this.available / 2;
    while (trail.length >= trailLength || (trail.length > 0 && crowded())) {
      const oldest = trail.shift() as Snapshot;
      turn.splice(turn.indexOf(oldest), 1);
      this.forget(oldest);
    }
    return !crowded();
  }

  private has(snapshot: Snapshot): boolean {
    return this.byState.get(snapshot.state) === snapshot;
  }

  private forget(snapshot: Snapshot | undefined): void {
    if (!snapshot || !this.has(snapshot)) return;
    const siblings = this.byParent.get(snapshot.parent) as Set<Snapshot>;
    siblings.delete(snapshot);
    if (siblings.size === 0) this.byParent.delete(snapshot.parent);
    this.byState.delete(snapshot.state);
    this.trailing.delete(snapshot);
    this.pool.reshelve(snapshot.state);
  }
}
