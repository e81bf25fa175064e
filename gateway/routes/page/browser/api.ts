// The page's calls to the gateway. None of them counts as an export.
import type { Fleet, Group, ImageFile, Paged, Session, Turn, VersionRewards } from './replies.js';

/** The gateway, or its store, is not there for now. */
export class Outage extends Error {}
export class NoAccess extends Error {}
export class NotFound extends Error {}

export type Query = Record<string, string | number | undefined>;

/** A status report takes the gateway a second at most. */
const PATIENCE_MS = { status: 3000, other: 30_000 };

export const queryText = (query: Query) =>
  `${new URLSearchParams(Object.entries(query).flatMap(([name, value]) => (value === undefined ? [] : [[name, `${value}`]])))}`;

/** The key is kept for this tab only. */
export function useKey(key: string): void {
  sessionStorage.setItem('key', key.trim());
}

/** One for each model, from the first. */
export async function fetchFleets(): Promise<Fleet[]> {
  const ask = (model?: string) => call<Fleet>('workers', { model });
  const first = await ask();
  return [first, ...(await Promise.all(first.models.slice(1).map((model) => ask(model))))];
}

export const fetchSessions = (query: Query) => call<Paged & { sessions: Session[] }>('sessions', query);

export const fetchGroups = (query: Query) => call<Paged & { groups: Group[] }>('groups', query);

export const fetchRewards = (prefix: string) => call<{ versions: VersionRewards[] }>('rewards', { prefix });

export async function fetchTurns(session: string): Promise<Turn[]> {
  const { turns, images } = await call<{ turns: Turn[]; images?: ImageFile[] }>('ui/turns', { session });
  const files = new Map(images?.map((file) => [file.id, file]));
  for (const image of turns.flatMap(({ images = [] }) => images)) image.file = files.get(image.id);
  return turns;
}

export async function fetchTokenTexts(tokens: number[][], model: string | undefined): Promise<string[][]> {
  const body = { tokens, model, return_token_strs: true };
  return (await call<{ token_strs: string[][] }>('detokenize', {}, body)).token_strs;
}

/** A long integer, such as a seed or an ID in metadata, stays as it was written, since a number would round it. */
function exactIntegers(_key: string, value: unknown, context?: { source: string }): unknown {
  if (!Number.isInteger(value) || Number.isSafeInteger(value) || !context || context.source === `${value}`)
    return value;
  return (JSON as JSON & { rawJSON(text: string): unknown }).rawJSON(context.source);
}

async function call<Reply>(route: string, query: Query, body?: object): Promise<Reply> {
  const key = sessionStorage.getItem('key') ?? '';
  if (/[^ -~]/.test(key)) throw new NoAccess('This key has a character that is not ASCII, which no header can carry.');
  const unanswered = () => Promise.reject(new Outage('The gateway does not answer.'));
  const reply = await fetch(`${route}?${queryText(query)}`, {
    method: body ? 'POST' : 'GET',
    headers: { ...(body && { 'content-type': 'application/json' }), ...(key && { authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    cache: 'no-store',
    signal: AbortSignal.timeout(route === 'workers' ? PATIENCE_MS.status : PATIENCE_MS.other),
  }).catch(unanswered);
  if (reply.ok) return JSON.parse(await reply.text().catch(unanswered), exactIntegers);
  const needed = route === 'workers' ? 'an API key or the admin key' : 'the admin key';
  if (reply.status === 401) throw new NoAccess(`${key ? 'The gateway refused this key. ' : ''}Enter ${needed} above.`);
  const failure = await reply.json().catch(() => undefined);
  const Kind = reply.status > 501 ? Outage : ({ 403: NoAccess, 404: NotFound }[reply.status] ?? Error);
  throw new Kind(failure?.error?.message ?? `The gateway answered ${reply.status}.`);
}
