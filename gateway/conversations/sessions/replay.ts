// A retry of a request whose turn is stored gets that turn again, not a second sample.
import type { Column } from '../../../proto/columns.js';
import { v1 } from '../../../proto/contract.js';
import type { Model } from '../../generation/model.js';
import { finishReasons } from '../../generation/token-record.js';
import { ApiError, invalid } from '../../ground/errors.js';
import type { Choice, JobRunner } from '../../resources/pool/job.js';
import type { Store } from '../../resources/store/store.js';
import { outlastOutage } from './running-request.js';
import type { StoredExchange, StoredTurn } from './session-format.js';
import { readWithPrompt } from './session-record.js';
import { loadColumns } from './turn-columns.js';

export interface RetryMarks {
  /** A digest of the route and the body. */
  body: string;
  idempotencyKey: string | undefined;
  /** The official SDKs count their retries in a header. */
  retried: boolean;
}

export async function findReplay(store: Store, key: string, { body, idempotencyKey, retried }: RetryMarks) {
  const lists = [`body:${body}`, `key:${idempotencyKey}`, `undelivered:${body}`];
  const [sameBody = [], sameKey = [], undelivered = []] = await store.read(key, lists);
  const id = idempotencyKey ? sameKey[0] : retried ? await claim(store, key, body, undelivered) : undefined;
  if (id === undefined) return undefined;
  if (!sameBody.includes(id)) throw invalid('Idempotency-Key', 'was used before in this session, for another request');

  const { exchange, promptIds, routes } = await readWithPrompt(store, key, id);
  return { replay: exchange, replayRoutes: routes, placement: exchange.placement, promptIds };
}

/** The stored IDs would be read with another tokenizer, or pass for those of other weights. */
export function expectSameSampler({ lineage = '' }: StoredExchange, model: Model): void {
  if (lineage === model.lineage) return;
  throw new ApiError('conflict', "This request was answered before by another model than the session's present one");
}

/** The fields under which a stored exchange is played again. Its tokens have met their guard already. */
export const fieldsOfReplay = ({ seed }: StoredExchange) => ({
  seed: BigInt(seed),
  weight_version: undefined,
  min_weight_version: undefined,
});

const noteOn = (id: string) => ({ requires: `exchange:${id}`, note: true, admitted: true });

/** A group sends one body many times, so each lost reply goes to one retry, and any other is a new sample. */
async function claim(store: Store, key: string, body: string, undelivered: string[]): Promise<string | undefined> {
  for (const [at, id] of undelivered.entries()) {
    const list = `claimed:${body}:${at}`;
    if (await store.append(key, new Map([[list, id]]), { ...noteOn(id), unless: list })) return id;
  }
  return undefined;
}

/** Notes that an exchange, if it is stored, has not reached its client. Until that is done, a retry is a new sample. */
export function markUndelivered(store: Store, key: string, { body, idempotencyKey }: RetryMarks, id: string): void {
  if (idempotencyKey) return;
  void outlastOutage(() => store.append(key, new Map([[`undelivered:${body}`, id]]), noteOn(id)));
}

/** Stands in for the pool, so that the reply is built by the same code as the first time. */
export function replayRunner(exchange: StoredExchange, routesOf?: (choice: number) => Column | undefined): JobRunner {
  return {
    run(job) {
      queueMicrotask(() => {
        job.accepted();
        for (const choice of job.choices) {
          const { choiceIndex, inputRowsFrom } = choice;
          const routes = inputRowsFrom === undefined ? undefined : routesOf?.(choiceIndex)?.toMessage(inputRowsFrom);
          play(exchange, exchange.turns[choiceIndex] as StoredTurn, choice, routes);
        }
      });
      return () => {};
    },
  };
}

function play(
  { cachedTokens, scores }: StoredExchange,
  turn: StoredTurn,
  choice: Choice,
  routes?: v1.Column.$Properties,
): void {
  const promptScores = scores && { start: 1, columns: loadColumns(scores).toMessages() };
  const columns = [...loadColumns(turn.columns)].filter(([, { declared }]) => declared.positions === 'output');
  for (const { version, base_version, context_version, base_context_version, start, end } of turn.versions) {
    const update = new v1.SequenceUpdate({
      start,
      adapterVersion: version,
      adapterContextVersion: context_version,
      contextVersion: base_version === undefined ? context_version : base_context_version,
      cachedTokens,
      promptScores,
      tokenIds: turn.tokenIds.slice(start, end),
      columns: [
        ...columns.map(([name, column]) => ({ ...column.toMessage(start, end), name })),
        ...(routes && start === 0 ? [routes] : []),
      ],
      finishReason: end === turn.tokenIds.length ? finishReasons[turn.finish.reason] : undefined,
    });
    choice.update(update, base_version ?? version);
  }
}
