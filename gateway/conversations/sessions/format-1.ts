// Reads an exchange that was stored in format 1, which had a list of JSON numbers for each column.
import { type Alternatives, Column, type ColumnName, Columns, logprobCells } from '../../../proto/columns.js';
import { columnModes } from '../../generation/settings/logprobs-modes.js';
import { type StoredExchange, type StoredTurn, sessionFormat } from './session-format.js';
import { type StoredColumns, storeColumns } from './turn-columns.js';

interface OldTurn extends Omit<StoredTurn, 'columns'> {
  logprobs: number[];
  /** Absent if they are not known. `same` stands for `logprobs`, and `raw` for `rawLogprobs`. */
  rawLogprobs?: number[] | 'same';
  temperedLogprobs?: number[] | 'same' | 'raw';
  /** Where the policy had no choice. Turns from before release 0.2.0 have neither this nor `temperedLogprobs`. */
  forcedPositions?: number[];
  alternatives: Alternatives[];
}

export interface OldExchange extends Omit<StoredExchange, 'format' | 'scores' | 'turns'> {
  format: 1;
  /** From the prompt's second token on. */
  scores?: { logprob: number; rank: number; top?: Alternatives }[];
  turns: OldTurn[];
}

export function upgradeExchange({ scores, turns, ...exchange }: OldExchange): StoredExchange {
  const scored = new Columns(['ranks', ...namesBeside(scores?.[0]?.top)], 1);
  for (const { logprob, rank, top } of scores ?? []) scored.push({ ...logprobCells(logprob, top), ranks: rank });
  return {
    ...exchange,
    format: sessionFormat,
    scores: scores && storeColumns(scored),
    turns: turns.map((turn) => {
      const { tokenIds, versions, finish, message } = turn;
      return { tokenIds, versions, finish, message, columns: columnsOf(turn, exchange.sampling) };
    }),
  };
}

function namesBeside(top: Alternatives | undefined): ColumnName[] {
  const names: ColumnName[] = top?.tokenIds.length ? ['logprobs', 'top_ids', 'top_logprobs'] : ['logprobs'];
  return top?.givenLogprobs?.length ? [...names, 'given_logprobs'] : names;
}

/** `sampling` is that of the turn's exchange. What the turn does not state is given where those settings prove it. */
function columnsOf(turn: OldTurn, sampling: string): StoredColumns {
  const { tokenIds, logprobs, alternatives } = turn;
  const { temperedLogprobs, forcedPositions } = turn.forcedPositions ? turn : provenColumns(tokenIds, sampling);
  const forced = new Set(forcedPositions);
  const columns = new Columns(['loss_mask', ...namesBeside(alternatives[0])]);
  for (const [at, logprob] of logprobs.entries()) {
    columns.push({ ...logprobCells(logprob, alternatives[at]), loss_mask: Number(!forced.has(at)) });
  }
  const others = { raw_logprobs: turn.rawLogprobs, tempered_logprobs: temperedLogprobs };
  for (const [name, values] of Object.entries(others) as [ColumnName, OldTurn['temperedLogprobs']][]) {
    const same = typeof values === 'string' && columns.get(values === 'raw' ? 'raw_logprobs' : 'logprobs');
    if (same) columns.set(name, same);
    else if (Array.isArray(values)) columns.add(new Column(name)).pushRows(values);
  }
  return storeColumns(columns);
}

function provenColumns(tokenIds: number[], sampling: string): Pick<OldTurn, 'temperedLogprobs' | 'forcedPositions'> {
  const settings = JSON.parse(sampling);
  const { logprobs, tempered } = columnModes(settings, settings.structured_outputs);
  const forced = new Set(settings.allowed_token_ids).size === 1 ? Infinity : (settings.forced_token_ids?.length ?? 0);
  return {
    temperedLogprobs: tempered === logprobs ? 'same' : tempered === 'raw' ? 'raw' : undefined,
    forcedPositions: [...tokenIds.slice(0, forced).keys()],
  };
}
