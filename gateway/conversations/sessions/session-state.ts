// What a session holds besides its turns: the trainer's settings, and what became of each request.
import type { SamplingFields } from '../../generation/settings/fields.js';
import { ApiError } from '../../ground/errors.js';
import { JsonDocument } from '../../ground/json/document.js';
import { LOST, type Store } from '../../resources/store/store.js';

/** One PATCH. `metadata` and `sampling` are JSON text, which keeps 64-bit integers whole. */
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

/** An item of the list `ended`. */
export interface Ending {
  id?: string;
  turns?: number;
  error?: SessionError;
}

/** A running request writes its ID and the time this often. After three silences, its gateway has died. */
export const PULSE_MS = 20_000;

export const foldSettings = (patches: string[]): SessionSettings =>
  Object.assign({}, ...patches.map((json) => JSON.parse(json)));

export const pinnedSampling = ({ sampling = '{}' }: SessionSettings) =>
  new JsonDocument(sampling, 'sampling').value as SamplingFields;

export function describeError(cause: unknown, parent: string | null): SessionError {
  const { code, kind, message } = cause instanceof ApiError ? cause : new ApiError('internal', 'Internal server error');
  return { code: code && code !== 'FST_ERR_VALIDATION' ? code : kind, message: message.slice(0, 300), parent };
}

/** Undefined if there is no such session. */
export async function readState(store: Store, key: string) {
  const lists = await store.read(key, ['exchanges', 'settings', 'running', 'ended', LOST]);
  if (lists.every((list) => list.length === 0)) return undefined;
  const [exchanges = [], patches = [], pulses = [], endings = [], lost = []] = lists;
  const ended = endings.map((json): Ending => JSON.parse(json));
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
    /** How many turns each exchange has. Release 0.1.0 does not say. */
    turns: new Map(ended.map(({ id, turns }) => [id, turns])),
    settings: foldSettings(patches),
    running,
    errors: [
      ...ended.flatMap(({ error }) => error ?? []),
      ...Array<SessionError>(open.size - running.length).fill(abandoned),
    ],
    lost: lost.length > 0,
  };
}

export type SessionState = NonNullable<Awaited<ReturnType<typeof readState>>>;
