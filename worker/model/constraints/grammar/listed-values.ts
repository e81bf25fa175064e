// Schemas that allow few enough values to list them.
import { stringifyExact } from './exact-json.js';
import { matcherOf } from './regex-language.js';
import { hasType, isObject, KEYWORDS_OF, merge, readSchema, refuseKeyword, type Schema } from './schema-keywords.js';

const MOST_LISTED = 1000;

/** The JSON texts of the values that a schema allows. Undefined if they are too many, or it cannot tell. */
export function listValues(schema: Schema, root: unknown): string[] | undefined {
  const { anyOf, ...rest } = schema;
  if (anyOf) {
    const lists = anyOf.map((source) => listValues(merge(rest, readSchema(source, root)), root));
    return lists.every((list) => list !== undefined) ? [...new Set(lists.flat())] : undefined;
  }
  const candidates = schema.oneOf ? undefined : (schema.enum ?? candidatesOf(schema));
  return candidates && [...new Set(candidates.filter((value) => allows(schema, value)).map(stringifyExact))];
}

function candidatesOf({ type, multipleOf = 1, ...bounds }: Schema): unknown[] | undefined {
  const lists = [type ?? 'number'].flat().map((name): unknown[] | undefined => {
    if (name === 'null' || name === 'boolean') return name === 'null' ? [null] : [true, false];
    if (name !== 'integer' || !Number.isInteger(multipleOf)) return undefined;
    const low = Math.max(Number(bounds.minimum ?? -Infinity), Number(bounds.exclusiveMinimum ?? -Infinity));
    const high = Math.min(Number(bounds.maximum ?? Infinity), Number(bounds.exclusiveMaximum ?? Infinity));
    const first = Math.ceil(low / multipleOf);
    const last = Math.floor(high / multipleOf);
    if (!(last - first < MOST_LISTED && Math.max(-low, high) <= Number.MAX_SAFE_INTEGER)) return undefined;
    return Array.from({ length: Math.max(last - first + 1, 0) }, (_, at) => (first + at) * multipleOf);
  });
  return lists.every((list) => list !== undefined) ? lists.flat() : undefined;
}

function allows(schema: Schema, value: unknown): boolean {
  if (!hasType(schema, value)) return false;
  if (typeof value === 'string') {
    const { minLength = 0, maxLength = Infinity, patterns = [] } = schema;
    const { length } = [...value];
    return length >= minLength && length <= maxLength && patterns.every((pattern) => matcherOf(pattern)(value));
  }
  if (typeof value === 'number' || typeof value === 'bigint') {
    const {
      minimum = -Infinity,
      maximum = Infinity,
      exclusiveMinimum = -Infinity,
      exclusiveMaximum = Infinity,
      multipleOf,
    } = schema;
    const within = value >= minimum && value <= maximum && value > exclusiveMinimum && value < exclusiveMaximum;
    return within && (!multipleOf || Number.isInteger(Number(value) / multipleOf));
  }
  const keywords = KEYWORDS_OF[Array.isArray(value) ? 'array' : isObject(value) ? 'object' : 'null'];
  const other = keywords?.find((keyword) => keyword in schema);
  return other ? refuseKeyword(other, 'is not supported beside enum or const') : true;
}
