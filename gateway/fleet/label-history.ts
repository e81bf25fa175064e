import type { v1 } from '../../proto/contract.js';
import type { Weights } from '../generation/token-record.js';
import type { Roster } from '../resources/pool/roster.js';
import { changeRegister } from '../resources/store/change-register.js';
import type { Store } from '../resources/store/store.js';
import { registerOf } from './kept-identity.js';

const KEPT_LABELS = 1000;

/** A label that served in an epoch of the fleet's state. */
type Sighting = [epoch: number, label: string];

/** '' stands for the base weights. */
const labelIn = (state: v1.FleetState, adapter: string) =>
  adapter
    ? [...state.adapters, ...state.unloadedAdapters].find(({ name }) => name === adapter)?.version
    : state.weightVersion;

function sightingIn(state: v1.FleetState, adapter: string): Sighting[] {
  const label = labelIn(state, adapter);
  return label === undefined ? [] : [[state.epoch, label]];
}

/** In order, with one sighting for each time that a label served. */
function merged(stored: string | undefined, added: Sighting[]): Sighting[] {
  const known: Sighting[] = stored ? JSON.parse(stored).labels : [];
  const all = [...known, ...added].sort(([a], [b]) => a - b);
  return all.filter(([, label], at) => label !== all[at - 1]?.[1]).slice(-KEPT_LABELS);
}

function ageIn(history: Sighting[], label: string): number {
  const at = history.findLastIndex(([, each]) => each === label);
  if (at >= 0) return history.length - 1 - at;
  // It is older than the history, which began with an upgrade or an empty store. Labels that count say by how much.
  const later = history.findIndex(([, each]) => Number(each) > Number(label));
  return later < 0
    ? history.length
    : history.length - 1 - later + Math.ceil(Number(history[later]?.[1]) - Number(label));
}

/**
 * The labels that have served, in order, for the base and for each adapter. A label is any text, so only this says how
 * many updates ago one served. Each is a register `{format: 1, labels}`, which every gateway that sees an update writes.
 */
export class LabelHistory {
  constructor(
    private readonly store: Store,
    private readonly roster: Roster,
  ) {
    roster.on('state', (previous) => {
      const { state } = roster;
      for (const adapter of ['', ...state.adapters.map(({ name }) => name)]) {
        const before = labelIn(previous, adapter);
        // The state itself has a name's first label, so a trainer that takes a new name at each step leaves nothing here.
        if (before === undefined || before === labelIn(state, adapter)) continue;
        const seen = [previous, state].flatMap((each) => sightingIn(each, adapter));
        // Should the store be down, the next update writes this label as its previous one.
        this.record(adapter, seen).catch(() => {});
      }
    });
  }

  /** Says how many updates ago some weights served, as of now. Under an adapter, updates of the base count too. */
  ages(): (weights: Weights) => Promise<number> {
    const { state } = this.roster;
    const histories = new Map<string, Promise<Sighting[]>>();
    const ageOf = async (adapter: string, label: string) => {
      const history =
        histories.get(adapter) ??
        this.store.getRegister(this.register(adapter)).then((stored) => merged(stored, sightingIn(state, adapter)));
      histories.set(adapter, history);
      return Math.max(0, ageIn(await history, label));
    };
    return async ({ version, adapter = '', base_version: base }) =>
      (await ageOf(adapter, version)) + (base === undefined ? 0 : await ageOf('', base));
  }

  private register(adapter: string): string {
    return registerOf(this.roster, `labels:${JSON.stringify(adapter)}`);
  }

  private record(adapter: string, seen: Sighting[]): Promise<void> {
    return changeRegister(this.store, this.register(adapter), (stored) =>
      JSON.stringify({ format: 1, labels: merged(stored, seen) }),
    );
  }
}
