import { parse } from 'jsonc-parser';
import { isObject, JsonDocument } from '../../ground/json/document.js';

export interface ParsedCall {
  name: string;
  /** As the model wrote them. */
  arguments: string;
}

const callHead = /^\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*$/;

/** Finds where the JSON object of a tool call ends, in text that comes in pieces. */
export class CallScanner {
  /** All that it has taken. */
  text = '';
  state: 'open' | 'closed' | 'broken' = 'open';
  /** Known as soon as the arguments begin, if the name came first. */
  name: string | undefined;
  private newArguments = '';
  private inArguments = false;
  private depth = 0;
  private inString = false;
  private escaped = false;

  /** Takes the part of `piece` that belongs to the object, and returns the rest. */
  scan(piece: string): string {
    let taken = 0;
    while (taken < piece.length && this.state === 'open' && this.take(piece[taken] as string)) taken++;
    return piece.slice(taken);
  }

  /** The text of the arguments since this was last called, once `name` is known. */
  takeArguments(): string {
    const text = this.newArguments;
    this.newArguments = '';
    return text;
  }

  /** The call, if the text is a well-formed one. */
  parse(): ParsedCall | undefined {
    try {
      const document = new JsonDocument(this.text, 'A call');
      const call = document.value as Record<string, unknown>;
      const key = 'arguments' in call ? 'arguments' : 'parameters';
      const wellFormed = key in call ? isObject(call[key]) : Object.keys(call).length === 1;
      if (typeof call.name !== 'string' || !call.name || !wellFormed) return undefined;
      return { name: call.name, arguments: document.source([key])?.text ?? '{}' };
    } catch {
      return undefined;
    }
  }

  private take(character: string): boolean {
    const { depth } = this;
    if (this.inString) {
      this.inString = this.escaped || character !== '"';
      this.escaped = !this.escaped && character === '\\';
    } else if (character === '<' || (depth === 0 && !/[\s{]/.test(character))) {
      // No JSON has this here. Stopping at a marker keeps one malformed call from swallowing the next.
      this.state = 'broken';
      return false;
    } else if (character === '"') this.inString = true;
    else if (character === '{' || character === '[') this.depth++;
    else if (character === '}' || character === ']') this.depth--;

    if (depth === 1 && this.depth === 2 && this.name === undefined) this.beginArguments();
    if (this.inArguments) this.newArguments += character;
    if (this.depth < 2) this.inArguments = false;
    if (depth === 1 && this.depth === 0) this.state = 'closed';
    this.text += character;
    return true;
  }

  private beginArguments(): void {
    const quoted = callHead.exec(this.text)?.[1];
    this.name = quoted && parse(quoted);
    this.inArguments = this.name !== undefined;
  }
}
