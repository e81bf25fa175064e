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
}

export interface Fleet {
  workers: Worker[];
  /** The mode, while the fleet is paused. */
  pause: string | null;
}

export interface Turn {
  id: string;
  parent: string | null;
  route: string;
  match: string;
  ambiguous: boolean;
  /** Only those that this turn added. */
  prompt_token_ids: number[];
  token_ids: number[];
  logprobs: number[];
  weight_versions: { version: string; start: number; end: number }[];
  finish_reason: string;
  sampling: Record<string, unknown>;
}

export interface Session {
  turns: Turn[];
  /** The display string of every token ID in the turns. */
  texts: Map<number, string>;
}

/** The key is kept for this tab only. */
export function useKey(key: string): void {
  sessionStorage.setItem('key', key.trim());
}

export function fetchFleet(): Promise<Fleet> {
  return call('workers');
}

export async function fetchSession(id: string): Promise<Session> {
  const { turns } = await call<{ turns: Turn[] }>(`sessions/${encodeURIComponent(id)}`);
  const tokens = [...new Set(turns.flatMap((turn) => turn.prompt_token_ids.concat(turn.token_ids)))];
  const { token_strs } = await call<{ token_strs: string[] }>('detokenize', { tokens, return_token_strs: true });
  return { turns, texts: new Map(tokens.map((token, index) => [token, token_strs[index] ?? ''])) };
}

async function call<Reply>(path: string, body?: object): Promise<Reply> {
  const key = sessionStorage.getItem('key');
  const reply = await fetch(path, {
    method: body ? 'POST' : 'GET',
    headers: { ...(body && { 'content-type': 'application/json' }), ...(key && { authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(30_000),
  }).catch(() => {
    throw new Error('The gateway does not answer.');
  });
  if (reply.ok) return reply.json();
  if (reply.status === 401) throw new Error(key ? 'The gateway refused this key.' : 'Enter an API key above.');
  const failure = await reply.json().catch(() => undefined);
  throw new Error(failure?.error?.message ?? `The gateway answered ${reply.status}.`);
}
