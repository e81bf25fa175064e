// What a tool's schema says of each argument, for the formats that write arguments one by one.
import { isObject, JsonDocument } from '../../../ground/json/document.js';
import type { JsonPath } from '../../../ground/json/source-index.js';
import { RawJson } from '../../../ground/json/stringify.js';
import type { Tool } from '../../../resources/text/conversation.js';

/** One of a schema's alternatives: the keywords that hold together, with `$ref` and `allOf` followed. */
export interface Branch {
  keywords: Record<string, unknown>;
  /** Where the schemas of its properties are. */
  properties: Map<string, JsonPath>;
  required: unknown[];
  /** Where the schema of its items is. */
  items?: JsonPath;
}

/** Ends references that go round, or that multiply. */
const mostSteps = 256;

export function typeOf(value: unknown): string {
  if (value === null) return 'null';
  if (typeof value === 'bigint' || Number.isInteger(value)) return 'integer';
  return Array.isArray(value) ? 'array' : typeof value;
}

/** The values of a branch that lists them. */
export function listed({ keywords }: Branch): unknown[] | undefined {
  if ('const' in keywords) return [keywords.const];
  return Array.isArray(keywords.enum) ? keywords.enum : undefined;
}

/** Empty if the branch allows any type. */
export function typesOf(branch: Branch): string[] {
  const { type, nullable, properties, items } = branch.keywords;
  const implied = (properties ? 'object' : undefined) ?? (items ? 'array' : []);
  const types = listed(branch)?.map(typeOf) ?? [type ?? implied].flat().map(String);
  return nullable === true && types.length > 0 ? [...types, 'null'] : types;
}

export class Parameters {
  private static readonly known = new WeakMap<Tool, Parameters>();
  /** The forms that the arguments may take together. Nearly always there is one. */
  readonly forms: Branch[];
  private readonly document: JsonDocument;

  static of(tool: Tool): Parameters {
    const parameters = Parameters.known.get(tool) ?? new Parameters(tool);
    Parameters.known.set(tool, parameters);
    return parameters;
  }

  private constructor({ parameters }: Tool) {
    this.document = new JsonDocument(parameters?.text ?? '{"additionalProperties": false}', 'A schema');
    this.forms = this.branchesAt([]);
  }

  /** The types that an argument may have. Empty if the schema does not say. */
  types(key: string): string[] {
    const paths = this.forms.map(({ properties }) => properties.get(key)).filter((path) => path !== undefined);
    return (paths.length > 0 ? paths : [['additionalProperties']]).flatMap((path) =>
      this.branchesAt(path).flatMap(typesOf),
    );
  }

  /** A part of the schema that can stand alone. */
  schemaAt(path: JsonPath): RawJson {
    return this.standalone(this.document.source(path)?.text ?? '{}');
  }

  standalone(schema: string): RawJson {
    const moved = (text: string) => text.replace(/("\$ref"\s*:\s*"#)/g, '$1/$$defs/arguments');
    if (moved(schema) === schema) return new RawJson(schema);
    const { $defs, definitions } = this.document.value as Record<string, unknown>;
    const isLocal = !/"\$ref"\s*:\s*"(?!#\/(\$defs|definitions)\/)/.test(this.document.text);
    const shared = isLocal
      ? Object.entries({ $defs, definitions }).flatMap(([key, value]) =>
          value ? `"${key}": ${this.document.source([key])?.text}` : [],
        )
      : [`"$defs": {"arguments": ${moved(this.document.text)}}`];
    return new RawJson(`{${[...shared, (isLocal ? schema : moved(schema)).slice(1)].join(', ')}`);
  }

  branchesAt(path: JsonPath, budget = { steps: mostSteps }): Branch[] {
    const schema = this.document.at(path);
    if (!isObject(schema) || budget.steps-- <= 0) return [{ keywords: {}, properties: new Map(), required: [] }];
    const { $ref, allOf, anyOf, oneOf, ...keywords } = schema;
    const keys = isObject(schema.properties) ? Object.keys(schema.properties) : [];
    const own = {
      keywords,
      properties: new Map(keys.map((key) => [key, [...path, 'properties', key]])),
      items: schema.items ? [...path, 'items'] : undefined,
      required: Array.isArray(schema.required) ? schema.required : [],
    };
    const within = (keyword: string, list: unknown) =>
      Array.isArray(list) ? list.map((_, index) => this.branchesAt([...path, keyword, index], budget)) : [];
    const factors = [
      typeof $ref === 'string' && $ref.startsWith('#') ? this.branchesAt(pointerPath($ref), budget) : [],
      ...within('allOf', allOf),
      within('anyOf', anyOf).flat(),
      within('oneOf', oneOf).flat(),
    ].filter((branches) => branches.length > 0);
    return factors.reduce<Branch[]>(
      (sofar, branches) => sofar.flatMap((a) => branches.map((b) => both(a, b))).slice(0, mostSteps),
      [own],
    );
  }
}

const both = (a: Branch, b: Branch): Branch => ({
  keywords: { ...a.keywords, ...b.keywords },
  properties: new Map([...a.properties, ...b.properties]),
  required: [...a.required, ...b.required],
  items: b.items ?? a.items,
});

const pointerPath = (reference: string) =>
  reference
    .split('/')
    .slice(1)
    .map((step) => step.replaceAll('~1', '/').replaceAll('~0', '~'));
