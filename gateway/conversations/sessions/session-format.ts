// A session in the store, format 2. It is one record, with these lists of JSON items:
//
//   exchanges        every exchange's ID, in order
//   exchange:ID      a StoredExchange: one request's new prompt tokens, and a turn for each of its choices
//   versions         for each exchange, the Weights that sampled it, in order. Not in 0.1.0's.
//   history:HASH     lists of TurnHeads: the turns after which a conversation has that hash
//   outline:HASH     lists of OutlinedHeads: the turns that answer a conversation with that outline. Not in 0.1.0's.
//   images           the ID of each image that the record has
//   image:ID         that Image
//   body:HASH        the IDs of the exchanges whose request had that body
//   key:KEY          the ID of the exchange whose request had that Idempotency-Key
//   undelivered:HASH the IDs of the exchanges with that body whose reply did not reach its client
//   claimed:HASH:N   not empty once a retry has taken item N of that list
//   setting:NAME     a SessionSettings with the last value of that one field
//   settings         in sessions from before release 0.2.0, every SessionSettings that was sent. Those above override it.
//   rewards          every `rewards` and `turnRewards` that was sent. A later number replaces one of the same name.
//   opened           not empty once the trainer has sent a PATCH
//   missed           not empty once a request with the session's key has found it gone, which makes it lost
//   begun:ID         not empty once that request has begun
//   running          [ID, time] when a request begins, and from time to time while it runs
//   ended            an Ending for each request
//   refusal          the Ending of the last request that was refused when `ended` had no room

import type { Finish, VersionSpan, Weights } from '../../generation/token-record.js';
import { ApiError } from '../../ground/errors.js';
import { LISTED } from '../../resources/store/store.js';
import type { Message } from '../../resources/text/conversation.js';
import type { Likeness } from './likeness.js';
import type { StoredColumn, StoredColumns } from './turn-columns.js';

export const sessionFormat = 2;

/** Where a request was put in its session. */
export interface Placement {
  /** The turn that it continues. */
  parent: string | null;
  /**
   * `new`: it has no assistant message. `continued`: its last one is the parent. `partial`: later ones than the parent
   * are not known, and were tokenized. `unknown`: none of them is known, so it starts a new root.
   */
  match: 'new' | 'continued' | 'partial' | 'unknown';
  /** Turns with other token IDs matched as well as the parent did. */
  ambiguous: boolean;
  /** A reply came back changed, and its sampled IDs went on all the same. Turns of release 0.1.0 do not say. */
  loose?: boolean;
}

/** The distinct weights that sampled these turns, in the order of their first use. */
export function weightsOf(turns: { versions: VersionSpan[] }[]): Weights[] {
  const spans = turns.flatMap(({ versions }) => versions).filter(({ start, end }) => end > start);
  const texts = spans.map((span) => JSON.stringify(span, ['version', 'model', 'adapter', 'base_version']));
  return [...new Set(texts)].map((json) => JSON.parse(json));
}

export interface StoredTurn {
  tokenIds: number[];
  columns: StoredColumns;
  versions: VersionSpan[];
  finish: Finish;
  /** The first position that has a token which only an image may bring, if the policy sampled one. */
  strayImageToken?: number;
  message: Message;
}

export interface StoredExchange {
  format: typeof sessionFormat;
  id: string;
  createdAt: number;
  route: string;
  /** The name of the model that answered. Release 0.1.0 did not store it. */
  model?: string;
  /** That model's `lineage`, unless it is empty. */
  lineage?: string;
  placement: Placement;
  /** What the prompt has after the parent's last token. */
  promptIds: number[];
  /** The images among those IDs. */
  images?: { id: string; start: number; end: number }[];
  /** The prompt's routed experts, from where those of earlier turns end. A turn has its own from where they differ. */
  routes?: StoredColumn;
  cachedTokens: number;
  scores?: StoredColumns;
  seed: string;
  /** The resolved settings as JSON text, which keeps a 64-bit seed whole. */
  sampling: string;
  turns: StoredTurn[];
}

/** Enough of a turn to choose among those with one text. */
export interface TurnHead {
  id: string;
  /** The nearest turn before it that ends an earlier message. */
  parent: string | null;
  /** The turns that began this same message, and were cut short. */
  begunBy: string[];
  /** Whether it was cut short in its content, and so can be continued token for token. */
  cut: boolean;
  callIds: string[];
  /** A digest of the reasoning of each assistant message after the parent's, its own last. */
  reasoning: string[];
  /** A digest of its message as it was given out. Turns of release 0.1.0 have none. */
  verbatim?: string;
  /** A digest of all token IDs from the root through this turn. */
  tokens: string;
  /** Where the routed experts end that are stored for those tokens, if any are. */
  routesEnd?: number;
  /** It, or a turn that began its message, has a `strayImageToken`. */
  stray?: boolean;
}

/** A head for a request whose history has the turn's outline, but not its text. */
export interface OutlinedHead extends TurnHead {
  likeness: Likeness;
  /** A digest of what the agent wrote in the assistant's name since the parent. */
  context: string;
}

export const sessionKey = (id: string) => LISTED + id;
export const sessionId = (key: string) => key.slice(LISTED.length);

/** A request writes only where this list is, so never into a later session that has been given the same ID. */
export const begunList = (request: string) => `begun:${request}`;

export const turnId = (exchange: string, choice: number) => `turn_${exchange}_${choice}`;

export function locateTurn(id: string): { exchange: string; choice: number } {
  const [, exchange = '', choice] = id.split('_');
  return { exchange, choice: Number(choice) };
}

/** Parses a stored item that states its format. */
export function readFormat<Item extends { format: number }>(json: string, ...known: Item['format'][]): Item {
  const item: Item = JSON.parse(json);
  if (known.includes(item.format)) return item;
  throw new ApiError('conflict', `This was stored in format ${item.format}, by a newer release than this gateway's`);
}
