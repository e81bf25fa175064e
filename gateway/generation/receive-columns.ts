import type { Column, ColumnName, Columns } from '../../proto/columns.js';
import type { v1 } from '../../proto/contract.js';

/** JSON has no infinity, so a token that could not have been drawn gets OpenAI's stand-in. */
const IMPOSSIBLE = -9999;

/** Adds a worker's rows to the columns that were asked for, and ignores any others. */
export function receiveColumns(columns: Columns, messages: v1.Column.$Properties[]): void {
  for (const message of messages) {
    const column = columns.get(message.name as ColumnName);
    if (!column) continue;
    const { end } = column;
    column.receive(message);
    if (column.declared.type === 'float32') makeFinite(column, end);
  }
}

function makeFinite(column: Column, from: number): void {
  const values = column.values(from);
  for (let at = 0; at < values.length; at++) {
    if (Number.isNaN(values[at])) throw new Error('A worker sent NaN as a logprob');
    if (!Number.isFinite(values[at])) values[at] = IMPOSSIBLE;
  }
}

/** Ends a column at this position. If it is too short for that, it is given up, or else the request fails. */
export function settleColumn(columns: Columns, column: Column, end: number): void {
  column.truncate(end);
  if (column.end >= end) return;
  if (column.declared.optional) columns.delete(column.name);
  else throw new Error(`A worker sent ${end} tokens with ${column.end} ${column.name}`);
}
