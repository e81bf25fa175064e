import type { Column } from '../../../proto/columns.js';
import type { Model } from '../../generation/model.js';
import { spellGrammar } from '../../generation/settings/structured-output.js';
import type { Finish, TokenRecord } from '../../generation/token-record.js';
import { ApiError } from '../../ground/errors.js';
import { stringifyJson } from '../../ground/json/stringify.js';
import type { Loan } from '../../ground/loan.js';
import { forEachInSlices, nextSlice } from '../../ground/time-slices.js';
import type { Store } from '../../resources/store/store.js';
import { type Conversation, imagesOf, type Message } from '../../resources/text/conversation.js';
import type { PlacedPrompt } from '../../resources/text/images/model-images.js';
import { withSampledCallIds } from './call-ids.js';
import { type Link, pathTo } from './lineage.js';
import { Position } from './position.js';
import { findReplay, type RetryMarks } from './replay.js';
import {
  begunList,
  locateTurn,
  type Placement,
  type StoredExchange,
  type StoredTurn,
  sessionFormat,
  weightsOf,
} from './session-format.js';
import type { Ending } from './session-state.js';
import { storeImages, unstoredImages } from './stored-images.js';
import { NewRoutes } from './stored-routes.js';
import type { TokenPaths } from './token-paths.js';
import type { TokenTree } from './token-tree.js';
import { type StoredColumns, storeColumns } from './turn-columns.js';
import { type Added, checkEntries, checkReplayValues } from './turn-size.js';

export interface TurnRequest {
  /** The store's key for the session. */
  key: string;
  conversation: Conversation;
  loan: Loan;
  addSpecialTokens: boolean | undefined;
  /** The request's stop strings. */
  stops?: string[];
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
  prompt: PlacedPrompt;
  added: Added;
  placement: Placement;
  /** Where the routed experts end that the session has of the prompt. */
  routesEnd: number;
  /** Set for a retry of an exchange that is stored already. */
  replay?: StoredExchange;
  replayRoutes?(choice: number): Column | undefined;
  commit(exchange: FinishedExchange): Promise<void>;
}

export async function openTurn(store: Store, paths: TokenPaths, model: Model, request: TurnRequest): Promise<OpenTurn> {
  const { key, conversation, retry } = request;
  await model.images.readIn(conversation.messages, request.loan);
  const replay = await replayedTurn(store, key, retry);
  if (replay) return replay;

  const position = await Position.find(conversation, {
    template: model.template.source(conversation.tools.length > 0) + model.lineage,
    stops: request.stops ?? [],
    named: request.namedParent,
    read: async (lists) => (request.empty ? [] : store.read(key, lists)),
  });
  const { placement } = position;
  const parent = position.lineage?.parent;
  const routesEnd = parent?.head.routesEnd ?? 0;
  const before = parent ? await paths.read(key, pathTo(parent)) : [];
  const suffix = parent
    ? await encodeSuffix(model, position, parent, before)
    : await model.encodeConversation(conversation, request.addSpecialTokens, model.roomFor());
  // Earlier images have their tokens already, so only the suffix grows.
  const ids = model.tokenizer.check(before.concat(suffix), 'messages');
  const prompt = await model.images.place(ids, imagesOf(position.conversation.messages), 'messages');
  const found = { prompt, placement, parentEnd: before.length, routesEnd };
  return placeTurn(store, model, request, found, (...exchange) => position.heads(...exchange));
}

/** A turn whose prompt comes as IDs. No message leads to it, so only other such prompts can go on from it. */
export async function openTokenTurn(
  store: Store,
  tree: TokenTree,
  model: Model,
  request: { key: string; retry: RetryMarks; prompt: PlacedPrompt },
): Promise<OpenTurn> {
  const { key, retry, prompt } = request;
  const replay = await replayedTurn(store, key, retry);
  if (replay) return replay;
  const found = { prompt, ...(await tree.find(key, prompt, model.lineage)) };
  return placeTurn(store, model, request, found, async () => new Map());
}

async function replayedTurn(store: Store, key: string, retry: RetryMarks | undefined): Promise<OpenTurn | undefined> {
  const replay = retry && (await findReplay(store, key, retry));
  if (!replay) return undefined;
  const prompt = { ids: replay.promptIds, images: undefined };
  return { ...replay, prompt, routesEnd: 0, added: { tokens: 0, imageBytes: 0 }, commit: async () => {} };
}

/** `heads` gives the items by which later requests find the exchange's turns. */
async function placeTurn(
  store: Store,
  model: Model,
  { key, retry, empty }: Pick<TurnRequest, 'key' | 'retry' | 'empty'>,
  {
    prompt,
    placement,
    parentEnd,
    routesEnd,
  }: Pick<OpenTurn, 'prompt' | 'placement' | 'routesEnd'> & { parentEnd: number },
  heads: Position['heads'],
): Promise<OpenTurn> {
  const added = prompt.ids.slice(parentEnd);
  const addedImages = prompt.images?.placed.filter(({ start }) => start >= parentEnd) ?? [];
  const unstored = await unstoredImages(store, key, addedImages, empty);
  const images = addedImages.map(({ id, start, end }) => ({
    id,
    start: start - parentEnd,
    end: end - parentEnd,
  }));

  return {
    prompt,
    added: { tokens: added.length, imageBytes: unstored.reduce((sum, { url }) => sum + url.length, 0) },
    placement,
    routesEnd,
    async commit(exchange) {
      const { records } = exchange;
      const sampled = records.reduce((sum, { ids }) => sum + ids.length, 0);
      checkEntries((records[0] as TokenRecord).prompt, sampled);
      checkReplayValues(records);
      const strays = records.map(({ ids }) => model.images.strayIn(ids));
      const items = await heads(exchange.id, added, records, exchange.messages, strays);
      const stored = await toStored(
        exchange,
        {
          model: model.names[0],
          lineage: model.lineage || undefined,
          placement,
          promptIds: added,
          images: images.length > 0 ? images : undefined,
        },
        strays,
        new NewRoutes(records, routesEnd),
      );
      // Joining a large exchange and storing it are a slice's work each.
      if (stored.length > 2 ** 20) await nextSlice();
      items.set(`exchange:${exchange.id}`, stored);
      if (retry) items.set('ended', JSON.stringify({ id: exchange.id, turns: records.length } satisfies Ending));
      if (retry) items.set('versions', JSON.stringify(weightsOf(records)));
      const unless = retry?.idempotencyKey && `key:${retry.idempotencyKey}`;
      for (const list of ['exchanges', retry && `body:${retry.body}`, unless]) if (list) items.set(list, exchange.id);
      const requires = retry
        ? begunList(exchange.id)
        : placement.parent
          ? `exchange:${locateTurn(placement.parent).exchange}`
          : undefined;
      const options = { requires, intact: true, admitted: retry !== undefined };
      await storeImages(store, key, unstored, options);
      if (await store.append(key, items, { ...options, unless })) return;
      const message =
        'The turn was not stored: its session is gone, or a request with its Idempotency-Key finished first';
      throw new ApiError('conflict', message);
    },
  };
}

/** The tokens between a parent's last one and the new turn. Only this text is ever tokenized. */
async function encodeSuffix(model: Model, { conversation: sent, resumes }: Position, parent: Link, before: number[]) {
  const conversation = withSampledCallIds(sent, parent);
  const { tokenizer, description } = model;
  const tail = unsampledTail(model, parent, before);
  if (resumes && !tail) return [];
  const textOf = (id: number) => tokenizer.vocabulary.token(id).text;
  const ends = description.eosTokenIds.map(textOf);
  const text = await model.template.renderAfter(conversation, parent.index, resumes || tail.trim() ? tail : '', ends);
  const ids = await model.encodePrompt(text, 'messages', false, model.roomFor());
  if (resumes || tail.trim()) return ids;
  const last = before.at(-1) as number;
  const position = ids.findIndex((id) => textOf(id).trim() !== '');
  const close = ids[position];
  const isEnd = (id: number) => description.eosTokenIds.includes(id);
  if (close === undefined || !(isEnd(close) || tokenizer.vocabulary.token(close).special)) return ids;
  if (last !== close && isEnd(last) && isEnd(close)) {
    // GLM ends a turn with the header of the next. If the model expected another role, the true header is still needed.
    const alone = {
      ...conversation,
      messages: conversation.messages.slice(0, parent.index + 1),
      ending: 'none' as const,
    };
    if (!(await model.template.renderAfter(alone, parent.index)).includes(textOf(close))) return ids;
  }
  // A turn that the model did not close itself, as when it was cut short, gets the template's close.
  return last === close || isEnd(last) ? ids.slice(position + 1) : ids;
}

function turnColumns(record: TokenRecord): StoredColumns {
  const columns = new Map([...record.columns].filter(([, { declared }]) => declared.positions === 'output'));
  for (const mode of ['raw', 'tempered'] as const) {
    const column = record.logprobsIn(mode);
    if (column) columns.set(`${mode}_logprobs`, column);
  }
  return storeColumns(columns);
}

/** What the agent wrote after a reply, less what the token that completed its stop string has already. */
function unsampledTail({ tokenizer: { vocabulary } }: Model, { resemblance }: Link, before: number[]): string {
  const { tail = '', restored } = resemblance ?? {};
  if (!tail || !restored) return tail;
  const ids = before.slice(-Buffer.byteLength(restored));
  const text = vocabulary.text(ids);
  const at = text.indexOf(restored, vocabulary.text(ids.slice(0, -1)).length - restored.length + 1);
  const surplus = at < 0 ? '' : text.slice(at + restored.length);
  if (surplus.startsWith(tail)) return '';
  return tail.startsWith(surplus) ? tail.slice(surplus.length) : tail;
}

/** A StoredExchange, as JSON. */
async function toStored(
  { id, route, records, messages }: FinishedExchange,
  added: Pick<StoredExchange, 'model' | 'lineage' | 'placement' | 'promptIds' | 'images'>,
  strays: (number | undefined)[],
  routes: NewRoutes,
): Promise<string> {
  const { prompt, input } = records[0] as TokenRecord;
  const head: Omit<StoredExchange, 'turns'> = {
    format: sessionFormat,
    id,
    createdAt: Math.floor(Date.now() / 1000),
    route,
    ...added,
    routes: routes.ofPrompt(),
    cachedTokens: input.cachedTokens,
    scores: input.scores && storeColumns(input.scores.columns),
    seed: prompt.settings.seed.text,
    sampling: stringifyJson({ ...prompt.settings, structured_outputs: prompt.grammar && spellGrammar(prompt.grammar) }),
  };
  const turns: string[] = [];
  await forEachInSlices(records, (record) => {
    const turn: StoredTurn = {
      tokenIds: record.ids,
      columns: { ...turnColumns(record), routed_experts: routes.ofTurn(record) },
      versions: record.versions,
      finish: record.finish as Finish,
      strayImageToken: strays[record.index],
      message: messages[record.index] as Message,
    };
    turns.push(JSON.stringify(turn));
  });
  return `${JSON.stringify(head).slice(0, -1)},"turns":[${turns}]}`;
}
