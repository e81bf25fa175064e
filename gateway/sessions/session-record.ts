// Reads exchanges out of a session's record.
import { ApiError } from '../errors.js';
import type { Store } from '../store/store.js';
import { locateTurn, readFormat, type StoredExchange, type StoredTurn, sessionFormat } from './session-format.js';

export const parseExchange = (json: string) => readFormat<StoredExchange>(json, sessionFormat);

/** The exchanges with these IDs, as stored. */
export async function readExchanges(store: Store, key: string, ids: string[]): Promise<string[]> {
  const lists = await store.read(
    key,
    ids.map((id) => `exchange:${id}`),
  );
  return lists.map(([json]) => {
    if (json === undefined)
      throw new ApiError('conflict', 'The session was deleted or expired while it was being read');
    return json;
  });
}

/** The token IDs of a line of turns, from its root. */
export async function readPath(store: Store, key: string, turnIds: string[]): Promise<number[]> {
  const places = turnIds.map(locateTurn);
  const exchanges = (
    await readExchanges(
      store,
      key,
      places.map((place) => place.exchange),
    )
  ).map(parseExchange);
  return places.flatMap(({ choice }, depth) => {
    const { promptIds, turns } = exchanges[depth] as StoredExchange;
    return promptIds.concat((turns[choice] as StoredTurn).tokenIds);
  });
}
