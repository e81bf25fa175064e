import { v1 } from '../../../proto/contract.js';
import { Refusal } from '../../refusal.js';
import { respellClasses } from './ebnf-text.js';
import { parseExact, stringifyExact } from './exact-json.js';
import { translateSchema } from './json-schema.js';
import { translateRegex } from './regex.js';
import { Rules } from './rules.js';
import { isObject } from './schema-keywords.js';

export type GrammarSource = Pick<v1.Grammar, 'kind' | 'source' | 'compact'>;

/** Any kind of grammar as a structural tag that holds only EBNF. */
export function translateGrammar({ kind, source, compact }: GrammarSource): string {
  const formats: Partial<Record<v1.GrammarKind, () => unknown>> = {
    [v1.GrammarKind.GRAMMAR_KIND_JSON_SCHEMA]: () => ({ type: 'json_schema', json_schema: parseExact(source) }),
    [v1.GrammarKind.GRAMMAR_KIND_REGEX]: () => ({ type: 'regex', pattern: source }),
    [v1.GrammarKind.GRAMMAR_KIND_EBNF]: () => ({ type: 'grammar', grammar: source }),
    [v1.GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG]: () => formatOf(parseExact(source)),
  };
  return stringifyExact({ type: 'structural_tag', format: translateFormat(formats[kind]?.(), compact) });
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

function translateFormat(format: unknown, compact: boolean): unknown {
  if (Array.isArray(format)) return format.map((each) => translateFormat(each, compact));
  if (!isObject(format)) return format;
  const ebnf = (grammar: string) => ({ type: 'grammar', grammar });
  if (format.type === 'qwen_xml_parameter') throw new Refusal('the format "qwen_xml_parameter" is not supported');
  if (format.type === 'json_schema') return ebnf(translateSchema(format.json_schema, compact));
  if (typeof format.pattern === 'string') {
    const rules = new Rules();
    return ebnf(rules.grammar(translateRegex(format.pattern, rules).ebnf));
  }
  if (typeof format.grammar === 'string') return ebnf(respellClasses(format.grammar));
  return Object.fromEntries(Object.entries(format).map(([key, value]) => [key, translateFormat(value, compact)]));
}
