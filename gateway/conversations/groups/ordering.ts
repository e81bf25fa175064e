// Pages through a list that changes between requests. A cursor is the place of the last item that was given.
import { z } from 'zod';
import { invalid } from '../../ground/errors.js';

export const ORDERS = ['id', '-id', 'created', '-created', 'updated', '-updated', 'reward', '-reward'] as const;

export interface Paging {
  order: (typeof ORDERS)[number];
  after?: string;
  limit: number;
}

type Ordered = { id: string } & Record<'created' | 'updated' | 'reward', number | undefined>;

const place = z.tuple([z.number().nullable(), z.string()]);
type Place = z.infer<typeof place>;

export const compareTexts = (a: string, b: string) => (a < b ? -1 : Number(a > b));

function parseCursor(cursor: string): Place {
  try {
    return place.parse(JSON.parse(Buffer.from(cursor, 'base64url').toString()));
  } catch {
    throw invalid('after', 'is no cursor of this listing');
  }
}

/** Items without a value come last in either direction. */
export function pageOf<Item extends Ordered>(items: Item[], { order, after, limit }: Paging) {
  const sign = order.startsWith('-') ? -1 : 1;
  const field = order.replace('-', '') as keyof Ordered;
  const compare = ([a, aId]: Place, [b, bId]: Place) =>
    Number(a === null) - Number(b === null) || sign * ((a ?? 0) - (b ?? 0) || compareTexts(aId, bId));
  const start = after ? parseCursor(after) : undefined;
  const rest = items
    .map((item) => ({ item, place: [field === 'id' ? 0 : (item[field] ?? null), item.id] satisfies Place as Place }))
    .filter(({ place }) => !start || compare(place, start) > 0)
    .sort((a, b) => compare(a.place, b.place));
  const next = rest.length > limit ? Buffer.from(JSON.stringify(rest[limit - 1]?.place)).toString('base64url') : null;
  return { items: rest.slice(0, limit).map(({ item }) => item), next, total: items.length };
}
