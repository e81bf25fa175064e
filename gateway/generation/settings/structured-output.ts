// OpenAI's, vLLM's and SGLang's ways to ask for structured output, reduced to one.

import { z } from 'zod';
import { v1 } from '../../../proto/contract.js';
import { ApiError } from '../../ground/errors.js';
import { JsonDocument } from '../../ground/json/document.js';
import type { JsonPath } from '../../ground/json/source-index.js';
import { unsupported } from '../../ground/validation.js';
import { tokenIdsField } from './fields.js';

const { GrammarKind } = v1;

export type Grammar = Required<Omit<v1.Grammar.$Properties, '$unknowns'>>;

export const schemaField = z.record(z.string(), z.unknown());
const schemaOrText = z.union([z.string(), schemaField], 'expected a JSON schema, or one as a string');
const choices = z.array(z.string()).min(1);

export const structuredOutputFields = z
  .object({
    response_format: z.discriminatedUnion('type', [
      z.object({ type: z.enum(['text', 'json_object']) }),
      z.object({ type: z.literal('json_schema'), json_schema: z.object({ schema: schemaField.nullish() }) }),
      z.object({ type: z.literal('structural_tag'), format: schemaField }),
    ]),
    structured_outputs: z.object({
      json: schemaOrText.nullish(),
      regex: z.string().nullish(),
      choice: choices.nullish(),
      grammar: z.string().nullish(),
      json_object: z.boolean().nullish(),
      structural_tag: schemaOrText.nullish(),
      disable_any_whitespace: z.boolean().nullish(),
      after_token_ids: tokenIdsField.nullish().describe('The output is free until it has these tokens in a row'),
      disable_additional_properties: unsupported(),
      whitespace_pattern: unsupported(),
    }),
    guided_json: schemaOrText,
    guided_regex: z.string(),
    guided_choice: choices,
    guided_grammar: z.string(),
    choice: z.array(z.string()),
    json_schema: schemaOrText,
    regex: z.string(),
    ebnf: z.string(),
    structural_tag: schemaOrText,
  })
  .partial().shape;

export type StructuredOutputFields = z.infer<z.ZodObject<typeof structuredOutputFields>> & {
  /** The Responses API's spelling. */
  text?: { format?: { type: string; schema?: unknown } | null };
  /** Anthropic's, and its older one. */
  output_config?: { format?: { schema: unknown } | null };
  output_format?: { schema: unknown };
};

export const anyObject = '{"type": "object"}';

/** `root` is where `fields` lie in the document. A schema is taken from there, since its key order shapes the output. */
export function requestedGrammar(
  fields: StructuredOutputFields,
  document: JsonDocument,
  root: JsonPath = [],
): Grammar | undefined {
  const { response_format: format, structured_outputs: vllm } = fields;
  const found = new Map<string, Grammar>();
  const add = (kind: v1.GrammarKind, field: string, value: unknown) => {
    if (value === undefined || value === null || value === '') return;
    const isJson = kind === GrammarKind.GRAMMAR_KIND_JSON_SCHEMA || kind === GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG;
    const source =
      typeof value === 'string' ? value : (document.source([...root, ...field.split('.')])?.text as string);
    if (isJson && typeof value === 'string') new JsonDocument(value, field);
    found.set(field, {
      kind,
      source,
      compact: Boolean(vllm?.disable_any_whitespace),
      afterTokenIds: vllm?.after_token_ids ?? [],
    });
  };

  const schemas = {
    'response_format.json_schema.schema':
      format?.type === 'json_schema' ? (format.json_schema.schema ?? anyObject) : null,
    response_format: format?.type === 'json_object' ? anyObject : null,
    'text.format.schema': fields.text?.format?.schema,
    'text.format': fields.text?.format?.type === 'json_object' ? anyObject : null,
    'output_config.format.schema': fields.output_config?.format?.schema,
    'output_format.schema': fields.output_format?.schema,
    'structured_outputs.json': vllm?.json,
    'structured_outputs.json_object': vllm?.json_object ? anyObject : null,
    guided_json: fields.guided_json,
    json_schema: fields.json_schema,
  };
  const regexes = { 'structured_outputs.regex': vllm?.regex, guided_regex: fields.guided_regex, regex: fields.regex };
  const grammars = {
    'structured_outputs.choice': vllm?.choice && oneOf(vllm.choice),
    guided_choice: fields.guided_choice && oneOf(fields.guided_choice),
    'structured_outputs.grammar': vllm?.grammar,
    choice: fields.choice?.length ? oneOf(fields.choice) : null,
    guided_grammar: fields.guided_grammar,
    ebnf: fields.ebnf,
  };
  const tags = {
    response_format: format?.type === 'structural_tag' ? format : null,
    'structured_outputs.structural_tag': vllm?.structural_tag,
    structural_tag: fields.structural_tag,
  };
  for (const [kind, spellings] of [
    [GrammarKind.GRAMMAR_KIND_JSON_SCHEMA, schemas],
    [GrammarKind.GRAMMAR_KIND_REGEX, regexes],
    [GrammarKind.GRAMMAR_KIND_EBNF, grammars],
    [GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG, tags],
  ] as const) {
    for (const [field, value] of Object.entries(spellings)) add(kind, field, value);
  }
  if (found.size > 1) {
    const names = [...found.keys()];
    throw new ApiError('invalid', `Only one kind of structured output can apply, not ${names.join(' and ')}`, names[1]);
  }
  return [...found.values()][0];
}

/** The `structured_outputs` field that asks for this grammar. */
export function spellGrammar({ kind, source, compact, afterTokenIds }: Grammar) {
  const field = {
    [GrammarKind.GRAMMAR_KIND_UNSPECIFIED]: 'json',
    [GrammarKind.GRAMMAR_KIND_JSON_SCHEMA]: 'json',
    [GrammarKind.GRAMMAR_KIND_REGEX]: 'regex',
    [GrammarKind.GRAMMAR_KIND_EBNF]: 'grammar',
    [GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG]: 'structural_tag',
  }[kind];
  return { [field]: source, disable_any_whitespace: compact, after_token_ids: afterTokenIds };
}

function oneOf(texts: string[]): string {
  return `root ::= ${texts.map((text) => JSON.stringify(text)).join(' | ')}`;
}
