// Columns as the store has them.
import { arrayTypes, Column, type ColumnName, Columns, type ElementType, type Values } from '../../../proto/columns.js';

/** Numbers as little-endian base64. */
export interface Packed {
  type: ElementType;
  data: string;
}

export interface StoredColumn extends Packed {
  /** As in `Column`, where they are not 0 and empty. */
  start?: number;
  shape?: readonly number[];
  /** Of a ragged column's rows. */
  lengths?: Packed;
}

/** A column that equals another is stored as that one's name. One that is not known is absent. */
export type StoredColumns = Partial<Record<ColumnName, StoredColumn | ColumnName>>;

export const base64Of = ({ buffer, byteOffset, byteLength }: Values | Int32Array) =>
  Buffer.from(buffer, byteOffset, byteLength).toString('base64');

/** Integers take the narrowest type that holds them. */
export function pack(values: Values): Packed {
  if (values instanceof Float32Array) return { type: 'float32', data: base64Of(values) };
  let bits = 0;
  for (let at = 0; at < values.length; at++) bits |= values[at] as number;
  const type = bits >>> 8 === 0 ? 'uint8' : bits >>> 16 === 0 ? 'uint16' : 'uint32';
  return { type, data: base64Of(new arrayTypes[type](values)) };
}

// The copy aligns the bytes.
const unpack = ({ type, data }: Packed) => new arrayTypes[type](new Uint8Array(Buffer.from(data, 'base64')).buffer);

export function storeColumn(column: Column, from = column.start, to = column.end): StoredColumn {
  const { shape, declared } = column;
  return {
    ...pack(column.values(from, to)),
    start: from || undefined,
    shape: declared.width === 'fixed' ? shape : undefined,
    lengths: declared.width === 'ragged' ? pack(Uint32Array.from(column.lengths(from, to))) : undefined,
  };
}

/** A column may be listed under other names than its own. */
export function storeColumns(columns: Iterable<[ColumnName, Column]>): StoredColumns {
  const stored = [...columns].map(([name, column]) => [name, name === column.name ? storeColumn(column) : column.name]);
  return Object.fromEntries(stored);
}

export function loadColumn(name: ColumnName, stored: StoredColumn): Column {
  const column = new Column(name, stored.start, stored.shape);
  column.pushRows(unpack(stored), stored.lengths && unpack(stored.lengths));
  return column;
}

/** Columns that are equal are one object. */
export function loadColumns(stored: StoredColumns): Columns {
  const columns = new Columns();
  const entries = Object.entries(stored) as [ColumnName, StoredColumn | ColumnName][];
  for (const [name, column] of entries) if (typeof column !== 'string') columns.add(loadColumn(name, column));
  for (const [name, other] of entries) if (typeof other === 'string') columns.set(name, columns.get(other) as Column);
  return columns;
}
