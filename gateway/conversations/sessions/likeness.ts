// Whether an assistant's message is a sampled reply after what agents do to one, short of an edit.
import type { Finish } from '../../generation/token-record.js';
import { isObject } from '../../ground/json/document.js';
import type { Message, Tool, ToolCall } from '../../resources/text/conversation.js';
import { canonical, digest } from './history.js';

/** The length and digest of a flat text, by which it is found at the start of a longer one. */
type Piece = [length: number, digest: string];

/** What is stored of a reply to know it again. */
export interface Likeness {
  reasoning: Piece;
  /** Without a stop string at its end. */
  text: Piece;
  /** Absent if there are none. */
  calls?: string;
  /** The stop string that ended it. Its tokens spell that too. */
  stop?: string;
  /** It ended with a stop token, so no text can follow it in its message. */
  closed: boolean;
}

export interface Resemblance {
  /** The stop string that ended the reply, if the message has it. */
  restored?: string;
  /** What the agent wrote after the sampled text. */
  tail: string;
}

const REASONING_NAME = String.raw`[\w:|]{0,16}(?:think|thought|reason)`;
const OPENING = new RegExp(String.raw`^\s*[<[◁]${REASONING_NAME}[^<>[\]▷]{0,8192}[>\]▷]`, 'i');
const CLOSING = new RegExp(String.raw`[<[◁]/${REASONING_NAME}\w{0,8}[>\]▷]`, 'i');
const CLOSING_FIRST = new RegExp(String.raw`^\s*${CLOSING.source}`, 'i');

/** What Claude Code, Inspect, LiteLLM and a careless `str` put in the place of no content. */
const PLACEHOLDER = /^(?:\(no content\)|\[System: Empty message content [^\]]*\]|None|null)$/;

/** Clients trim a text, and join its parts with line breaks. Other white space counts, as it does in code. */
const flatten = (text: string) => text.replace(/[\r\n]+/g, '').trim();

function pieceOf(text: string): Piece {
  const flat = flatten(text);
  return [flat.length, digest(flat)];
}

/** What follows `piece`, if `text` starts with it. */
function after(text: string, [length, expected]: Piece): string | undefined {
  if (length === 0) return text;
  const start = text.length - text.trimStart().length;
  let end = start;
  for (let taken = 0; taken < length; end++) {
    if (end === text.length) return undefined;
    if (text[end] !== '\n' && text[end] !== '\r') taken++;
  }
  return digest(flatten(text.slice(start, end))) === expected ? text.slice(end) : undefined;
}

/** The content without `reasoning`, if it starts with that, bare or between tags of the agent's choice. */
function afterReasoning(content: string, reasoning: Piece): string | undefined {
  const rest = after(content.replace(OPENING, ''), reasoning);
  return reasoning[0] > 0 || CLOSING_FIRST.test(rest ?? '') ? rest?.replace(CLOSING_FIRST, '') : undefined;
}

/** An agent that validates a call writes its defaults out, or drops them and its nulls. */
export function callsDigest(calls: ToolCall[] | undefined, tools: Tool[]): string | undefined {
  if (!calls?.length) return undefined;
  return digest(
    calls.map(({ name, arguments: given }) => {
      const { properties } = JSON.parse(tools.find((tool) => tool.name === name)?.parameters?.text ?? '{}');
      const schemas = Object.entries(isObject(properties) ? properties : {});
      const defaults = schemas.map(
        ([key, schema]) => [key, (isObject(schema) ? schema.default : null) ?? null] as const,
      );
      return [name, canonical(unquoted(given), new Map(defaults))];
    }),
  );
}

/** Arguments that were serialized twice. */
function unquoted(json: string): string {
  try {
    return json.startsWith('"') ? JSON.parse(json) : json;
  } catch {
    return json;
  }
}

export function likenessOf(message: Message, finish: Finish, tools: Tool[]): Likeness {
  const stop = typeof finish.matched === 'string' ? finish.matched : undefined;
  let { reasoning = '', content } = message;
  // Reasoning that was not separated is the agent's to separate.
  const close = reasoning ? null : CLOSING.exec(content);
  if (close) {
    reasoning = content.slice(0, close.index).replace(OPENING, '');
    content = content.slice(close.index + close[0].length);
  }
  return {
    reasoning: pieceOf(reasoning),
    text: pieceOf(stop && content.endsWith(stop) ? content.slice(0, -stop.length) : content),
    calls: callsDigest(message.toolCalls, tools),
    stop,
    closed: finish.reason === 'stop' && stop === undefined,
  };
}

/** What follows `stop`, if only white space comes before it. */
function afterStop(rest: string, stop: string): string | undefined {
  const core = stop.trimStart() || stop;
  const at = rest.indexOf(core);
  if (at >= 0 && rest.slice(0, at).trim() === '') return rest.slice(at + core.length);
  return rest.trim() === stop.trim() && rest.trim() !== '' ? '' : undefined;
}

/**
 * Compares `message` with stored replies. The policy cannot write past one of the request's `stops`, so what follows
 * such a string is the agent's own, and no edit.
 */
export function comparer(message: Message, tools: Tool[], stops: string[]) {
  const calls = callsDigest(message.toolCalls, tools);
  const reasoning = message.reasoning?.trim() && pieceOf(message.reasoning)[1];

  function ending(rest: string, { stop, closed }: Likeness): Resemblance | undefined {
    const own = stop === undefined ? undefined : afterStop(rest, stop);
    if (own !== undefined) return { restored: stop, tail: own };
    if (rest.trim() === '') return { tail: '' };
    const other = stops
      .map((each) => (each.trim() ? afterStop(rest, each) : undefined))
      .find((tail) => tail !== undefined);
    if (other === undefined || (closed && other.trim() !== '')) return undefined;
    return { tail: closed ? '' : rest };
  }

  return (reply: Likeness): Resemblance | undefined => {
    if (calls !== reply.calls || (reasoning && reasoning !== reply.reasoning[1])) return undefined;
    const spans = [reply.reasoning, pieceOf('')];
    for (const content of [...spans.map((span) => afterReasoning(message.content, span)), message.content]) {
      if (content === undefined) continue;
      // Many agents keep only the calls of a reply that has some.
      const blank = content.trim() === '' || PLACEHOLDER.test(content.trim());
      if (blank && (calls || reply.text[0] === 0)) return { tail: '' };
      const rest = after(content, reply.text);
      const found = rest === undefined ? undefined : ending(rest, reply);
      if (!found) continue;
      // A template would put such a tail before the calls, or take it for reasoning.
      if (calls ? found.tail.trim() === '' : !CLOSING.test(found.tail)) return calls ? { tail: '' } : found;
    }
    return undefined;
  };
}

/** An assistant's message that is no stored turn, as far as it must stay the same. */
export const foreignDigest = ({ content, toolCalls }: Message, tools: Tool[]) =>
  digest([flatten(content), callsDigest(toolCalls, tools)]);
