// Runs on a text thread. It writes each list of numbers in a session once, so an export has only to repeat these texts.
import type { VersionSpan } from '../../generation/token-record.js';
import { type StoredExchange, turnId } from './session-format.js';
import { parseExchange } from './session-record.js';
import { loadColumns } from './turn-columns.js';

/** What an export has for each position, in its order. */
export const COLUMNS = ['token_ids', 'loss_mask', 'logprobs', 'tempered_logprobs', 'raw_logprobs'] as const;

export type Column = (typeof COLUMNS)[number];

export interface TurnText {
  id: string;
  length: number;
  /** Numbers joined by commas, and which of them each column has. Columns are often equal, and some are not known. */
  runs: string[];
  columns: Partial<Record<Column, number>>;
  versions: VersionSpan[];
  finishReason: string;
  strayImageToken: number | undefined;
  /** Only for a listing: JSON. */
  message?: string;
}

export interface ExchangeText
  extends Pick<StoredExchange, 'placement' | 'createdAt' | 'route' | 'sampling' | 'images'> {
  promptLength: number;
  /** The IDs that the prompt adds, joined by commas. */
  prompt: string;
  turns: TurnText[];
}

const joined = (numbers: number[]) => JSON.stringify(numbers).slice(1, -1);

export function exchangeTexts({ exchanges, messages }: { exchanges: string[]; messages: boolean }): ExchangeText[] {
  return exchanges.map((json) => {
    const { id, placement, createdAt, route, sampling, promptIds, images, turns } = parseExchange(json);
    const texts = turns.map((turn, choice): TurnText => {
      const columns = loadColumns(turn.columns);
      const values = COLUMNS.map((name) => (name === 'token_ids' ? turn.tokenIds : columns.get(name)));
      const distinct = [...new Set(values)].filter((each) => each !== undefined);
      const places = values.map((each, at) => [COLUMNS[at], each && distinct.indexOf(each)]);
      const { role, content, reasoning, toolCalls } = turn.message;
      return {
        id: turnId(id, choice),
        length: turn.tokenIds.length,
        runs: distinct.map((each) => joined(Array.isArray(each) ? each : each.list())),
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
      sampling,
      images,
      promptLength: promptIds.length,
      prompt: joined(promptIds),
      turns: texts,
    };
  });
}
