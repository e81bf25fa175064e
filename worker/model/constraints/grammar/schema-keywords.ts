import { isDeepStrictEqual } from 'node:util';
import { z } from 'zod';
import { Refusal } from '../../../ground/refusal.js';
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
    multipleOf: z.number().positive(),
    minLength: count,
    maxLength: count,
    pattern: z.string(),
    format: z.string(),
    prefixItems: subschemas,
    items: z.unknown(),
    additionalItems: z.unknown(),
    minItems: count,
    maxItems: count,
    uniqueItems: z.boolean(),
    properties: z.custom<Record<string, unknown>>((value) => isObject(value)),
    required: z.array(z.string()),
    additionalProperties: z.unknown(),
    propertyNames: z.unknown(),
    // These two are OpenAPI's.
    nullable: z.unknown(),
    discriminator: z.object({ propertyName: z.string() }).optional().catch(undefined),
  })
  .partial();

export type Schema = Omit<z.infer<typeof keywords>, 'pattern'> & { patterns?: string[] };
export type TypeName = z.infer<typeof typeName>;

/** Keywords that no grammar of a practical size enforces, each with the value, if any, at which it asks nothing. */
const UNENFORCED: Record<string, unknown> = {
  minProperties: 0,
  unevaluatedItems: true,
  unevaluatedProperties: true,
  ...Object.fromEntries(
    'not if contains maxProperties patternProperties dependencies dependentRequired dependentSchemas $dynamicRef $recursiveRef'
      .split(' ')
      .map((keyword) => [keyword, undefined]),
  ),
};

const WAYS_ROUND: Record<string, string> = {
  patternProperties: 'Give the pattern in "propertyNames", and the values in "additionalProperties"',
  minProperties: 'Name the properties in "required", or leave it out',
  unevaluatedProperties: 'Use "additionalProperties"',
  unevaluatedItems: 'Use "items"',
  if: 'Write the cases as an "anyOf"',
};

/** The keywords that constrain each type. */
export const KEYWORDS_OF: Partial<Record<TypeName, (keyof Schema)[]>> = {
  object: ['properties', 'required', 'additionalProperties', 'propertyNames'],
  array: ['items', 'prefixItems', 'minItems', 'maxItems', 'uniqueItems'],
  string: ['patterns', 'format', 'minLength', 'maxLength'],
  number: ['minimum', 'maximum', 'exclusiveMinimum', 'exclusiveMaximum', 'multipleOf'],
};

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

export function refuseKeyword(
  keyword: string,
  reason: string,
  wayRound = 'Leave it out, and check the output for it yourself',
): never {
  throw new Refusal(`the schema's "${keyword}" ${reason}. ${wayRound}`);
}

/** One level of a schema, with `$ref` and `allOf` merged in, `const` as `enum`, and tuples in the newer spelling. */
export function readSchema(source: unknown, root: unknown): Schema {
  if (source === true) return {};
  if (source === false || isDeepStrictEqual(source, { not: {} })) return { enum: [] };
  if (!isObject(source)) throw new Refusal('a schema must be an object or a boolean');
  for (const [keyword, harmless] of Object.entries(UNENFORCED)) {
    if (keyword in source && source[keyword] !== harmless)
      refuseKeyword(keyword, 'is not supported', WAYS_ROUND[keyword]);
  }
  const parsed = keywords.safeParse(source);
  if (!parsed.success)
    refuseKeyword(
      String(parsed.error.issues[0]?.path[0]),
      'has a value that is not valid',
      'Write it as draft 2020-12 does',
    );

  const { $ref, allOf = [], const: constant, additionalItems, pattern, nullable, ...own } = parsed.data;
  const schema: Schema = Array.isArray(own.items) ? { ...own, prefixItems: own.items, items: additionalItems } : own;
  if (pattern !== undefined) schema.patterns = [pattern];
  if (nullable === true && own.type) schema.type = [...new Set<TypeName>([own.type, 'null' as const].flat())];
  const parts = [...allOf];
  if ($ref !== undefined) parts.push(resolve($ref, root));
  if (constant !== undefined) parts.push({ enum: [constant] });
  return parts.map((part) => readSchema(part, root)).reduce(merge, schema);
}

function resolve(reference: string, root: unknown): unknown {
  if (!/^#(\/|$)/.test(reference))
    refuseKeyword('$ref', 'must point into the same schema', 'Write it as "#/$defs/Name"');
  let target = root;
  for (const part of reference.split('/').slice(1)) {
    const key = decodeURIComponent(part).replaceAll('~1', '/').replaceAll('~0', '~');
    if (!Object.hasOwn(Object(target), key))
      refuseKeyword('$ref', `points to nothing at ${reference}`, 'Define it there');
    target = (target as Record<string, unknown>)[key];
  }
  return target;
}

/** A schema that asks what both ask. Refuses where that is more than putting their keywords together. */
export function merge(a: Schema, b: Schema): Schema {
  const clash = (keyword: string) =>
    refuseKeyword(keyword, 'cannot be combined with another by allOf, anyOf or $ref', 'Write the two schemas as one');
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
    else if (keyword === 'patterns') merged.patterns = [...new Set([...(a.patterns ?? []), ...(b.patterns ?? [])])];
    else if (keyword === 'type') merged.type = sharedTypes(a, b);
    else if (keyword === 'items' || keyword === 'propertyNames') merged[keyword] = { allOf: [a[keyword], b[keyword]] };
    else if (/^(min|max|exclusive)/.test(keyword)) {
      const [first, second] = [a[keyword], b[keyword]] as [number, number];
      Object.assign(merged, { [keyword]: /min/i.test(keyword) === first > second ? first : second });
    } else if (keyword !== 'discriminator') clash(keyword);
  }
  return merged;
}

function sharedTypes(a: Schema, b: Schema): TypeName[] {
  const within = ({ type }: Schema, name: TypeName) =>
    [type].flat().some((own) => own === name || (own === 'number' && name === 'integer'));
  return typeName.options.filter((name) => within(a, name) && within(b, name));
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
  const { anyOf, oneOf, ...rest } = a;
  const branches = anyOf ?? oneOf;
  if (branches) return branches.every((branch) => areDisjoint(merge(rest, readSchema(branch, root)), b, root));
  if (b.anyOf || b.oneOf) return areDisjoint(b, a, root);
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
