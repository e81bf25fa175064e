// Runs on a text thread. It writes each list of numbers in a session once, so an export has only to repeat these texts.
import type { Columns } from '../../../proto/columns.js';
import type { VersionSpan } from '../../generation/token-record.js';
import { type StoredExchange, turnId } from './session-format.js';
import { parseExchange } from './session-record.js';
import { loadRows, type Rows } from './stored-routes.js';
import { loadColumns } from './turn-columns.js';

/** What an export has for each position, in its order. */
export const COLUMNS = ['token_ids', 'loss_mask', 'logprobs', 'tempered_logprobs', 'raw_logprobs'] as const;

/** These are large, and only trajectories have them. */
const FOR_TRAINING = ['sampling_mask', 'sampling_logprobs', 'top_ids', 'top_logprobs'] as const;

export type Column = (typeof COLUMNS | typeof FOR_TRAINING)[number];

export interface TurnText {
  id: string;
  length: number;
  routes: Rows | undefined;
  /** Numbers or lists joined by commas, and which of them each column has. Columns are often equal, and some are not known. */
  runs: string[];
  columns: Partial<Record<Column, number>>;
  versions: VersionSpan[];
  finishReason: string;
  strayImageToken: number | undefined;
  /** Only for a listing: JSON. */
  message?: string;
}

export interface ExchangeText
  extends Pick<StoredExchange, 'placement' | 'createdAt' | 'route' | 'model' | 'sampling' | 'images'> {
  promptLength: number;
  /** The IDs that the prompt adds, joined by commas. */
  prompt: string;
  routes: Rows | undefined;
  turns: TurnText[];
}

const joined = (numbers: number[]) => JSON.stringify(numbers).slice(1, -1);

/** A token that the policy had no choice in has an empty sampling mask. */
function textOf(column: NonNullable<ReturnType<Columns['get']>>, columns: Columns): string {
  if (column.declared.width === 'one') return joined(column.list());
  const chosen = column.name === 'sampling_mask' ? columns.get('loss_mask') : undefined;
  return Array.from({ length: column.end }, (_, at) =>
    chosen?.at(at) === 0 ? '[]' : `[${column.row(at).join()}]`,
  ).join();
}

export function exchangeTexts({ exchanges, messages }: { exchanges: string[]; messages: boolean }): ExchangeText[] {
  const names: readonly Column[] = messages ? COLUMNS : [...COLUMNS, ...FOR_TRAINING];
  const rowsOf = messages ? () => undefined : loadRows;
  return exchanges.map((json) => {
    const { id, placement, createdAt, route, model, sampling, promptIds, images, routes, turns } = parseExchange(json);
    const texts = turns.map((turn, choice): TurnText => {
      const { routed_experts, ...outputs } = turn.columns;
      const columns = loadColumns(outputs);
      const values = names.map((name) => (name === 'token_ids' ? turn.tokenIds : columns.get(name)));
      const distinct = [...new Set(values)].filter((each) => each !== undefined);
      const places = values.map((each, at) => [names[at], each && distinct.indexOf(each)]);
      const { role, content, reasoning, toolCalls } = turn.message;
      return {
        id: turnId(id, choice),
        length: turn.tokenIds.length,
        runs: distinct.map((each) => (Array.isArray(each) ? joined(each) : textOf(each, columns))),
        routes: rowsOf(routed_experts),
        columns: Object.fromEntries(places),
        versions: turn.versions,
        finishReason: turn.finish.reason,
        strayImageToken: turn.strayImageToken,
        message: messages ? JSON.stringify({ role, content, reasoning, tool_calls: toolCalls }) : undefined,
      };
    });
    return {
      placement,
      createdAt,
      route,
      model,
      sampling,
      images,
      promptLength: promptIds.length,
      prompt: joined(promptIds),
      routes: rowsOf(routes),
      turns: texts,
    };
  });
}
