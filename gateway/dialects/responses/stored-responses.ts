// Stored responses, format 1. Each is the record `response:ID`, whose list `response` has one StoredResponse.
//
// Responses that go on from one another share the record `chain:ID` of the first, so that each adds only its own
// messages, and deleting one does not break those after it. Its list `links` has `[ID, previous ID]` for each, and
// `messages:ID` what that one added. Outside a session, the record holds the chain's turns too, as a session would.
import { ApiError } from '../../errors.js';
import { RawJson } from '../../json/stringify.js';
import type { Message } from '../../prompt/conversation.js';
import { readFormat } from '../../sessions/session-format.js';
import type { Store } from '../../store/store.js';
import type { InputItem, Item } from './items.js';
import { locateItem } from './output-items.js';

const responseFormat = 1;

interface StoredResponse {
  format: typeof responseFormat;
  /** The key of its chain's record. */
  chain: string;
  /** The key of the record that holds its turn, and the turn's ID. */
  turns: string;
  turn: string | undefined;
  /** The response object as JSON text. */
  json: string;
}

export interface History extends Omit<StoredResponse, 'format' | 'json'> {
  /** Without any instructions, which are not carried over. */
  messages: Message[];
}

function notFound(id: string, param: string | null = null): ApiError {
  return new ApiError(
    'notFound',
    `There is no stored response "${id}"; it may have expired`,
    param,
    'response_not_found',
  );
}

export class StoredResponses {
  constructor(private readonly store: Store) {}

  /** Fails if the store is down. */
  async probe(): Promise<void> {
    await this.store.read('response:', ['response']);
  }

  async get(id: string): Promise<RawJson> {
    return new RawJson((await this.read(id)).json);
  }

  async delete(id: string): Promise<void> {
    const { chain } = await this.read(id);
    const [links = []] = await this.store.read(chain, ['links']);
    await this.store.delete(`response:${id}`);
    if (links.length === 1) await this.store.delete(chain);
  }

  /** The conversation through the response with this ID. */
  async history(id: string): Promise<History> {
    const { chain, turns, turn } = await this.read(id, 'previous_response_id');
    const [links = []] = await this.store.read(chain, ['links']);
    const previous = new Map(links.map((link): [string, string | null] => JSON.parse(link)));
    const path: string[] = [];
    for (let link: string | null | undefined = id; link; link = previous.get(link)) path.unshift(`messages:${link}`);
    const messages = (await this.store.read(chain, path)).flatMap(([json]): Message[] => {
      if (json === undefined) throw notFound(id, 'previous_response_id');
      return JSON.parse(json);
    });
    return { chain, turns, turn, messages };
  }

  /** Replaces each reference by the output item that it names. */
  resolve(items: InputItem[]): Promise<Item[]> {
    const outputs = new Map<string, Promise<Item[]>>();
    const resolved = items.map(async (item) => {
      if (item.type !== 'item_reference') return item;
      const { responseId, index } = locateItem(item.id);
      const output =
        outputs.get(responseId) ?? this.read(responseId, 'input').then(({ json }) => JSON.parse(json).output);
      outputs.set(responseId, output);
      const found: Item | undefined = (await output)[index];
      if (!found) throw new ApiError('notFound', `There is no stored item "${item.id}"`, 'input');
      return found;
    });
    return Promise.all(resolved);
  }

  /** `added.messages` are this response's input and output. Storing a response again changes nothing. */
  async add(id: string, previous: string | undefined, added: History, response: RawJson): Promise<void> {
    const { messages, ...place } = added;
    const link = new Map([
      ['links', JSON.stringify([id, previous ?? null])],
      [`messages:${id}`, JSON.stringify(messages)],
    ]);
    await this.store.append(place.chain, link, { unless: `messages:${id}` });
    const stored: StoredResponse = { format: responseFormat, ...place, json: response.text };
    await this.store.append(`response:${id}`, new Map([['response', JSON.stringify(stored)]]), { unless: 'response' });
  }

  private async read(id: string, param?: string): Promise<StoredResponse> {
    const [[json] = []] = await this.store.read(`response:${id}`, ['response']);
    if (json === undefined) throw notFound(id, param);
    return readFormat<StoredResponse>(json, responseFormat);
  }
}
