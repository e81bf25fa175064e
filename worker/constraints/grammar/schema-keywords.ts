import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { Refusal } from '../../refusal.js';
import { orderedObject } from './exact-json.js';

const count = z.int().min(0);
const bound = z.union([z.number(), z.bigint()]);
const subschemas = z.array(z.unknown());
const typeName = z.enum(['null', 'boolean', 'integer', 'number', 'string', 'array', 'object']);

/** The keywords that are enforced. Parsing drops all others, which are annotations unless they are in UNENFORCED. */
const keywords = z
  .object({
    $ref: z.string(),
    allOf: subschemas.min(1),
    anyOf: subschemas.min(1),
    oneOf: subschemas.min(1),
    const: z.unknown(),
    enum: z.array(z.unknown()),
    type: z.union([typeName, z.array(typeName).min(1)]),
    minimum: bound,
    maximum: bound,
    exclusiveMinimum: bound,
    exclusiveMaximum: bound,
    minLength: count,
    maxLength: count,
    pattern: z.string(),
    format: z.string(),
    prefixItems: subschemas,
    items: z.unknown(),
    additionalItems: z.unknown(),
    minItems: count,
    maxItems: count,
    properties: z.custom<Record<string, unknown>>((value) => isObject(value)),
    required: z.array(z.string()),
    additionalProperties: z.unknown(),
    propertyNames: z.unknown(),
  })
  .partial();

export type Schema = z.infer<typeof keywords>;
export type TypeName = z.infer<typeof typeName>;

/** Keywords that no grammar of a practical size enforces, each with the value, if any, at which it asks nothing. */
const UNENFORCED: Record<string, unknown> = {
  uniqueItems: false,
  minProperties: 0,
  unevaluatedItems: true,
  unevaluatedProperties: true,
  ...Object.fromEntries(
    'not if contains multipleOf maxProperties patternProperties dependencies dependentRequired dependentSchemas $dynamicRef $recursiveRef'
      .split(' ')
      .map((keyword) => [keyword, undefined]),
  ),
};

/** The keywords that constrain each type. */
export const KEYWORDS_OF: Partial<Record<TypeName, (keyof Schema)[]>> = {
  object: ['properties', 'required', 'additionalProperties', 'propertyNames'],
  array: ['items', 'prefixItems', 'minItems', 'maxItems'],
  string: ['pattern', 'format', 'minLength', 'maxLength'],
  number: ['minimum', 'maximum', 'exclusiveMinimum', 'exclusiveMaximum'],
};

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

export function refuseKeyword(keyword: string, reason: string): never {
  throw new Refusal(`the schema's "${keyword}" ${reason}`);
}

/** One level of a schema, with `$ref` and `allOf` merged in, `const` as `enum`, and tuples in the newer spelling. */
export function readSchema(source: unknown, root: unknown): Schema {
  if (source === true) return {};
  if (source === false) return { enum: [] };
  if (!isObject(source)) throw new Refusal('a schema must be an object or a boolean');
  for (const [keyword, harmless] of Object.entries(UNENFORCED)) {
    if (keyword in source && source[keyword] !== harmless) refuseKeyword(keyword, 'is not supported');
  }
  const parsed = keywords.safeParse(source);
  if (!parsed.success) refuseKeyword(String(parsed.error.issues[0]?.path[0]), 'has a value that is not valid');

  const { $ref, allOf = [], const: constant, additionalItems, ...own } = parsed.data;
  const schema = Array.isArray(own.items) ? { ...own, prefixItems: own.items, items: additionalItems } : own;
  const parts = [...allOf];
  if ($ref !== undefined) parts.push(resolve($ref, root));
  if (constant !== undefined) parts.push({ enum: [constant] });
  return parts.map((part) => readSchema(part, root)).reduce(merge, schema);
}

function resolve(reference: string, root: unknown): unknown {
  if (!/^#(\/|$)/.test(reference)) refuseKeyword('$ref', 'must point into the same schema, as "#/$defs/Name" does');
  let target = root;
  for (const part of reference.split('/').slice(1)) {
    const key = decodeURIComponent(part).replaceAll('~1', '/').replaceAll('~0', '~');
    if (!Object.hasOwn(Object(target), key)) refuseKeyword('$ref', `points to nothing at ${reference}`);
    target = (target as Record<string, unknown>)[key];
  }
  return target;
}

/** A schema that asks what both ask. Refuses where that is more than putting their keywords together. */
export function merge(a: Schema, b: Schema): Schema {
  const clash = (keyword: string) => refuseKeyword(keyword, 'cannot be combined with another by allOf, anyOf or $ref');
  // These two keywords apply to whatever their own schema's other keyword does not name.
  for (const [closed, other] of [
    [a, b],
    [b, a],
  ] as const) {
    const added = Object.keys(other.properties ?? {}).some((name) => !Object.hasOwn(closed.properties ?? {}, name));
    if (added && (closed.additionalProperties ?? true) !== true) clash('additionalProperties');
    if (other.prefixItems && closed.items !== undefined) clash('items');
  }
  const merged = { ...a, ...b };
  for (const keyword of Object.keys(a) as (keyof Schema)[]) {
    if (!(keyword in b) || isDeepStrictEqual(a[keyword], b[keyword])) continue;
    if (keyword === 'required') merged.required = [...new Set([...(a.required ?? []), ...(b.required ?? [])])];
    else if (keyword === 'properties') merged.properties = mergeProperties(a.properties, b.properties);
    else if (keyword === 'enum') merged.enum = a.enum?.filter((value) => includes(b.enum ?? [], value));
    else clash(keyword);
  }
  return merged;
}

function mergeProperties(a: Schema['properties'] = {}, b: Schema['properties'] = {}): Schema['properties'] {
  const shared = Object.keys(a).filter((name) => Object.hasOwn(b, name));
  const both = shared.map((name): [string, unknown] => [name, { allOf: [a[name], b[name]] }]);
  return orderedObject([...Object.entries(a), ...Object.entries(b), ...both]);
}

function includes(values: unknown[], value: unknown): boolean {
  return values.some((each) => isDeepStrictEqual(each, value));
}

/** Whether a value is of one of the schema's types. */
export function hasType({ type }: Schema, value: unknown): boolean {
  if (typeof value === 'bigint') return hasType({ type }, 0);
  const own = value === null ? 'null' : Array.isArray(value) ? 'array' : typeof value;
  return !type || [type].flat().some((name) => name === own || (name === 'integer' && Number.isInteger(value)));
}

/** Whether types, constants or a required property show that no value matches both, as `oneOf` demands. */
export function areDisjoint(a: Schema, b: Schema, root: unknown): boolean {
  if (a.enum) return !a.enum.some((value) => hasType(b, value) && (!b.enum || includes(b.enum, value)));
  if (b.enum) return areDisjoint(b, a, root);
  const shared = [null, true, 1, '', [], {}].filter((value) => hasType(a, value) && hasType(b, value));
  return shared.every((value) => {
    if (!isObject(value)) return false;
    return [...(a.required ?? []), ...(b.required ?? [])].some((name) => {
      const [first, second] = [a, b].map((each) => readSchema(each.properties?.[name] ?? true, root)) as [
        Schema,
        Schema,
      ];
      return first.enum && areDisjoint(first, second, root);
    });
  });
}
