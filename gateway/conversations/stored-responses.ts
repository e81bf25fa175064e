// Stored responses, format 1. Each is the record `response:ID`, whose list `response` has one StoredResponse.
//
// Its conversation lies in a shared record: its session's, or else one that holds a chain of responses and their turns
// as a session would. So each response adds only what is new, and deleting one does not break those after it.
//
//   message:HASH   a message, under the hash of the conversation through it. It names its images, which its turn has stored.
//   links          for each response, a [hash, hash before it] for every message that it added

import { ApiError } from '../ground/errors.js';
import { mostBytesOf } from '../ground/image.js';
import { RawJson } from '../ground/json/stringify.js';
import type { Loan } from '../ground/loan.js';
import { randomId } from '../ground/random-id.js';
import { forEachInSlices } from '../ground/time-slices.js';
import type { Store } from '../resources/store/store.js';
import { type Message, namedParts } from '../resources/text/conversation.js';
import { digest } from './sessions/history.js';
import { locateTurn, readFormat } from './sessions/session-format.js';
import { readWithPrompt } from './sessions/session-record.js';
import { readImages } from './sessions/stored-images.js';

const responseFormat = 1;
const chainPrefix = 'chain:';

/** Where a response's conversation is. */
export interface Place {
  /** The shared record's key. */
  key: string;
  /** Its turn in that record. A response to a truncated prompt has none. */
  turn: string | undefined;
}

interface StoredResponse extends Place {
  format: typeof responseFormat;
  /** The hash of its last message. */
  last: string;
  /** The response's JSON text, cut wherever it lists the prompt's IDs, which the turns already hold. */
  json: string[];
}

type StoredMessage = Omit<Message, 'parts'> & { parts?: ReturnType<typeof namedParts> };

type Link = [hash: string, before: string];

export const newChainKey = () => chainPrefix + randomId();
export const isChainKey = (key: string) => key.startsWith(chainPrefix);

function notFound(id: string, param: string | null): ApiError {
  return new ApiError(
    'notFound',
    `There is no stored response "${id}"; it may have expired`,
    param,
    'response_not_found',
  );
}

export class StoredResponses {
  constructor(
    private readonly store: Store,
    private readonly shows: (key: string) => boolean = () => true,
  ) {}

  /** A view in which only the responses of some shared records exist. */
  only(shows: (key: string) => boolean): StoredResponses {
    return new StoredResponses(this.store, shows);
  }

  async get(id: string): Promise<RawJson> {
    const { key, turn, json } = await this.read(id);
    const prompt =
      turn && json.length > 1 && (await readWithPrompt(this.store, key, locateTurn(turn).exchange)).promptIds;
    return new RawJson(json.join(JSON.stringify(prompt)));
  }

  async delete(id: string): Promise<void> {
    const { key, links } = await this.read(id);
    await this.store.delete(`response:${id}`);
    if (links.length === 1 && isChainKey(key)) await this.store.delete(key);
  }

  /** The conversation through a response, without any instructions, which are not carried over. */
  async history(id: string, loan: Loan): Promise<Place & { messages: Message[] }> {
    const { key, turn, last, links } = await this.read(id, 'previous_response_id');
    const before = new Map(links.flat());
    const path: string[] = [];
    for (let hash: string | undefined = last; hash; hash = before.get(hash)) path.push(`message:${hash}`);
    const stored = (await this.store.read(key, path.reverse())).map(([json]): StoredMessage => {
      if (json === undefined) throw notFound(id, 'previous_response_id');
      return JSON.parse(json);
    });
    const named = stored.flatMap(({ parts = [] }) =>
      parts.flatMap((part) => (typeof part === 'string' ? [] : part.image)),
    );
    const images = await loan.cover(
      mostBytesOf(named.length),
      () => readImages(this.store, key, named),
      (found) => named.reduce((sum, image) => sum + (found?.get(image)?.length ?? 0), 0),
    );
    if (!images) throw notFound(id, 'previous_response_id');
    const messages = stored.map(({ parts, ...message }): Message => {
      const whole = parts?.map((part) =>
        typeof part === 'string' ? part : JSON.parse(images.get(part.image) as string),
      );
      return whole ? { ...message, parts: whole } : message;
    });
    return { key, turn, messages };
  }

  /** A response's output items. */
  async output(id: string): Promise<unknown[]> {
    return JSON.parse((await this.read(id, 'input')).json.join('[]')).output;
  }

  /** `messages` end with the response's own. Storing a response again changes nothing. */
  async add(
    id: string,
    response: RawJson,
    { messages, promptIds, ...place }: Place & { messages: Message[]; promptIds: number[] },
  ): Promise<void> {
    const known = new Map((await this.readLinks(place.key)).flat());
    const items = new Map<string, string>();
    const links: Link[] = [];
    let last = '';
    await forEachInSlices(messages, (message) => {
      const { role, content, name, reasoning, toolCalls = [], toolCallId } = message;
      const before = last;
      const parts = namedParts(message);
      last = digest([before, role, parts ?? content, name, reasoning, toolCalls, toolCallId]);
      if (known.has(last)) return;
      items.set(`message:${last}`, JSON.stringify({ ...message, parts } satisfies StoredMessage));
      links.push([last, before]);
    });
    // A session's response is part of a turn that has been admitted, and its next turn may need it.
    const owner = isChainKey(place.key) ? undefined : place.key;
    const admitted = owner !== undefined;
    await this.store.append(place.key, items.set('links', JSON.stringify(links)), { admitted });
    const json = place.turn ? response.text.split(JSON.stringify(promptIds)) : [response.text];
    const stored: StoredResponse = { format: responseFormat, ...place, last, json };
    const item = new Map([['response', JSON.stringify(stored)]]);
    await this.store.append(`response:${id}`, item, { unless: 'response', owner, admitted });
  }

  /** A response is gone once its shared record is, as when its session has been deleted. */
  private async read(id: string, param: string | null = null) {
    const [[json] = []] = await this.store.read(`response:${id}`, ['response']);
    if (json === undefined) throw notFound(id, param);
    const stored = readFormat<StoredResponse>(json, responseFormat);
    if (!this.shows(stored.key)) throw notFound(id, param);
    const links = await this.readLinks(stored.key);
    if (!links.flat().some(([hash]) => hash === stored.last)) throw notFound(id, param);
    return { ...stored, links };
  }

  private async readLinks(key: string): Promise<Link[][]> {
    const [items = []] = await this.store.read(key, ['links']);
    return items.map((item) => JSON.parse(item));
  }
}
