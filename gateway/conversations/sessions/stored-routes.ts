// Routed experts in a session. Each position's row is stored once, as it was first computed: an exchange has those of
// its prompt that no earlier turn has, and a turn has the rest.
import { Column, type Values } from '../../../proto/columns.js';
import type { TokenRecord } from '../../generation/token-record.js';
import { loadColumn, type StoredColumn, storeColumn } from './turn-columns.js';

/** Rows from `start` up to `end`, as plain data that can pass between threads. */
export interface Rows {
  start: number;
  end: number;
  shape: readonly number[];
  values: Values;
  /** Whether any expert's number is above 255. */
  wide: boolean;
}

const routesOf = ({ columns }: TokenRecord) => columns.get('routed_experts');

/** Where the routed experts of a turn and of all before it end. `stored` is where those of its parent end. */
export const routesEnd = (record: TokenRecord, stored = 0) => Math.max(routesOf(record)?.end ?? 0, stored);

/** What one request adds to the rows that the session has up to `stored`. */
export class NewRoutes {
  private readonly shared: Column | undefined;
  private readonly sharedEnd: number;

  constructor(
    records: TokenRecord[],
    private readonly stored: number,
  ) {
    const first = records.find(({ ids }) => ids.length > 0) ?? (records[0] as TokenRecord);
    this.shared = routesOf(first);
    this.sharedEnd = Math.min(routesEnd(first, stored), first.prompt.ids.length);
  }

  ofPrompt(): StoredColumn | undefined {
    return this.shared && storeColumn(this.shared, this.stored, this.sharedEnd);
  }

  /** A choice that computed some of the prompt otherwise, as under newer weights, keeps its own rows from there on. */
  ofTurn(record: TokenRecord): StoredColumn | undefined {
    const { shared, stored } = this;
    const own = routesOf(record);
    if (!own || !shared) return undefined;
    const end = routesEnd(record, stored);
    const ours = own.values(stored, Math.min(end, this.sharedEnd));
    const theirs = shared.values(stored);
    let equal = own === shared ? ours.length : 0;
    while (equal < ours.length && ours[equal] === theirs[equal]) equal++;
    return storeColumn(own, stored + Math.floor(equal / own.width), end);
  }
}

export function loadRows(stored: StoredColumn | string | undefined): Rows | undefined {
  if (typeof stored !== 'object') return undefined;
  const column = loadColumn('routed_experts', stored);
  return {
    start: column.start,
    end: column.end,
    shape: column.shape,
    values: column.values(),
    wide: stored.type !== 'uint8',
  };
}

/** The rows of a line of turns from position 0, in pieces. Each turn comes with the rows of its exchange's prompt. */
export function joinRows(path: { prompt: Rows | undefined; turn: Rows | undefined }[]) {
  const parts: Values[] = [];
  let last: Rows | undefined;
  let wide = false;
  for (const { prompt, turn } of path) {
    if (!prompt || !turn) continue;
    const width = prompt.shape.reduce((product, size) => product * size);
    parts.push(prompt.values.subarray(0, (turn.start - prompt.start) * width), turn.values);
    last = turn;
    wide ||= prompt.wide || turn.wide;
  }
  return last && { parts, wide, end: last.end, shape: last.shape };
}

export function columnOf({ parts, shape }: NonNullable<ReturnType<typeof joinRows>>): Column {
  const column = new Column('routed_experts', 0, shape);
  for (const part of parts) column.pushRows(part);
  return column;
}
