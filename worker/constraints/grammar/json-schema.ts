import { Refusal } from '../../refusal.js';
import { literal, oneOf, repeated } from './character-set.js';
import { stringifyExact } from './exact-json.js';
import { jsonNumber } from './json-number.js';
import { FORMATS, jsonSpellings, QUOTE, stringOfLength, stringOtherThan } from './json-string.js';
import { type Translation, translateRegex } from './regex.js';
import { Rules } from './rules.js';
import {
  areDisjoint,
  hasType,
  KEYWORDS_OF,
  merge,
  readSchema,
  refuseKeyword,
  type Schema,
  type TypeName,
} from './schema-keywords.js';

const ALL_TYPES: TypeName[] = ['object', 'array', 'string', 'number', 'boolean', 'null'];

/**
 * EBNF whose every text is valid under the schema; what cannot be enforced is a `Refusal` that names the keyword.
 * XGrammar's own translation is not used, because it admits invalid texts under length, pattern and range keywords,
 * passes over others in silence, and does not bound white space.
 */
export function translateSchema(root: unknown, compact: boolean): string {
  const rules = new Rules();
  return rules.grammar(new SchemaWriter(root, rules, compact).value(root));
}

class SchemaWriter {
  /** White space inside brackets, and a comma with the white space after it. */
  private readonly padding: string;
  private readonly comma: string;

  constructor(
    private readonly root: unknown,
    private readonly rules: Rules,
    compact: boolean,
  ) {
    // The lookahead spares XGrammar from trying every token that starts with a space, at every step.
    const space = () => rules.name(String.raw`("" | " " | "\n" [ \t]{0,32}) (= ["{}\[\]0-9tfn\-])`);
    this.padding = compact ? '' : space();
    this.comma = `"," ${compact ? '" "?' : space()}`;
  }

  /** The name of the rule for a schema. Equal schemas share one, which is also what ends a recursive `$ref`. */
  value(source: unknown): string {
    const schema = readSchema(source, this.root);
    return this.rules.define(stringifyExact(schema), () => this.alternatives(schema).join(' | '));
  }

  private alternatives(schema: Schema): string[] {
    if (schema.anyOf) return this.union(schema, 'anyOf');
    if (schema.oneOf) return this.union(schema, 'oneOf');
    const implied = ALL_TYPES.filter((type) => KEYWORDS_OF[type]?.some((keyword) => keyword in schema));
    if (schema.enum) return this.constants(schema, schema.enum);
    const types = schema.type ? [schema.type].flat() : implied.length > 0 ? implied : ALL_TYPES;
    return types.map((type) => this.ofType(type, schema));
  }

  private union({ ...schema }: Schema, keyword: 'anyOf' | 'oneOf'): string[] {
    const sources = schema[keyword] ?? [];
    delete schema[keyword];
    const branches = sources.map((source) => merge(schema, readSchema(source, this.root)));
    const overlaps = (a: Schema, index: number) => branches.slice(index + 1).some((b) => !areDisjoint(a, b, this.root));
    if (keyword === 'oneOf' && branches.some(overlaps)) {
      refuseKeyword('oneOf', 'needs branches that differ in type or in a required constant; anyOf does not');
    }
    return branches.map((branch) => this.value(branch));
  }

  private constants(schema: Schema, listed: unknown[]): string[] {
    const other = Object.values(KEYWORDS_OF)
      .flat()
      .find((keyword) => keyword !== 'format' && keyword in schema);
    if (other) refuseKeyword(other, 'is not supported beside enum or const');
    const values = listed.filter((value) => hasType(schema, value));
    if (values.length === 0) throw new Refusal('a part of the schema allows no value');
    return values.map((value) => literal(stringifyExact(value)));
  }

  private ofType(type: TypeName, schema: Schema): string {
    switch (type) {
      case 'null':
        return '"null"';
      case 'boolean':
        return '"true" | "false"';
      case 'integer':
      case 'number':
        return jsonNumber(schema, type === 'integer') ?? refuseKeyword('minimum', 'and "maximum" allow no value');
      case 'string':
        return this.string(schema);
      case 'array':
        return this.array(schema);
      case 'object':
        return this.object(schema);
    }
  }

  private string({ pattern, format = '', minLength = 0, maxLength = Infinity }: Schema): string {
    if (minLength > maxLength) refuseKeyword('minLength', 'exceeds "maxLength"');
    if (pattern === undefined && !FORMATS.has(format)) return stringOfLength(this.rules, minLength, maxLength);
    const keyword = pattern === undefined ? 'format' : 'pattern';
    const regex = pattern ?? FORMATS.get(format) ?? refuseKeyword('format', `"${format}" is not supported`);
    let translation: Translation;
    try {
      translation = translateRegex(regex, this.rules, jsonSpellings);
    } catch (error) {
      refuseKeyword(keyword, `cannot be enforced: ${(error as Error).message}`);
    }
    if (translation.shortest < minLength) refuseKeyword('minLength', `is not supported beside this "${keyword}"`);
    if (translation.longest > maxLength) refuseKeyword('maxLength', `is not supported beside this "${keyword}"`);
    return `${QUOTE} ${translation.ebnf} ${QUOTE}`;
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

  /** Properties come in the schema's order. Others may follow only if the schema asks for them or names none. */
  private object(schema: Schema): string {
    const { properties = {}, required = [], additionalProperties } = schema;
    const names = [...new Set([...Object.keys(properties), ...required])];
    const member = (key: string, value: unknown) => this.rules.name(`${key} ":" " "? ${this.value(value)}`);
    const others = additionalProperties ?? (Object.keys(properties).length === 0 && required.length === 0);
    const otherKey = this.otherKey(schema, names);
    const other = others === false ? undefined : member(otherKey(), others);

    // `first` matches the members from one name on, and `rest` the same after a member has been written.
    let rest = other ? this.rules.name(`(${this.comma} ${other})*`) : '';
    let first = other && `${other} ${rest}`;
    for (const name of names.toReversed()) {
      const value = Object.hasOwn(properties, name) ? properties[name] : (additionalProperties ?? true);
      const optional = !required.includes(name);
      if (value === false && optional) continue;
      const named = member(literal(JSON.stringify(name)), value);
      first = this.rules.name(oneOf([`${named} ${rest}`, ...(optional && first ? [first] : [])]));
      rest = this.rules.name(`(${this.comma} ${named})${optional ? '?' : ''} ${rest}`);
    }
    const filled = first ? [`"{" ${this.padding} ${first} ${this.padding} "}"`] : [];
    return [...filled, ...(required.length === 0 ? ['"{}"'] : [])].join(' | ');
  }

  private otherKey({ propertyNames = true }: Schema, names: string[]): () => string {
    const key = merge({ type: 'string' }, readSchema(propertyNames, this.root));
    if (names.length === 0) return () => this.value(key);
    const { type, enum: listed, ...limits } = key;
    if (Object.keys(limits).length > 0 || listed)
      refuseKeyword('propertyNames', 'is not supported beside named properties');
    return () => stringOtherThan(this.rules, names);
  }
}
