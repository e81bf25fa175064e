// The JSON of a session's turns or trajectories, in pieces. It can be thousands of times the size of the record, since
// leaves repeat what they share.
import { packedArray } from '../../ground/json/packed-arrays.js';
import { jsonPieces, LazyList, RawJson } from '../../ground/json/stringify.js';
import { joinRows } from './stored-routes.js';
import type { Summary } from './summary.js';
import { COLUMNS, type Column, type ExchangeText, type TurnText } from './turn-texts.js';

interface Turn extends TurnText {
  exchange: ExchangeText;
}

const turnsOf = (exchanges: ExchangeText[]): Turn[] =>
  exchanges.flatMap((exchange) => exchange.turns.map((turn) => ({ ...turn, exchange })));

const runOf = ({ runs, columns }: Turn, name: Column) => runs[columns[name] ?? -1];

const repeated = (item: string, count: number) => `${item},`.repeat(count).slice(0, -1);

/** One list of all the numbers in these runs. */
const listOf = (runs: string[]) => new LazyList(runs.filter(Boolean), (run) => new RawJson(run));

export function listTurns(summary: object, exchanges: ExchangeText[]): Iterable<string> {
  const turns = new LazyList(turnsOf(exchanges), (turn) => {
    const { placement, createdAt, route, model = null, prompt, images, sampling } = turn.exchange;
    const known = COLUMNS.filter((name) => runOf(turn, name) !== undefined);
    return {
      id: turn.id,
      ...placement,
      loose: placement.loose ?? false,
      created_at: createdAt,
      route,
      model,
      prompt_token_ids: listOf([prompt]),
      images,
      ...Object.fromEntries(known.map((name) => [name, listOf([runOf(turn, name) as string])])),
      weight_versions: turn.versions,
      finish_reason: turn.finishReason,
      sampling: new RawJson(sampling),
      message: new RawJson(turn.message as string),
    };
  });
  return jsonPieces({ ...summary, turns });
}

/** One trajectory for each leaf. A turn is trained on in the first one that passes through it. */
export function listTrajectories(summary: Summary, exchanges: ExchangeText[]): Iterable<string> {
  const turns = turnsOf(exchanges);
  const byId = new Map<string | null, Turn>(turns.map((turn) => [turn.id, turn]));
  const parents = new Set(exchanges.map(({ placement }) => placement.parent));
  const untrained = new Set(summary.untrained_turns);
  const claimed = new Set(turns.filter(({ id }) => untrained.has(id)));
  const marksOf = (id: string) => ({ reward: summary.turn_rewards?.[id], untrained: untrained.has(id) || undefined });
  const leaves = turns.filter((turn) => !parents.has(turn.id));
  const trajectories = new LazyList(leaves, (leaf) => {
    const path: Turn[] = [];
    for (let turn: Turn | undefined = leaf; turn; turn = byId.get(turn.exchange.placement.parent)) path.push(turn);
    const trajectory = flatten(path.reverse(), claimed, marksOf);
    for (const turn of path) claimed.add(turn);
    return trajectory;
  });
  return jsonPieces({ ...summary, trajectories });
}

/**
 * A row for every position but the last. A last turn that was aborted before the model read its prompt has none. No
 * trained token depends on those positions, and they get each layer's first experts.
 */
function routedExperts(path: Turn[], sampledEnd: number, length: number) {
  const rows = joinRows(path.map(({ exchange, routes }) => ({ prompt: exchange.routes, turn: routes })));
  if (!rows || rows.end < sampledEnd - 1) return undefined;
  const [layers = 0, perToken = 0] = rows.shape;
  const unread = new Uint16Array((length - 1 - rows.end) * layers * perToken).map((_, at) => at % perToken);
  return packedArray([...rows.parts, unread], [length - 1, layers, perToken], rows.wide ? 'uint16' : 'uint8');
}

/** `claimed` are the turns that carry no loss here. */
function flatten(path: Turn[], claimed: Set<Turn>, marksOf: (id: string) => object) {
  let length = 0;
  const placed = path.map((turn) => {
    const start = length + turn.exchange.promptLength;
    length = start + turn.length;
    return { turn, start, end: length };
  });
  /** `blank` stands for a position that has no value. A column is absent unless every turn has it. */
  const column = (name: Column, blank = '0') => {
    if (path.some((turn) => runOf(turn, name) === undefined)) return undefined;
    const untrained = (turn: Turn) => (name === 'loss_mask' || name === 'sampling_mask') && claimed.has(turn);
    const runs = path.flatMap((turn) => [
      name === 'token_ids' ? turn.exchange.prompt : repeated(blank, turn.exchange.promptLength),
      untrained(turn) ? repeated(blank, turn.length) : (runOf(turn, name) as string),
    ]);
    return listOf(runs);
  };
  const topIds = column('top_ids', '[]');
  const sampledEnd = placed.findLast(({ turn }) => turn.length > 0)?.end ?? 0;
  const images = placed.flatMap(({ turn: { exchange }, start }) => {
    const offset = start - exchange.promptLength;
    return (exchange.images ?? []).map((image) => ({ ...image, start: offset + image.start, end: offset + image.end }));
  });
  const [stray] = placed.flatMap(({ turn, start }) =>
    turn.strayImageToken === undefined ? [] : start + turn.strayImageToken,
  );
  return {
    ...Object.fromEntries(COLUMNS.map((name) => [name, column(name)])),
    sampling_mask: column('sampling_mask', '[]'),
    sampling_logprobs: column('sampling_logprobs'),
    top_logprobs: topIds && { ids: topIds, logprobs: column('top_logprobs', '[]') },
    routed_experts: routedExperts(path, sampledEnd, length),
    images: images.length > 0 ? images : undefined,
    stray_image_token: stray,
    weight_versions: placed.flatMap(({ turn, start }) =>
      turn.versions.map((span) => ({ ...span, start: start + span.start, end: start + span.end })),
    ),
    turns: new LazyList(placed, ({ turn: { id, finishReason, exchange }, start, end }) => {
      const { match, ambiguous, loose = false } = exchange.placement;
      return {
        id,
        start,
        end,
        model: exchange.model ?? null,
        finish_reason: finishReason,
        match,
        ambiguous,
        loose,
        ...marksOf(id),
        sampling: new RawJson(exchange.sampling),
      };
    }),
  };
}
