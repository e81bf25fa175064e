// A column is a named value for each position of a sequence. Each is declared here, and nowhere else: the engine's
// reports, gRPC, the token record and the store carry any column as a typed array.
import type { v1 } from './contract.js';

export const arrayTypes = { uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, float32: Float32Array };

export type ElementType = keyof typeof arrayTypes;
export type Values = InstanceType<(typeof arrayTypes)[ElementType]>;

export interface Declaration {
  type: ElementType;
  /** A position has one value, a row of a shape that the model decides, or a row of any length. */
  width: 'one' | 'fixed' | 'ragged';
  /**
   * An output column describes a token that was sampled or scored. An input column describes what the model did when it
   * read a token. Its positions run through the prompt and the output, and end before the last token.
   */
  positions: 'output' | 'input';
  /** A worker may leave it out, and the sequence is then without it. */
  optional?: true;
}

const declarations = {
  /** Of `Sampling.logprobs_mode`. In a prompt's scores, the model's own. */
  logprobs: { type: 'float32', width: 'one', positions: 'output' },
  raw_logprobs: { type: 'float32', width: 'one', positions: 'output', optional: true },
  tempered_logprobs: { type: 'float32', width: 'one', positions: 'output', optional: true },
  /** 0 where the request forced the token, or masks left no other. */
  loss_mask: { type: 'uint8', width: 'one', positions: 'output' },
  /** In a prompt's scores: 1 for the most likely token, or 0 if the rank is not known. */
  ranks: { type: 'uint32', width: 'one', positions: 'output' },
  /** Best first. Masked tokens are left out, so there may be fewer than were asked for. */
  top_ids: { type: 'uint32', width: 'ragged', positions: 'output' },
  top_logprobs: { type: 'float32', width: 'ragged', positions: 'output' },
  /** One for each of `Sampling.given_token_ids`, or of the position's candidates. */
  given_logprobs: { type: 'float32', width: 'ragged', positions: 'output' },
  /** The tokens that this one was drawn among, after masks and filters. The next two need it. */
  sampling_mask: { type: 'uint32', width: 'ragged', positions: 'output' },
  /** Renormalised over the mask: the token's own logprob, and that of each token in the mask. */
  sampling_logprobs: { type: 'float32', width: 'one', positions: 'output' },
  sampling_mask_logprobs: { type: 'float32', width: 'ragged', positions: 'output' },
  /** For each layer, the experts that the token went to. The shape is that of `DescribeResponse.routing`. */
  routed_experts: { type: 'uint16', width: 'fixed', positions: 'input' },
} satisfies Record<string, Declaration>;

export type ColumnName = keyof typeof declarations;

export const COLUMNS: Record<ColumnName, Declaration> = declarations;

export const isColumnName = (name: string): name is ColumnName => Object.hasOwn(COLUMNS, name);

/** One position's values. */
export type Cell = number | ArrayLike<number>;
export type Cells = Partial<Record<ColumnName, Cell>>;

type Asking = Pick<
  v1.Sampling.$Properties,
  'logprobs' | 'promptLogprobs' | 'givenTokenIds' | 'candidateWidth' | 'columns'
>;

export const wants = ({ columns }: Asking, name: ColumnName) => columns?.includes(name) ?? false;

function withLists(count: number | null | undefined, { givenTokenIds, candidateWidth }: Asking): ColumnName[] {
  const names: ColumnName[] = count ? ['logprobs', 'top_ids', 'top_logprobs'] : ['logprobs'];
  return givenTokenIds?.length || candidateWidth ? [...names, 'given_logprobs'] : names;
}

/** What comes with each output token. */
export function outputColumns(sampling: Asking): ColumnName[] {
  const named = (sampling.columns ?? []).filter(isColumnName).filter((name) => COLUMNS[name].positions === 'output');
  return typeof sampling.logprobs === 'number' ? [...withLists(sampling.logprobs, sampling), ...named] : named;
}

/** What comes with each scored prompt token. */
export const scoreColumns = (sampling: Asking): ColumnName[] => [
  'ranks',
  ...withLists(sampling.promptLogprobs, sampling),
];

/** The tokens whose logprobs come with the score of the prompt's token at this position. */
export function givenAt({ promptIds, sampling }: v1.Submission, position: number): number[] {
  const { candidateIds, candidateWidth, givenTokenIds } = sampling;
  const start = candidateIds.length - (promptIds.length - position) * candidateWidth;
  return candidateWidth > 0 ? candidateIds.slice(start, start + candidateWidth) : givenTokenIds;
}

/** What comes beside one logprob: the best tokens, and the logprobs of the request's given tokens. */
export interface Alternatives {
  tokenIds: number[];
  logprobs: number[];
  givenLogprobs?: number[];
}

export const logprobCells = (logprobs: number | undefined, top?: Alternatives): Cells => ({
  logprobs,
  top_ids: top?.tokenIds,
  top_logprobs: top?.logprobs,
  given_logprobs: top?.givenLogprobs,
});

const noValues = new Uint8Array();

/** The rows of one column, from position `start` up to `end`. */
export class Column {
  readonly declared: Declaration;
  /** How many values a row has, unless the column is ragged. */
  readonly width: number;
  end: number;
  private data: Values = noValues;
  private bytes = noValues;
  /** Where each row of a ragged column starts in the data, and then where the last one ends. */
  private readonly offsets: number[] | undefined;

  /** `shape` is that of one row, for a column of fixed width. */
  constructor(
    readonly name: ColumnName,
    readonly start = 0,
    readonly shape: readonly number[] = [],
  ) {
    this.declared = COLUMNS[name];
    this.end = start;
    this.width = shape.reduce((product, size) => product * size, 1);
    this.offsets = this.declared.width === 'ragged' ? [0] : undefined;
  }

  /** How many values all rows have. */
  get size(): number {
    return this.offset(this.end);
  }

  /** For a column of width one. */
  at(position: number): number | undefined {
    return position >= this.start && position < this.end ? this.data[position - this.start] : undefined;
  }

  row(position: number): Values {
    return this.values(position, position + 1);
  }

  /** The rows end to end, as a view that is good until the column changes. */
  values(from = this.start, to = this.end): Values {
    return this.data.subarray(this.offset(from), this.offset(to));
  }

  /** The same as a list. */
  list(from = this.start, to = this.end): number[] {
    const list: number[] = [];
    for (let at = this.offset(from), end = this.offset(to); at < end; at++) list.push(this.data[at] as number);
    return list;
  }

  lengths(from = this.start, to = this.end): number[] {
    const lengths: number[] = [];
    for (let position = from; position < to; position++)
      lengths.push(this.offset(position + 1) - this.offset(position));
    return lengths;
  }

  push(cell: Cell): void {
    const { size } = this;
    const count = typeof cell === 'number' ? 1 : cell.length;
    this.extend(count, [count]);
    if (typeof cell === 'number') this.data[size] = cell;
    else this.data.set(cell, size);
  }

  /** Adds rows that lie end to end. Only a ragged column needs their `lengths`. */
  pushRows(values: ArrayLike<number>, lengths: Iterable<number> = []): void {
    const { size } = this;
    this.extend(values.length, lengths);
    this.data.set(values, size);
  }

  /** Adds the rows of a message, which must start where the column ends. */
  receive({ start, values, lengths }: v1.Column.$Properties): void {
    if ((start ?? 0) !== this.end)
      throw new Error(`A worker sent ${this.name} from ${start}, and not from ${this.end}`);
    const { BYTES_PER_ELEMENT } = arrayTypes[this.declared.type];
    const { size } = this;
    this.extend((values ?? noValues).length / BYTES_PER_ELEMENT, lengths ?? []);
    this.bytes.set(values ?? noValues, size * BYTES_PER_ELEMENT);
  }

  toMessage(from = this.start, to = this.end): v1.Column.$Properties {
    const { BYTES_PER_ELEMENT } = arrayTypes[this.declared.type];
    const values = this.bytes.subarray(this.offset(from) * BYTES_PER_ELEMENT, this.offset(to) * BYTES_PER_ELEMENT);
    return { name: this.name, start: from, values, lengths: this.offsets && this.lengths(from, to) };
  }

  /** Drops the rows from this position on. */
  truncate(end: number): void {
    if (end >= this.end) return;
    this.end = Math.max(end, this.start);
    if (this.offsets) this.offsets.length = this.end - this.start + 1;
  }

  /** Where a position's row starts in the data. One that lies outside counts as the nearer end. */
  private offset(position: number): number {
    const rows = Math.max(Math.min(position, this.end) - this.start, 0);
    return this.offsets ? (this.offsets[rows] as number) : rows * this.width;
  }

  /** Counts in rows of `count` values in all, and makes room for them. */
  private extend(count: number, lengths: Iterable<number>): void {
    const { offsets, size } = this;
    if (offsets) for (const length of lengths) offsets.push((offsets.at(-1) as number) + length);
    this.end = offsets ? this.start + offsets.length - 1 : this.end + Math.floor(count / this.width);
    if (this.size !== size + count) throw new Error(`${count} values are no whole rows of ${this.name}`);
    if (size + count <= this.data.length) return;
    const data = new arrayTypes[this.declared.type](Math.max(size + count, Math.ceil(1.5 * size) + 16));
    data.set(this.data);
    this.data = data;
    this.bytes = new Uint8Array(data.buffer);
  }
}

/** Some columns of one sequence. */
export class Columns extends Map<ColumnName, Column> {
  constructor(names: Iterable<ColumnName> = [], start = 0) {
    super();
    for (const name of names) this.add(new Column(name, start));
  }

  add(column: Column): Column {
    this.set(column.name, column);
    return column;
  }

  /** Adds a position to each output column. One that is optional and has no cell is given up. */
  push(cells: Cells): this {
    for (const column of this.values()) {
      const { name, declared } = column;
      const cell = cells[name];
      if (cell !== undefined) column.push(cell);
      else if (declared.optional) this.delete(name);
      else if (declared.positions === 'output') throw new Error(`A token has no ${name}`);
    }
    return this;
  }

  alternatives(position: number): Alternatives | undefined {
    const row = (name: ColumnName) => this.get(name)?.list(position, position + 1);
    const tokenIds = row('top_ids');
    const givenLogprobs = row('given_logprobs');
    if (!tokenIds && !givenLogprobs) return undefined;
    return { tokenIds: tokenIds ?? [], logprobs: row('top_logprobs') ?? [], givenLogprobs };
  }

  toMessages(): v1.Column.$Properties[] {
    const messages: v1.Column.$Properties[] = [];
    for (const column of this.values()) if (column.end > column.start) messages.push(column.toMessage());
    return messages;
  }
}
