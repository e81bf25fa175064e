import type { Model } from '../../generation/model.js';
import { spellGrammar } from '../../generation/settings/structured-output.js';
import type { Finish, TokenRecord } from '../../generation/token-record.js';
import { ApiError } from '../../ground/errors.js';
import { stringifyJson } from '../../ground/json/stringify.js';
import { forEachInSlices, nextSlice } from '../../ground/time-slices.js';
import type { Store } from '../../resources/store/store.js';
import { type Conversation, type Message, withAnswer } from '../../resources/text/conversation.js';
import { digest, extendHash, findLineage, hashChain, reasoningDigest } from './history.js';
import { findReplay, type RetryMarks } from './replay.js';
import {
  begunList,
  locateTurn,
  type Placement,
  type StoredExchange,
  type StoredTurn,
  sessionFormat,
  type TurnHead,
  turnId,
} from './session-format.js';
import type { Ending } from './session-state.js';
import type { TokenPaths } from './token-paths.js';
import { type StoredColumns, storeColumns } from './turn-columns.js';
import { checkEntries } from './turn-size.js';

export interface TurnRequest {
  /** The store's key for the session. */
  key: string;
  conversation: Conversation;
  addSpecialTokens: boolean | undefined;
  /** The turn that the client said it goes on from. */
  namedParent?: string;
  retry?: RetryMarks;
  /** The record is known to be empty, so the store is not asked until the commit. */
  empty?: boolean;
}

export interface FinishedExchange {
  id: string;
  route: string;
  records: TokenRecord[];
  /** One for each record. */
  messages: Message[];
}

/** A request's place in its session, from when its prompt is built until its turns are stored. */
export interface OpenTurn {
  /** The exact tokens of every turn that it continues, and then the new ones. */
  promptIds: number[];
  /** How many of them are new. */
  addedTokens: number;
  placement: Placement;
  /** Set for a retry of an exchange that is stored already. */
  replay?: StoredExchange;
  commit(exchange: FinishedExchange): Promise<void>;
}

export async function openTurn(store: Store, paths: TokenPaths, model: Model, request: TurnRequest): Promise<OpenTurn> {
  const { key, conversation, retry } = request;
  const replay = retry && (await findReplay(store, key, retry));
  if (replay) return { ...replay, addedTokens: 0, commit: async () => {} };

  const { messages, ending, tools } = conversation;
  const chain = await hashChain(model.template.source(tools.length > 0), conversation);
  const spoken = messages.flatMap((message, index) => (message.role === 'assistant' ? [{ index, message }] : []));
  const lists = spoken.map(({ index }) => `history:${chain[index + 1]}`);
  const found = lists.length > 0 && !request.empty ? await store.read(key, lists) : [];
  /** The place that the answer takes among the messages. */
  const own = ending === 'continue' ? messages.length - 1 : messages.length;
  const levels = spoken.map((level, depth) => {
    const heads = (found[depth] ?? []).flatMap((item): TurnHead[] => JSON.parse(item));
    return { ...level, heads: heads.filter((head) => level.index < own || head.cut) };
  });
  const lineage = findLineage(levels, request.namedParent);
  const parent = lineage?.parent;
  /** The parent, if this request goes on with the very message that it began. */
  const resumed = lineage?.index === own ? parent : undefined;
  const unmatched = spoken.filter(({ index }) => index > (lineage?.index ?? -1));

  const before = lineage ? await paths.read(key, lineage.path) : [];
  let added: number[] = [];
  if (!lineage) added = await model.encodeConversation(conversation, request.addSpecialTokens, model.roomFor());
  else if (!resumed) added = await encodeSuffix(model, conversation, lineage.index, before.at(-1) as number);
  const placement: Placement = {
    parent: parent?.id ?? null,
    match: unmatched.length > 0 ? (parent ? 'partial' : 'unknown') : parent ? 'continued' : 'new',
    ambiguous: lineage?.ambiguous ?? false,
  };
  const earlierReasoning =
    resumed?.reasoning.slice(0, -1) ??
    unmatched.flatMap(({ index, message }) => (index < own ? reasoningDigest(message) : []));

  return {
    promptIds: model.tokenizer.check(before.concat(added), 'messages'),
    addedTokens: added.length,
    placement,
    async commit(exchange) {
      const { records } = exchange;
      const sampled = records.reduce((sum, { ids }) => sum + ids.length, 0);
      checkEntries((records[0] as TokenRecord).prompt, sampled);
      const heads = new Map<string, TurnHead[]>();
      const prompt = digest([parent?.tokens, added]);
      await forEachInSlices(records, ({ index, ids, finish }) => {
        const message = withAnswer(messages, exchange.messages[index] as Message, ending)[own] as Message;
        const list = `history:${extendHash(chain[own] as string, message, tools)}`;
        const callIds = message.toolCalls?.map((call) => call.id) ?? [];
        const head = {
          id: turnId(exchange.id, index),
          parent: resumed ? resumed.parent : placement.parent,
          begunBy: resumed ? [...resumed.begunBy, resumed.id] : [],
          cut: finish?.reason !== 'stop' && message.content !== '' && callIds.length === 0,
          callIds,
          reasoning: [...earlierReasoning, reasoningDigest(message)],
          tokens: digest([prompt, ids]),
        };
        heads.set(list, [...(heads.get(list) ?? []), head]);
      });
      const items = new Map([...heads].map(([list, item]) => [list, JSON.stringify(item)]));
      const stored = await toStored(exchange, placement, added);
      // Joining a large exchange and storing it are a slice's work each.
      if (stored.length > 2 ** 20) await nextSlice();
      items.set(`exchange:${exchange.id}`, stored);
      if (retry) items.set('ended', JSON.stringify({ id: exchange.id, turns: records.length } satisfies Ending));
      const unless = retry?.idempotencyKey && `key:${retry.idempotencyKey}`;
      for (const list of ['exchanges', retry && `body:${retry.body}`, unless]) if (list) items.set(list, exchange.id);
      const requires = retry ? begunList(exchange.id) : parent && `exchange:${locateTurn(parent.id).exchange}`;
      if (await store.append(key, items, { requires, unless, intact: true, admitted: retry !== undefined })) return;
      const message =
        'The turn was not stored: its session is gone, or a request with its Idempotency-Key finished first';
      throw new ApiError('conflict', message);
    },
  };
}

/** The tokens between a parent's last one and the new turn. Only this text is ever tokenized. */
async function encodeSuffix(model: Model, conversation: Conversation, index: number, last: number): Promise<number[]> {
  const { tokenizer, description } = model;
  const ids = await model.encodePrompt(
    await model.template.renderAfter(conversation, index),
    'messages',
    false,
    model.roomFor(),
  );
  const position = ids.findIndex((id) => tokenizer.vocabulary.token(id).text.trim() !== '');
  const close = ids[position];
  const isEnd = (id: number) => description.eosTokenIds.includes(id);
  if (close === undefined || !(isEnd(close) || tokenizer.vocabulary.token(close).special)) return ids;
  // A turn that the model did not close itself, as when it was cut short, gets the template's close.
  return last === close || isEnd(last) ? ids.slice(position + 1) : ids;
}

function turnColumns(record: TokenRecord): StoredColumns {
  const columns = new Map(record.columns);
  for (const mode of ['raw', 'tempered'] as const) {
    const column = record.logprobsIn(mode);
    if (column) columns.set(`${mode}_logprobs`, column);
  }
  return storeColumns(columns);
}

/** A StoredExchange, as JSON. */
async function toStored(
  { id, route, records, messages }: FinishedExchange,
  placement: Placement,
  promptIds: number[],
): Promise<string> {
  const { prompt, input } = records[0] as TokenRecord;
  const head: Omit<StoredExchange, 'turns'> = {
    format: sessionFormat,
    id,
    createdAt: Math.floor(Date.now() / 1000),
    route,
    placement,
    promptIds,
    cachedTokens: input.cachedTokens,
    scores: input.scores && storeColumns(input.scores.columns),
    seed: prompt.settings.seed.text,
    sampling: stringifyJson({ ...prompt.settings, structured_outputs: prompt.grammar && spellGrammar(prompt.grammar) }),
  };
  const turns: string[] = [];
  await forEachInSlices(records, (record) => {
    const turn: StoredTurn = {
      tokenIds: record.ids,
      columns: turnColumns(record),
      versions: record.versions,
      finish: record.finish as Finish,
      message: messages[record.index] as Message,
    };
    turns.push(JSON.stringify(turn));
  });
  return `${JSON.stringify(head).slice(0, -1)},"turns":[${turns}]}`;
}
