// Gemma 4 writes JSON with bare keys, no spaces, and a token for its quotes, between which nothing is escaped.
import type { JsonPath } from '../../../ground/json/source-index.js';
import { limits } from '../../../ground/limits.js';
import { argumentsShape, memberStart, objectEnd, stringPattern, toJson } from './listed-arguments.js';
import { type Branch, listed, Parameters, typesOf } from './parameters.js';
import type { Piece } from './pieces.js';
import { literalToJson } from './python-literal.js';
import { either, escapeRegex, json, regex, row, type Shape, sequence, tag, textWithout } from './shapes.js';
import type { Reading, TextCursor } from './text-cursor.js';

const quote = '<|"|>';
const anyScalar = String.raw`(${escapeRegex(quote)}${textWithout(quote)}${escapeRegex(quote)}|-?(0|[1-9]\d*)(\.\d+)?|true|false|null)`;
const anyMembers = regex(String.raw`(\w+:${anyScalar}(,\w+:${anyScalar})*)?`);
/** How many objects and lists a tool's grammar spells out. Those beyond, as in a schema that recurses, are empty. */
const mostContainers = 64;

type Write = (text: string) => void;

function* readValue(input: TextCursor, write: Write, depth: number): Reading<boolean> {
  const opener = yield* input.eat(quote, '{', '[');
  if (opener === quote) {
    write('"');
    if (!(yield* input.until([quote], (text) => write(JSON.stringify(text).slice(1, -1))))) return false;
    input.take(quote.length);
    write('"');
    return true;
  }
  if (opener) return depth < limits.jsonDepth && (yield* readItems(input, write, opener === '{', depth + 1));
  const value = literalToJson(yield* input.span(/^[^,}\]<]+/));
  if (value) write(value);
  return value !== undefined;
}

function* readItems(input: TextCursor, write: Write, keyed: boolean, depth: number): Reading<boolean> {
  let count = 0;
  for (let more = true; !(yield* input.eat(keyed ? '}' : ']')); count++) {
    if (!more) return false;
    if (keyed) {
      const key = (yield* input.eat(quote)) ? (yield* input.upTo(quote)).text : (yield* input.span(/^[^:{}<]+/)).trim();
      if (!key || !(yield* input.eat(':', `${quote}:`))) return false;
      write(memberStart(key, count));
    } else write(count > 0 ? ', ' : '[');
    if (!(yield* readValue(input, write, depth))) return false;
    more = Boolean(yield* input.eat(','));
  }
  write(keyed ? objectEnd(count) : count > 0 ? ']' : '[]');
  return true;
}

function spell(value: unknown): string {
  if (typeof value === 'string') return quote + value + quote;
  if (Array.isArray(value)) return `[${value.map(spell)}]`;
  if (typeof value !== 'object' || value === null) return String(value);
  return `{${Object.entries(value).map(([key, each]) => `${key}:${spell(each)}`)}}`;
}

class ShapeWriter {
  private containers = 0;

  constructor(private readonly parameters: Parameters) {}

  object(forms: Branch[]): Shape {
    const one = (key: string, path: JsonPath) => sequence(`${key}:`, this.value(path));
    // The template sorts keys, so the model has learnt that order.
    const sorted = forms.map((form) => {
      const properties = [...form.properties].sort(([a], [b]) => (a.toLowerCase() < b.toLowerCase() ? -1 : 1));
      return { ...form, properties: new Map(properties) };
    });
    return sequence('{', argumentsShape(sorted, { one, separator: ',', any: anyMembers }), '}');
  }

  private value(path: JsonPath | undefined): Shape {
    const branches = path ? this.parameters.branchesAt(path) : [];
    const shapes = branches.flatMap(
      (branch): (Shape | string)[] =>
        listed(branch)?.map(spell) ?? typesOf(branch).map((type) => this.ofType(type, branch)),
    );
    return shapes.length > 0 ? either(...shapes) : regex(anyScalar);
  }

  private ofType(type: string, branch: Branch): Shape {
    if (type === 'string') return sequence(quote, regex(stringPattern(branch, quote)), quote);
    if (type !== 'object' && type !== 'array')
      return json(this.parameters.standalone(toJson({ ...branch.keywords, type })));
    if (this.containers++ >= mostContainers) return sequence(type === 'object' ? '{}' : '[]');
    if (type === 'object') return this.object([branch]);
    const list = tag('[', row([tag('', this.value(branch.items), '')], ',', true), ']');
    return branch.keywords.minItems ? list : either('[]', list);
  }
}

export const gemmaArguments: Piece = {
  *read(input, call) {
    return Boolean(yield* input.eat('{')) && (yield* readItems(input, (text) => call.write(text), true, 1));
  },
  shapes(tool) {
    const parameters = Parameters.of(tool);
    return [new ShapeWriter(parameters).object(parameters.forms)];
  },
  markers: [quote],
};
