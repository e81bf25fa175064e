// What a session holds besides its turns: the trainer's settings, and what became of each request.
import type { SamplingFields } from '../../generation/settings/fields.js';
import type { Guard } from '../../generation/settings/guard.js';
import { ApiError } from '../../ground/errors.js';
import { JsonDocument } from '../../ground/json/document.js';
import { itemBytes } from '../../resources/store/limits.js';
import type { Store } from '../../resources/store/store.js';

/** What the trainer has set. `metadata` and `sampling` are JSON text, which keeps 64-bit integers whole. */
export interface SessionSettings extends Guard {
  reward?: number;
  group?: string | number;
  metadata?: string;
  sampling?: string;
  model?: string;
  closed?: boolean;
  untrainedTurns?: string[];
}

/** Rewards by name, and by turn ID. These add up over a session's updates. */
export interface NamedRewards {
  rewards?: Record<string, number>;
  turnRewards?: Record<string, number>;
}

export interface SessionError {
  code: string;
  message: string;
  /** The turn that the request went on from, if it got so far. */
  parent: string | null;
}

/** An item of the list `ended` or `refusal`. */
export interface Ending {
  id?: string;
  turns?: number;
  error?: SessionError;
}

/** A running request writes its ID and the time this often. After three silences, its gateway has died. */
export const PULSE_MS = 20_000;

type SettingName = keyof SessionSettings;

const TURN_SETTINGS: SettingName[] = ['sampling', 'model', 'closed', 'weight_version', 'min_weight_version'];
const SETTINGS: SettingName[] = ['reward', 'group', 'metadata', 'untrainedTurns', ...TURN_SETTINGS];

/** Settings of up to this size are stored however full the store is, so an episode can always be closed and rewarded. */
const CLOSING_BYTES = 2048;
/** So are this many updates of its named rewards. */
const REWARD_UPDATES = 256;

export const settingLists = (names: SettingName[]) => ['settings', ...names.map((name) => `setting:${name}`)];

export const foldSettings = (lists: string[][]): SessionSettings =>
  lists.flat().reduce((all, json) => Object.assign(all, JSON.parse(json)), {});

/** Creates the session if need be. */
export async function writeSettings(store: Store, key: string, settings: SessionSettings): Promise<void> {
  const given = SETTINGS.filter((name) => settings[name] !== undefined);
  const items = new Map(given.map((name) => [`setting:${name}`, JSON.stringify({ [name]: settings[name] })]));
  items.set('opened', '');
  const follows = settings.reward !== undefined || settings.closed;
  await store.append(key, items, { replace: true, admitted: itemBytes(items) <= CLOSING_BYTES, follows });
}

/** `earlier` is how many such writes the session has had. */
export async function writeRewards(store: Store, key: string, rewards: NamedRewards, earlier: number): Promise<void> {
  const items = new Map([['rewards', JSON.stringify(rewards)]]);
  await store.append(key, items, { admitted: earlier < REWARD_UPDATES && itemBytes(items) <= CLOSING_BYTES });
}

function foldRewards(items: string[]): NamedRewards {
  const updates = items.map((json): NamedRewards => JSON.parse(json));
  const fold = (kind: keyof NamedRewards) => {
    const entries = updates.flatMap((update) => Object.entries(update[kind] ?? {}));
    return entries.length > 0 ? Object.fromEntries(entries) : undefined;
  };
  return { rewards: fold('rewards'), turnRewards: fold('turnRewards') };
}

/** For a session of release 0.1.0, whose record does not say. */
async function firstTurnTime(store: Store, key: string, [first]: string[]): Promise<number | undefined> {
  const [[json] = []] = first ? await store.read(key, [`exchange:${first}`]) : [];
  return json === undefined ? undefined : JSON.parse(json).createdAt * 1000;
}

/** Those settings that bear on a turn. */
export async function readTurnSettings(store: Store, key: string): Promise<SessionSettings> {
  return foldSettings(await store.read(key, settingLists(TURN_SETTINGS)));
}

export const pinnedSampling = ({ sampling = '{}' }: SessionSettings) =>
  new JsonDocument(sampling, 'sampling').value as SamplingFields;

export function describeError(cause: unknown, parent: string | null): SessionError {
  const { code, kind, message } = cause instanceof ApiError ? cause : new ApiError('internal', 'Internal server error');
  return { code: code && code !== 'FST_ERR_VALIDATION' ? code : kind, message: message.slice(0, 300), parent };
}

/** Undefined if there is no such session. */
export async function readState(store: Store, key: string) {
  const names = ['exchanges', 'running', 'ended', 'refusal', 'missed', 'rewards', ...settingLists(SETTINGS)];
  const { lists, lost, bytes, stamp, created, updated, leasedMs } = await store.inspect(key, names);
  if (stamp === undefined && !lost) return undefined;
  const [exchanges = [], pulses = [], endings = [], refusal = [], missed = [], rewards = [], ...settings] = lists;
  const ended = endings.concat(refusal).map((json): Ending => JSON.parse(json));
  // An ending that Redis did not confirm is written again.
  const failures = new Map(ended.flatMap(({ id, error }, at) => (error ? [[id ?? at, error]] : [])));
  const open = new Map(pulses.map((json): [id: string, time: number] => JSON.parse(json)));
  for (const { id = '' } of ended) open.delete(id);
  const running = [...open].flatMap(([id, time]) => (Date.now() - time < 3 * PULSE_MS ? id : []));
  const abandoned = {
    code: 'abandoned',
    message: 'The request ended without a word, as when its gateway dies',
    parent: null,
  };
  return {
    exchanges,
    /** How many turns each exchange has. The oldest sessions do not say. */
    turns: new Map(ended.flatMap(({ id, turns }) => (turns ? [[id, turns]] : []))),
    settings: foldSettings(settings),
    ...foldRewards(rewards),
    rewardUpdates: rewards.length,
    running,
    errors: [...failures.values(), ...Array<SessionError>(open.size - running.length).fill(abandoned)],
    lost: lost || missed.length > 0,
    bytes,
    stamp,
    created: created ?? (await firstTurnTime(store, key, exchanges)) ?? updated,
    updated,
    leasedMs,
  };
}

export type SessionState = NonNullable<Awaited<ReturnType<typeof readState>>>;
