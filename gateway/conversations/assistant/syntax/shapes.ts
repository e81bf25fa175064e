// The parts of an XGrammar structural tag. Only those of XGrammar 0.1.27 are used, which other engines take too.

export interface Shape {
  type: string;
  value?: string;
  [field: string]: unknown;
}

export const constant = (value: string): Shape => ({ type: 'const_string', value });
export const regex = (pattern: string): Shape => ({ type: 'regex', pattern });
export const json = (schema: unknown): Shape => ({ type: 'json_schema', json_schema: schema });

/** XGrammar refuses an empty constant. */
const nothing: Shape = { type: 'grammar', grammar: 'root ::= ""' };

/** The shapes with neighbouring constants joined. */
export function joined(parts: (Shape | string)[]): Shape[] {
  const shapes: Shape[] = [];
  for (const part of parts) {
    const shape = typeof part === 'string' ? constant(part) : part;
    if (shape === nothing || shape.value === '') continue;
    const before = shapes.at(-1)?.value;
    if (before === undefined || shape.value === undefined) shapes.push(shape);
    else shapes[shapes.length - 1] = constant(before + shape.value);
  }
  return shapes;
}

export function sequence(...parts: (Shape | string)[]): Shape {
  const elements = joined(parts);
  return elements.length > 1 ? { type: 'sequence', elements } : (elements[0] ?? nothing);
}

export function either(...parts: (Shape | string)[]): Shape {
  const elements = parts.map((part) => sequence(part));
  return elements.length > 1 ? { type: 'or', elements } : (elements[0] ?? nothing);
}

export const optional = (...parts: (Shape | string)[]) => either(sequence(...parts), '');

export const tag = (begin: string, content: Shape, end: string): Shape => ({ type: 'tag', begin, content, end });

/** One of `tags`, or with `several` a row of them. Only a tag's end may follow it. */
export function row(tags: Shape[], separator = ' ', several = false): Shape {
  return { type: 'tags_with_separator', tags, separator, at_least_one: true, stop_after_first: !several };
}

export const escapeRegex = (text: string) => text.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&').replaceAll('\n', '\\n');

/** A pattern for at least `least` characters without `marker`, whose first character it has only once. */
export function textWithout(marker: string, least = 0): string {
  const [first, ...others] = Array.from(marker, escapeRegex);
  const departure = others.reduceRight((deeper, next) => `([^${first}${next}]${deeper && `|${next}${deeper}`})`, '');
  return `([^${first}]|${first}+${departure})${least > 0 ? `{${least},}` : '*'}${first}*`;
}
