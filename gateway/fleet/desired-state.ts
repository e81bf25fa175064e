import { randomUUID } from 'node:crypto';
import type { Logger } from 'pino';
import { z } from 'zod';
import { compareFleetStates, initialFleetState, type Probe, v1 } from '../../proto/contract.js';
import { ApiError } from '../ground/errors.js';
import type { Roster } from '../resources/pool/roster.js';
import type { Store } from '../resources/store/store.js';
import { KeptIdentity, registerOf, storedProbe } from './kept-identity.js';

const SYNC_MS = 500;

const adapters = z
  .array(
    z
      .object({ name: z.string(), digest: z.string(), version: z.string(), highestLabel: z.string().regex(/^\d*$/) })
      .transform((each) => new v1.Adapter(each)),
  )
  .optional();

const snapshot = z.object({ name: z.string(), id: z.string(), checkpointDigest: z.string(), version: z.string() });

const stored = z.object({
  format: z.literal(1),
  epoch: z.uint32(),
  nonce: z.string(),
  checkpointDigest: z.string(),
  weightVersion: z.string(),
  pause: z.int(),
  highestLabel: z.string().regex(/^\d*$/),
  asleep: z.boolean().optional(),
  adapters,
  unloadedAdapters: adapters,
  probe: storedProbe.optional(),
  snapshots: z.array(snapshot.transform((each) => new v1.Snapshot(each))).optional(),
  hadSnapshots: z.boolean().optional(),
});

export type StateChange = Partial<
  Pick<
    v1.FleetState,
    | 'checkpointDigest'
    | 'weightVersion'
    | 'pause'
    | 'asleep'
    | 'adapters'
    | 'unloadedAdapters'
    | 'snapshots'
    | 'hadSnapshots'
  >
> & { probe?: Probe };

const plain = (list: v1.Adapter[]) =>
  list.length > 0
    ? list.map(({ name, digest, version, highestLabel }) => ({ name, digest, version, highestLabel }))
    : undefined;

const fields = ({
  epoch,
  nonce,
  checkpointDigest,
  weightVersion,
  pause,
  highestLabel,
  asleep,
  probe,
  ...rest
}: v1.FleetState) => ({
  epoch,
  nonce,
  checkpointDigest,
  weightVersion,
  pause,
  highestLabel,
  ...(asleep && { asleep }),
  adapters: plain(rest.adapters ?? []),
  unloadedAdapters: plain(rest.unloadedAdapters ?? []),
  ...(probe && { probe: storedProbe.parse(probe) }),
  ...(rest.hadSnapshots && { hadSnapshots: true, snapshots: rest.snapshots.map((each) => snapshot.parse(each)) }),
});
const serialize = (state: v1.FleetState) => JSON.stringify({ format: 1, ...fields(state) });

/** An integer that has never been a label. */
export const nextLabel = ({ highestLabel }: { highestLabel: string }) => String(BigInt(highestLabel) + 1n);

export function highestOf(highestLabel: string, label: string): string {
  return /^\d+$/.test(label) && BigInt(label) > BigInt(highestLabel) ? label : highestLabel;
}

/** A label that is serving cannot come to mean other weights: tokens of both would carry it, side by side. */
export function expectNewLabel(label: string | undefined, serving: string | undefined): void {
  if (label === undefined || label !== serving) return;
  const problem = `Version "${label}" is serving, from other files than these. Give a new weight_version, or none.`;
  throw new ApiError('conflict', problem, 'weight_version', 'label_in_use');
}

function parse(text: string): v1.FleetState {
  try {
    return new v1.FleetState(stored.parse(JSON.parse(text)));
  } catch {
    throw new ApiError('internal', "The fleet's state in the store has a format that this gateway does not know.");
  }
}

/**
 * Keeps the store's register and the roster's state at whichever is newer. The store only decides between changes made
 * at the same time: gateways and workers all hold the state too, so a store that comes back empty is filled again.
 */
export class DesiredState {
  private timer: NodeJS.Timeout | undefined;
  private closed = false;
  private lastProblem: string | undefined;
  private storeRead: (() => void) | undefined;
  private readonly identity: KeptIdentity;
  private readonly register: string;

  constructor(
    private readonly store: Store,
    private readonly roster: Roster,
    private readonly logger: Logger,
  ) {
    this.register = registerOf(roster, 'fleet');
    this.storeRead = roster.awaitStore();
    this.identity = new KeptIdentity(store, roster);
    // Should this fail, the next round does it and says why.
    roster.on('identity', () =>
      this.pull()
        .then(() => this.identity.sync())
        .catch(() => {}),
    );
    void this.sync();
  }

  /** Brings the roster up to the store, and returns what the register holds. */
  async pull(): Promise<string | undefined> {
    const text = await this.store.getRegister(this.register);
    if (text !== undefined) this.roster.adopt(parse(text));
    if (this.storeRead) await this.identity.sync();
    this.storeRead?.();
    this.storeRead = undefined;
    return text;
  }

  /** Commits what `decide` makes of the newest state, asking again if another change gets in first. */
  async commit(decide: (state: v1.FleetState) => StateChange): Promise<v1.FleetState> {
    for (;;) {
      const expected = await this.pull();
      if (expected === undefined && !this.roster.answered) {
        throw new ApiError('unavailable', "No worker has answered yet, so the fleet's state is unknown. Try again.");
      }
      const { state } = this.roster;
      const change = decide(state);
      const wanted = { ...fields(state), ...change };
      const newWeights =
        wanted.checkpointDigest !== state.checkpointDigest || Boolean(change.adapters || change.snapshots);
      const same = !newWeights && wanted.weightVersion === state.weightVersion && wanted.pause === state.pause;
      // Sleep is committed even when asleep, since a worker may hold memory for a wake that never came.
      if (same && !change.asleep && Boolean(wanted.asleep) === state.asleep) return state;
      // Should an emptied store let two changes have one epoch, new weights outrank the rest and are not rolled back.
      const nonce = `${Number(newWeights)}-${randomUUID()}`;
      const highestLabel = highestOf(state.highestLabel, wanted.weightVersion);
      const next = new v1.FleetState({ ...wanted, epoch: state.epoch + 1, nonce, highestLabel });
      if (await this.store.swapRegister(this.register, expected, serialize(next))) {
        this.roster.adopt(next);
        return next;
      }
    }
  }

  close(): void {
    this.closed = true;
    clearTimeout(this.timer);
  }

  private async sync(): Promise<void> {
    try {
      const text = await this.pull();
      const { state } = this.roster;
      if (compareFleetStates(state, text === undefined ? initialFleetState : parse(text)) > 0) {
        await this.store.swapRegister(this.register, text, serialize(state));
      }
      await this.identity.sync();
      this.lastProblem = undefined;
    } catch (error) {
      const problem = (error as Error).message;
      if (problem !== this.lastProblem && !this.closed) this.logger.warn({ problem }, 'fleet state not synchronized');
      this.lastProblem = problem;
    }
    if (!this.closed) this.timer = setTimeout(() => this.sync(), SYNC_MS);
  }
}
