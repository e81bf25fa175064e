// Decides, from the tools, the requested format and the prompt's end, how an assistant's output is bound and parsed.

import { v1 } from '../../../proto/contract.js';
import type { Model } from '../../generation/model.js';
import type { Grammar } from '../../generation/settings/structured-output.js';
import { invalid } from '../../ground/errors.js';
import { JsonDocument } from '../../ground/json/document.js';
import { RawJson, stringifyJson } from '../../ground/json/stringify.js';
import type { Conversation, Tool } from '../../resources/text/conversation.js';
import type { ReasoningFormat } from '../../resources/text/reasoning-formats.js';
import type { ParserOptions } from './message-parser.js';
import { either, json, regex, row, type Shape, sequence, tag } from './syntax/shapes.js';
import { callsShape, formatMarkers } from './syntax/tool-format.js';
import { toolFormatOf } from './tool-formats.js';

const { GrammarKind } = v1;

/** The operator's word on how the model writes calls and reasoning: a format's name, `auto` or `none`. */
export interface ParserChoice {
  toolCallParser: string;
  reasoningParser: string;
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
  const span = model.reasoning;
  const thinking = parsers.reasoningParser === 'none' ? 'over' : thinkingAfter(model, conversation, promptIds);
  const required = request.toolChoice === 'required';
  let { grammar } = request;
  // The reasoning is part of the grammar, so the output cannot end before its answer.
  const reasons =
    !grammar?.afterTokenIds.length &&
    (thinking === 'open' || (thinking === 'ahead' && templateThinks(model, conversation)));
  if (calls || (grammar && reasons)) {
    let body = calls as Shape;
    if (grammar && !required) {
      const answer = sequence((reasons && span.answer) || '', shapeOf(grammar));
      // XGrammar wants all alternatives or none to end with a row, as calls do and as a client's own tag usually does.
      const isTag = grammar.kind === GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG;
      body = calls ? either(calls, isTag ? answer : row([tag('', answer, '')])) : answer;
    }
    grammar = structural(reasons ? withReasoning(span, thinking === 'open', body) : body, grammar);
  }

  const reasoning = request.separateReasoning
    ? ({ over: 'off', ahead: 'possible', open: 'open' } as const)[thinking]
    : 'off';
  const texts = thinking === 'over' ? [] : [span.open, span.close, ...(span.framing ?? [])];
  if (tools) texts.push(...formatMarkers(tools.format));
  return { parser: { reasoning, reasoningFormat: span, tools }, grammar, markers: model.specialTokensIn(texts) };
}

function withReasoning({ open, close, before = '', after }: ReasoningFormat, opened: boolean, body: Shape): Shape {
  const span = tag(opened ? '' : before + open, { type: 'any_text' }, close);
  const reasoned = sequence(span, after ?? regex(String.raw`\n{0,2}`), body);
  return opened ? reasoned : either(reasoned, body);
}

/** For the token-level routes: makes a grammar wait for the close, unless it has its own start. */
export async function afterReasoning(model: Model, reasons: boolean) {
  const { answer, close } = model.reasoning;
  const afterTokenIds = reasons ? await model.tokenizer.encode(answer ?? close, false) : [];
  return (grammar: Grammar | undefined) =>
    grammar?.afterTokenIds.length === 0 ? { ...grammar, afterTokenIds } : grammar;
}

function planTools(model: Model, parser: string, conversation: Conversation, request: OutputRequest) {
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

  const format = toolFormatOf(model.template.source(true), parser);
  if (!format && !enforced && parser === 'none') return {};
  if (!format) throw invalid('tools', "the format of this model's tool calls is not known; see --tool-call-parser");
  const earlier = conversation.messages.reduce((count, { toolCalls = [] }) => count + toolCalls.length, 0);
  return {
    tools: { format, tools: callable, names: toolNames, parallel, enforced, wholeCalls, freeForm, earlier },
    calls: enforced || request.grammar ? callsShape(format, allowed, parallel) : undefined,
  };
}

/** Whether the prompt ends before any reasoning, inside it, or after it. */
function thinkingAfter(
  model: Model,
  { ending, messages }: Conversation,
  promptIds: number[],
): 'ahead' | 'open' | 'over' {
  const { open, close, answer = close } = model.reasoning;
  const end = model.tokenizer.vocabulary.text(promptIds.slice(-48)).trimEnd();
  if (end.endsWith(open)) return 'open';
  if (end.endsWith(answer)) return 'over';
  const begun = ending === 'continue' ? (messages.at(-1)?.content.trimStart() ?? '') : '';
  if (!begun) return 'ahead';
  return begun.startsWith(open) && !begun.includes(close) ? 'open' : 'over';
}

function templateThinks(model: Model, conversation: Conversation): boolean {
  return model.template.source(conversation.tools.length > 0).includes(model.reasoning.close);
}

function structural(format: Shape, base: Grammar | undefined): Grammar {
  const source = stringifyJson({ type: 'structural_tag', format });
  return { compact: false, afterTokenIds: [], ...base, kind: GrammarKind.GRAMMAR_KIND_STRUCTURAL_TAG, source };
}

/** A grammar as a part of a structural tag. */
function shapeOf({ kind, source }: Grammar): Shape {
  if (kind === GrammarKind.GRAMMAR_KIND_JSON_SCHEMA) return json(new RawJson(source));
  if (kind === GrammarKind.GRAMMAR_KIND_REGEX) return regex(source);
  if (kind === GrammarKind.GRAMMAR_KIND_EBNF) return { type: 'grammar', grammar: source };
  return { type: 'sequence', elements: [new JsonDocument(source, 'structural_tag').source(['format'])] };
}
