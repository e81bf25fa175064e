import { createHash } from 'node:crypto';
import { Refusal } from '../../../ground/refusal.js';
import { literal, oneOf, repeated } from './character-set.js';
import { stringifyExact } from './exact-json.js';
import { jsonNumber } from './json-number.js';
import { stringOtherThan } from './json-string.js';
import { listValues } from './listed-values.js';
import type { Rules } from './rules.js';
import {
  areDisjoint,
  KEYWORDS_OF,
  merge,
  readSchema,
  refuseKeyword,
  type Schema,
  type TypeName,
} from './schema-keywords.js';
import { schemaString } from './string-schema.js';

const ALL_TYPES: TypeName[] = ['object', 'array', 'string', 'number', 'boolean', 'null'];
const MOST_SETS = 256;

/**
 * EBNF whose every text is valid under the schema; what cannot be enforced is a `Refusal` that names the keyword.
 * XGrammar's own translation is not used, because it admits invalid texts under length, pattern and range keywords,
 * passes over others in silence, and does not bound white space.
 */
export function translateSchema(root: unknown, rules: Rules, compact: boolean): string {
  return new SchemaWriter(root, rules, compact).value(root);
}

/**
 * What can follow white space. Without it XGrammar would list every token that starts with a space, at each position
 * of the white space, and try them all at each step.
 */
const AFTER_SPACE = String.raw`(= ["{}\[\]0-9tfn\-])`;
const MOST_INDENT = 32;

function indent(rules: Rules, most: number): string {
  return most === 0 ? '""' : rules.name(String.raw`("" | [ \t] ${indent(rules, most - 1)}) ${AFTER_SPACE}`);
}

class SchemaWriter {
  /** Tells this schema's references from those of others that share the rules. */
  private readonly scope: string;

  constructor(
    private readonly root: unknown,
    private readonly rules: Rules,
    private readonly compact: boolean,
  ) {
    this.scope = createHash('sha256').update(stringifyExact(root)).digest('base64');
  }

  value(source: unknown): string {
    return this.rule(readSchema(source, this.root));
  }

  /** White space inside brackets. */
  private get padding(): string {
    const body = () => String.raw`("" | " " | "\n" ${indent(this.rules, MOST_INDENT)}) ${AFTER_SPACE}`;
    return this.compact ? '' : this.rules.define('padding', body);
  }

  private get space(): string {
    return this.rules.name(`("" | " ") ${AFTER_SPACE}`);
  }

  private get comma(): string {
    return `"," ${this.padding || this.space}`;
  }

  /** The name of the rule for a schema. Equal schemas share one, which is also what ends a recursive `$ref`. */
  private rule(schema: Schema): string {
    const text = stringifyExact(schema);
    return this.rules.define(text.includes('"$ref"') ? `${this.scope} ${text}` : text, () => {
      const alternatives = this.alternatives(schema);
      if (alternatives.length === 0) throw new Refusal('a part of the schema allows no value');
      return alternatives.join(' | ');
    });
  }

  private alternatives(schema: Schema): string[] {
    if (schema.anyOf) return this.union(schema, 'anyOf');
    if (schema.oneOf) return this.union(schema, 'oneOf');
    const implied = ALL_TYPES.filter((type) => KEYWORDS_OF[type]?.some((keyword) => keyword in schema));
    const listed = (schema.enum || schema.multipleOf) && listValues(schema, this.root);
    if (listed) return listed.map(literal);
    const types = schema.type ? [schema.type].flat() : implied.length > 0 ? implied : ALL_TYPES;
    return types.map((type) => this.ofType(type, schema));
  }

  private union({ ...schema }: Schema, keyword: 'anyOf' | 'oneOf'): string[] {
    const sources = schema[keyword] ?? [];
    delete schema[keyword];
    // A tag with a default is not listed as required, but no branch can be chosen without it.
    const tag = schema.discriminator?.propertyName;
    const common = tag === undefined ? schema : merge(schema, { required: [tag] });
    const branches = sources.map((source) => merge(common, readSchema(source, this.root)));
    const overlaps = (a: Schema, index: number) => branches.slice(index + 1).some((b) => !areDisjoint(a, b, this.root));
    if (keyword === 'oneOf' && branches.some(overlaps)) {
      refuseKeyword(
        'oneOf',
        'needs branches that differ in type or in a required constant',
        'Use "anyOf", or require a tag',
      );
    }
    return branches.filter(({ type }) => type?.length !== 0).map((branch) => this.rule(branch));
  }

  private ofType(type: TypeName, schema: Schema): string {
    switch (type) {
      case 'null':
        return '"null"';
      case 'boolean':
        return '"true" | "false"';
      case 'integer':
      case 'number':
        if (schema.multipleOf && !(type === 'integer' && schema.multipleOf === 1)) {
          refuseKeyword(
            'multipleOf',
            'needs integers, and bounds that leave at most 1,000',
            'Add such bounds, or leave it out',
          );
        }
        return jsonNumber(schema, type === 'integer') ?? refuseKeyword('minimum', 'and "maximum" allow no value');
      case 'string':
        return schemaString(this.rules, schema);
      case 'array':
        return schema.uniqueItems && (schema.maxItems ?? 2) > 1 ? this.uniqueArray(schema) : this.array(schema);
      case 'object':
        return this.object(schema);
    }
  }

  private array({ prefixItems = [], items = true, minItems = 0, maxItems = Infinity }: Schema): string {
    const most = items === false ? Math.min(maxItems, prefixItems.length) : maxItems;
    if (minItems > most) refuseKeyword('minItems', 'exceeds the number of items that are allowed');
    if (most === 0) return '"[]"';
    const leading = (prefixItems.length > 0 ? prefixItems : [items]).slice(0, most).map((item) => this.value(item));
    const further = most > leading.length ? `(${this.comma} ${this.value(items)})` : '';
    const body = leading.reduceRight(
      (rest, item, index) =>
        index === 0 ? `${item} ${rest}` : `(${this.comma} ${item} ${rest})${index < minItems ? '' : '?'}`,
      repeated(further, Math.max(0, minItems - leading.length), most - leading.length),
    );
    return `"[" ${this.padding} ${body} ${this.padding} "]"${minItems === 0 ? ' | "[]"' : ''}`;
  }

  /** There is a rule for each set of values that has been written. */
  private uniqueArray({ prefixItems, items = true, minItems = 0, maxItems = Infinity }: Schema): string {
    const refuse = () =>
      refuseKeyword('uniqueItems', `needs items from a short list, with at most ${MOST_SETS} sets of them`);
    const values = (!prefixItems && listValues(readSchema(items, this.root), this.root)) || refuse();
    const most = Math.min(maxItems, values.length);
    if (minItems > most) refuseKeyword('minItems', 'exceeds the number of items that are allowed');
    let sets = 0;
    const following = (written: number[]): string[] =>
      written.length === most
        ? []
        : values.flatMap((value, at) =>
            written.includes(at) ? [] : `${literal(value)} ${after([...written, at].sort())}`,
          );
    const after = (written: number[]): string =>
      this.rules.define(JSON.stringify([values, minItems, most, written.length === most || written]), () => {
        if (++sets > MOST_SETS) refuse();
        const more = following(written);
        const end = written.length >= minItems ? [`${this.padding} "]"`] : [];
        return [...end, ...(more.length > 0 ? [`${this.comma} ${oneOf(more)}`] : [])].join(' | ');
      });
    return [
      ...(most > 0 ? [`"[" ${this.padding} ${oneOf(following([]))}`] : []),
      ...(minItems === 0 ? ['"[]"'] : []),
    ].join(' | ');
  }

  /** Properties come in the schema's order. Others may follow only if the schema asks for them or names none. */
  private object(schema: Schema): string {
    const { properties = {}, required = [], additionalProperties, propertyNames = true } = schema;
    const keys = merge({ type: 'string' }, readSchema(propertyNames, this.root));
    const listed = listValues(keys, this.root)?.map((text): string => JSON.parse(text));
    const named = [...Object.keys(properties), ...required];
    if (listed && required.some((name) => !listed.includes(name)))
      refuseKeyword('propertyNames', 'lacks a required name');
    const names = [...new Set([...named, ...(listed ?? [])])].filter((name) => !listed || listed.includes(name));
    const member = (key: string, value: unknown) => `${key} ":" ${this.space} ${this.value(value)}`;
    const others = additionalProperties ?? (Object.keys(properties).length === 0 && required.length === 0);
    const otherKey = listed ? undefined : this.otherKey(keys, names);
    const other = others === false || !otherKey ? undefined : this.rules.name(member(otherKey(), others));

    // `first` has the ways to write the members from one name on, and `rest` matches them after another member.
    let rest = other ? this.rules.name(`(${this.comma} ${other})*`) : '';
    let first = other ? [`${other} ${rest}`] : [];
    for (const name of names.toReversed()) {
      const value = Object.hasOwn(properties, name) ? properties[name] : (additionalProperties ?? true);
      const optional = !required.includes(name);
      if (optional && readSchema(value, this.root).enum?.length === 0) continue;
      const own = member(literal(JSON.stringify(name)), value);
      first = [`${own} ${rest}`, ...(optional ? first : [])];
      rest = this.rules.name(`${this.comma} ${own} ${rest}${optional ? ` | ${rest || '""'}` : ''}`);
    }
    const filled = first.length > 0 ? [`"{" ${this.padding} ${oneOf(first)} ${this.padding} "}"`] : [];
    return [...filled, ...(required.length === 0 ? ['"{}"'] : [])].join(' | ');
  }

  private otherKey(keys: Schema, names: string[]): () => string {
    if (names.length === 0) return () => this.rule(keys);
    if (Object.keys(keys).length > 1) refuseKeyword('propertyNames', 'is not supported beside named properties');
    return () => stringOtherThan(this.rules, names);
  }
}
