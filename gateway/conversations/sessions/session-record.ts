// Reads exchanges out of a session's record.
import { ApiError } from '../../ground/errors.js';
import type { Store } from '../../resources/store/store.js';
import { type OldExchange, upgradeExchange } from './format-1.js';
import { locateTurn, readFormat, type StoredExchange, type StoredTurn, sessionFormat } from './session-format.js';
import { columnOf, joinRows, loadRows } from './stored-routes.js';

export function parseExchange(json: string): StoredExchange {
  const exchange = readFormat<StoredExchange | OldExchange>(json, sessionFormat, 1);
  return exchange.format === 1 ? upgradeExchange(exchange) : exchange;
}

/** The exchanges with these IDs, as stored. */
export async function readExchanges(store: Store, key: string, ids: string[]): Promise<string[]> {
  const lists = ids.map((id) => `exchange:${id}`);
  return (await store.read(key, lists)).map(([json]) => {
    if (json === undefined) throw new ApiError('conflict', 'The session was deleted or expired while it was read');
    return json;
  });
}

const tokensOf = ({ promptIds, turns }: StoredExchange, choice: number) =>
  promptIds.concat((turns[choice] as StoredTurn).tokenIds);

/** The token IDs that each of these turns adds to its parent's. This may run on a text thread. */
export function turnTokens(turns: { json: string; choice: number }[]): Uint32Array[] {
  return turns.map(({ json, choice }) => Uint32Array.from(tokensOf(parseExchange(json), choice)));
}

const rowsOf = ({ routes, turns }: StoredExchange, choice: number) => ({
  prompt: loadRows(routes),
  turn: loadRows(turns[choice]?.columns.routed_experts),
});

/** An exchange, its whole prompt and its turns' routed experts, found by following its parents one read at a time. */
export async function readWithPrompt(store: Store, key: string, id: string) {
  const read = async (id: string) => parseExchange((await readExchanges(store, key, [id]))[0] as string);
  const exchange = await read(id);
  const runs = [exchange.promptIds];
  const earlier: ReturnType<typeof rowsOf>[] = [];
  for (let { parent } = exchange.placement; parent; ) {
    const place = locateTurn(parent);
    const ancestor = await read(place.exchange);
    runs.push(tokensOf(ancestor, place.choice));
    if (exchange.routes) earlier.unshift(rowsOf(ancestor, place.choice));
    parent = ancestor.placement.parent;
  }
  const routes = (choice: number) => {
    const joined = joinRows([...earlier, rowsOf(exchange, choice)]);
    return joined && columnOf(joined);
  };
  return { exchange, promptIds: runs.reverse().flat(), routes };
}
