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
  asleep: boolean;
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
  sampling: Record<string, unknown> & { forced_token_ids?: number[] };
  /** Added by the page: the text of each prompt token, then of each sampled one. */
  texts: string[];
}

/** The key is kept for this tab only. */
export function useKey(key: string): void {
  sessionStorage.setItem('key', key.trim());
}

export function fetchFleet(): Promise<Fleet> {
  return call('workers');
}

export async function fetchTurns(session: string): Promise<Turn[]> {
  const { turns } = await call<{ turns: Omit<Turn, 'texts'>[] }>(`sessions/${encodeURIComponent(session)}`);
  const withTexts = turns.map(async (turn) => {
    const body = { tokens: turn.prompt_token_ids.concat(turn.token_ids), return_token_strs: true };
    return { ...turn, texts: (await call<{ token_strs: string[] }>('detokenize', body)).token_strs };
  });
  return Promise.all(withTexts);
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
