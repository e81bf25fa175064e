// Decides, from the tools, the requested format and the prompt's end, how an assistant's output is bound and parsed.

import { v1 } from '../../../proto/contract.js';
import type { Model } from '../../generation/model.js';
import type { Grammar } from '../../generation/settings/structured-output.js';
import { invalid } from '../../ground/errors.js';
import { JsonDocument } from '../../ground/json/document.js';
import { RawJson, stringifyJson } from '../../ground/json/stringify.js';
import type { Conversation, Tool } from '../../resources/text/conversation.js';
import { type ParserOptions, think } from './message-parser.js';
import type { ToolCallParser } from './tool-formats.js';
import { callsFormat, toolFormatOf } from './tool-formats.js';

const { GrammarKind } = v1;

/** The operator's word on how the model writes calls and reasoning. */
export interface ParserChoice {
  toolCallParser: ToolCallParser;
  reasoningParser: 'think' | 'none';
}

/** What a request asks of the assistant's output. */
export interface OutputRequest {
  toolChoice: 'none' | 'auto' | 'required';
  /** Every tool that there is, if messages have brought more than the conversation's own. */
  callable?: Tool[];
  /** The tools that may be called, if not all. */
  toolNames: string[] | undefined;
  parallelCalls: boolean;
  /** A call that is cut short is text, even under a grammar. */
  wholeCalls?: boolean;
  /** The names of the tools that take one text. */
  freeForm?: string[];
  separateReasoning: boolean;
  grammar: Grammar | undefined;
}

export interface OutputPlan {
  parser: ParserOptions;
  grammar: Grammar | undefined;
  markers: string[];
}

export function planOutput(
  model: Model,
  parsers: ParserChoice,
  conversation: Conversation,
  promptIds: number[],
  request: OutputRequest,
): OutputPlan {
  const { tools, calls } = planTools(model, parsers.toolCallParser, conversation, request);
  let { grammar } = request;
  if (calls && request.toolChoice === 'required') grammar = structural(calls, grammar);
  else if (calls && grammar) grammar = structural({ type: 'or', elements: [calls, formatOf(grammar)] }, grammar);

  const thinking = parsers.reasoningParser === 'none' ? 'over' : thinkingAfter(model, conversation, promptIds);
  // The reasoning is part of the grammar, so the output cannot end before its answer.
  if (grammar?.afterTokenIds.length === 0 && thinking === 'open') {
    grammar = structural({ type: 'sequence', elements: [reasoningFrom(''), formatOf(grammar)] }, grammar);
  } else if (grammar?.afterTokenIds.length === 0 && thinking === 'ahead' && templateThinks(model, conversation)) {
    const answer = formatOf(grammar);
    const gap = { type: 'const_string', value: '\n\n' };
    const reasoned = { type: 'sequence', elements: [reasoningFrom(think.open), gap, answer] };
    grammar = structural({ type: 'or', elements: [reasoned, answer] }, grammar);
  }

  const reasoning = request.separateReasoning
    ? ({ over: 'off', ahead: 'possible', open: 'open' } as const)[thinking]
    : 'off';
  const markers = reasoning === 'off' ? [] : [think.open, think.close];
  if (tools) markers.push(tools.format.open, tools.format.close);
  return { parser: { reasoning, tools }, grammar, markers };
}

/** For the token-level routes: makes a grammar wait for the close, unless it has its own start. */
export async function afterReasoning(model: Model, reasons: boolean) {
  const afterTokenIds = reasons ? await model.tokenizer.encode(think.close, false) : [];
  return (grammar: Grammar | undefined) =>
    grammar?.afterTokenIds.length === 0 ? { ...grammar, afterTokenIds } : grammar;
}

function planTools(model: Model, parser: ToolCallParser, conversation: Conversation, request: OutputRequest) {
  const {
    toolChoice,
    toolNames,
    parallelCalls: parallel,
    wholeCalls,
    freeForm,
    callable = conversation.tools,
  } = request;
  const unknown = toolNames?.find((name) => !callable.some((tool) => tool.name === name));
  if (unknown !== undefined) throw invalid('tool_choice', `names "${unknown}", which is not in tools`);
  const allowed = callable.filter((tool) => !toolNames || toolNames.includes(tool.name));
  const enforced = toolChoice === 'required';
  if (enforced && allowed.length === 0) throw invalid('tool_choice', 'requires a call, but there is no tool to call');
  if (toolChoice === 'none' || allowed.length === 0) return {};

  const format = toolFormatOf(model, parser);
  if (!format && !enforced && parser === 'none') return {};
  if (!format) throw invalid('tools', "the format of this model's tool calls is not known; see --tool-call-parser");
  // With no marker around it, only a known name tells a call from other JSON.
  const names = toolNames || format.bare ? allowed.map((tool) => tool.name) : undefined;
  return {
    tools: { format, names, parallel, enforced: enforced && !wholeCalls, freeForm },
    calls: callsFormat(format, allowed, parallel),
  };
}

/** Whether the prompt ends before any reasoning, inside it, or after it. */
function thinkingAfter(
  model: Model,
  { ending, messages }: Conversation,
  promptIds: number[],
): 'ahead' | 'open' | 'over' {
  const end = model.tokenizer.vocabulary.text(promptIds.slice(-16)).trimEnd();
  if (end.endsWith(think.open)) return 'open';
  if (end.endsWith(think.close)) return 'over';
  const begun = ending === 'continue' ? (messages.at(-1)?.content.trimStart() ?? '') : '';
  if (!begun) return 'ahead';
  return begun.startsWith(think.open) && !begun.includes(think.close) ? 'open' : 'over';
}

function templateThinks(model: Model, conversation: Conversation): boolean {
  return model.template.source(conversation.tools.length > 0).includes(think.close);
}

const reasoningFrom = (begin: string) => ({ type: 'tag', begin, content: { type: 'any_text' }, end: think.close });

function structural(format: unknown, base: Grammar | undefined): Grammar {
  const source = stringifyJson({ type: 'structural_tag', format });
  return { compact: false, afterTokenIds: [], ...base, kind: GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG, source };
}

/** A grammar as a part of a structural tag. */
function formatOf({ kind, source }: Grammar): unknown {
  if (kind === GrammarKind.GRAMMAR_KIND_JSON_SCHEMA) return { type: 'json_schema', json_schema: new RawJson(source) };
  if (kind === GrammarKind.GRAMMAR_KIND_REGEX) return { type: 'regex', pattern: source };
  if (kind === GrammarKind.GRAMMAR_KIND_EBNF) return { type: 'grammar', grammar: source };
  return new JsonDocument(source, 'structural_tag').source(['format']);
}
