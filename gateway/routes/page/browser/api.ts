/** The gateway's replies, as far as the page reads them. */

export interface Worker {
  address: string;
  condition: string;
  problem: string | null;
  device: string | null;
  weight_version: string | null;
  slots: number;
  running: number;
  queued: number;
  token_usage: number;
  max_total_num_tokens: number;
  num_preemptions: number;
}

export interface Fleet {
  workers: Worker[];
  /** The mode, while the fleet is paused. */
  pause: string | null;
  asleep: boolean;
  /** Sequences that wait in the gateway. */
  held: number;
  adapters: { name: string; version: string }[];
}

export interface ImageFile {
  id: string;
  url: string;
  width: number;
  height: number;
}

export interface Turn {
  id: string;
  parent: string | null;
  route: string;
  match: string;
  ambiguous: boolean;
  loose: boolean;
  /** Only those that this turn added. */
  prompt_token_ids: number[];
  /** Those among these IDs. The page adds the session's `file` for each. */
  images?: { id: string; start: number; end: number; file?: ImageFile }[];
  token_ids: number[];
  logprobs: number[];
  weight_versions: { version: string; start: number; end: number; adapter?: string; base_version?: string }[];
  finish_reason: string;
  sampling: Record<string, unknown> & { forced_token_ids?: number[] };
  /** Added by the page: the text of each prompt token, then of each sampled one. */
  texts: string[];
}

export interface Summary {
  id: string;
  reward?: number | null;
  group: string | number | null;
  closed: boolean;
  running: number;
  lost: boolean;
  errors: { code: string; message: string }[];
}

export type SessionEntry = Summary & { turns: number };
export type Session = Summary & { turns: Turn[]; images?: ImageFile[] };

/** The gateway, or its store, is not there for now. */
export class Outage extends Error {}

/** A status report takes the gateway a second at most. */
const PATIENCE_MS = { status: 3000, other: 30_000 };
const PER_CALL = { turns: 1024, tokens: 2 ** 18 };

/** The key is kept for this tab only. */
export function useKey(key: string): void {
  sessionStorage.setItem('key', key.trim());
}

export function fetchFleet(): Promise<Fleet> {
  return call('workers', undefined, PATIENCE_MS.status);
}

export function fetchSessions(
  prefix: string,
  after: string,
): Promise<{ sessions: SessionEntry[]; next: string | null }> {
  return call(`sessions?${new URLSearchParams({ prefix, after })}`);
}

export async function fetchSession(id: string): Promise<Session> {
  const session = await call<Session>(`sessions/${encodeURIComponent(id)}`);
  const files = new Map(session.images?.map((file) => [file.id, file]));
  for (const image of session.turns.flatMap(({ images = [] }) => images)) image.file = files.get(image.id);
  const idsOf = (turn: Turn) => turn.prompt_token_ids.concat(turn.token_ids);
  for (const waiting = [...session.turns]; waiting.length > 0; ) {
    let tokens = 0;
    const full = waiting.findIndex((turn, at) => {
      tokens += idsOf(turn).length;
      return at > 0 && (at === PER_CALL.turns || tokens > PER_CALL.tokens);
    });
    const turns = waiting.splice(0, full < 0 ? Infinity : full);
    const body = { tokens: turns.map(idsOf), return_token_strs: true };
    const { token_strs } = await call<{ token_strs: string[][] }>('detokenize', body);
    for (const [at, turn] of turns.entries()) turn.texts = token_strs[at] ?? [];
  }
  return session;
}

/** A seed stays as it was written, since a number would round it. */
const exactSeeds = (key: string, value: unknown, context?: { source?: string }) =>
  key === 'seed' ? (context?.source ?? value) : value;

async function call<Reply>(path: string, body?: object, patience = PATIENCE_MS.other): Promise<Reply> {
  const key = sessionStorage.getItem('key') ?? '';
  if (/[^ -~]/.test(key)) throw new Error('This key has a character that is not ASCII, which no header can carry.');
  const unanswered = () => Promise.reject(new Outage('The gateway does not answer.'));
  const reply = await fetch(path, {
    method: body ? 'POST' : 'GET',
    headers: { ...(body && { 'content-type': 'application/json' }), ...(key && { authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(patience),
  }).catch(unanswered);
  if (reply.ok) return JSON.parse(await reply.text().catch(unanswered), exactSeeds);
  const needed = path.startsWith('sessions') ? 'the admin key' : 'an API key or the admin key';
  if (reply.status === 401) throw new Error(`${key ? 'The gateway refused this key. ' : ''}Enter ${needed} above.`);
  const failure = await reply.json().catch(() => undefined);
  throw new (reply.status > 501 ? Outage : Error)(failure?.error?.message ?? `The gateway answered ${reply.status}.`);
}
