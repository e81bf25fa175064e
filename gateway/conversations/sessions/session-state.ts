// What a session holds besides its turns: the trainer's settings, and what became of each request.
import type { SamplingFields } from '../../generation/settings/fields.js';
import { ApiError } from '../../ground/errors.js';
import { JsonDocument } from '../../ground/json/document.js';
import { itemBytes } from '../../resources/store/limits.js';
import type { Store } from '../../resources/store/store.js';

/** What the trainer has set. `metadata` and `sampling` are JSON text, which keeps 64-bit integers whole. */
export interface SessionSettings {
  reward?: number;
  group?: string | number;
  metadata?: string;
  sampling?: string;
  model?: string;
  closed?: boolean;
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

const SETTINGS: SettingName[] = ['reward', 'group', 'metadata', 'sampling', 'model', 'closed'];

/** Settings of up to this size are stored however full the store is, so an episode can always be closed and rewarded. */
const CLOSING_BYTES = 2048;

const settingLists = (names: SettingName[]) => ['settings', ...names.map((name) => `setting:${name}`)];

const foldSettings = (lists: string[][]): SessionSettings =>
  lists.flat().reduce((all, json) => Object.assign(all, JSON.parse(json)), {});

/** Creates the session if need be. */
export async function writeSettings(store: Store, key: string, settings: SessionSettings): Promise<void> {
  const given = SETTINGS.filter((name) => settings[name] !== undefined);
  const items = new Map(given.map((name) => [`setting:${name}`, JSON.stringify({ [name]: settings[name] })]));
  items.set('opened', '');
  const follows = settings.reward !== undefined || settings.closed;
  await store.append(key, items, { replace: true, admitted: itemBytes(items) <= CLOSING_BYTES, follows });
}

/** Those settings that bear on a turn. */
export async function readTurnSettings(store: Store, key: string): Promise<SessionSettings> {
  return foldSettings(await store.read(key, settingLists(['sampling', 'model', 'closed'])));
}

export const pinnedSampling = ({ sampling = '{}' }: SessionSettings) =>
  new JsonDocument(sampling, 'sampling').value as SamplingFields;

export function describeError(cause: unknown, parent: string | null): SessionError {
  const { code, kind, message } = cause instanceof ApiError ? cause : new ApiError('internal', 'Internal server error');
  return { code: code && code !== 'FST_ERR_VALIDATION' ? code : kind, message: message.slice(0, 300), parent };
}

/** Undefined if there is no such session. */
export async function readState(store: Store, key: string) {
  const names = ['exchanges', 'running', 'ended', 'refusal', 'missed', ...settingLists(SETTINGS)];
  const { lists, lost, bytes, stamp } = await store.inspect(key, names);
  if (stamp === undefined && !lost) return undefined;
  const [exchanges = [], pulses = [], endings = [], refusal = [], missed = [], ...settings] = lists;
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
    running,
    errors: [...failures.values(), ...Array<SessionError>(open.size - running.length).fill(abandoned)],
    lost: lost || missed.length > 0,
    bytes,
    stamp,
  };
}

export type SessionState = NonNullable<Awaited<ReturnType<typeof readState>>>;
