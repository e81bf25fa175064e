import { randomUUID } from 'node:crypto';
import { v1 } from '../../../../proto/contract.js';
import { Refusal } from '../../../ground/refusal.js';
import { respellClasses } from './ebnf-text.js';
import { parseExact, stringifyExact } from './exact-json.js';
import { translateSchema } from './json-schema.js';
import { wholeMatch } from './patterns.js';
import { Rules } from './rules.js';
import { isObject } from './schema-keywords.js';

export type GrammarSource = Pick<v1.Grammar, 'kind' | 'source' | 'compact'>;

/**
 * XGrammar compiles each part of a structural tag by itself, so every tool would pay again for strings and white space.
 * Hence all schemas and regular expressions share one set of rules, and the tag has a placeholder for each.
 */
export interface Translated {
  tag: string;
  /** EBNF without a root. */
  rules: string;
}

/** No client can know it, so no text of a client's passes for a placeholder. */
const PLACEHOLDER = randomUUID();

/** Puts each rule's name in the place of its placeholder, in a tag as XGrammar prints it. */
export function fillPlaceholders(printed: string): string {
  return printed.replace(new RegExp(`"${PLACEHOLDER} (\\w+)"`, 'g'), '$1');
}

export function translateGrammar({ kind, source, compact }: GrammarSource): Translated {
  const formats: Partial<Record<v1.GrammarKind, () => unknown>> = {
    [v1.GrammarKind.GRAMMAR_KIND_JSON_SCHEMA]: () => ({ type: 'json_schema', json_schema: parseExact(source) }),
    [v1.GrammarKind.GRAMMAR_KIND_REGEX]: () => ({ type: 'regex', pattern: source }),
    [v1.GrammarKind.GRAMMAR_KIND_EBNF]: () => ({ type: 'grammar', grammar: source }),
    [v1.GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG]: () => formatOf(parseExact(source)),
  };
  const rules = new Rules();
  const format = translateFormat(formats[kind]?.(), rules, compact);
  return { tag: stringifyExact({ type: 'structural_tag', format }), rules: rules.toString() };
}

/** vLLM's and SGLang's clients also send the older form, with `structures` and `triggers`. */
function formatOf(tag: unknown): unknown {
  if (!isObject(tag)) throw new Refusal('a structural tag must be an object');
  if (!Array.isArray(tag.structures)) return tag.format;
  const tags = tag.structures.map(({ begin, schema, end }) => {
    return { type: 'tag', begin, content: { type: 'json_schema', json_schema: schema }, end };
  });
  return { type: 'triggered_tags', triggers: tag.triggers, tags };
}

function translateFormat(format: unknown, rules: Rules, compact: boolean): unknown {
  const translate = (part: unknown) => translateFormat(part, rules, compact);
  if (Array.isArray(format)) return format.map(translate);
  if (!isObject(format)) return format;
  const placeholder = (rule: string) => ({ type: 'const_string', value: `${PLACEHOLDER} ${rule}` });
  if (format.type === 'qwen_xml_parameter') throw new Refusal('the format "qwen_xml_parameter" is not supported');
  if (format.type === 'json_schema') return placeholder(translateSchema(format.json_schema, rules, compact));
  if (typeof format.pattern === 'string') return placeholder(rules.name(wholeMatch(format.pattern, rules)));
  if (typeof format.grammar === 'string') return { type: 'grammar', grammar: respellClasses(format.grammar) };
  return Object.fromEntries(Object.entries(format).map(([key, value]) => [key, translate(value)]));
}
