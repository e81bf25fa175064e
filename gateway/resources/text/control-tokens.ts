// `sanitize_control_tokens`: a control token that a message spells out is encoded as ordinary text. Such tokens are
// marked before the template runs, which tells them from those that the template writes.

import { tokenize } from '../../../jinja/lexer.js';
import type { ModelFiles } from '../../../tokenizer/model-files.js';
import { encodeNative, loadTokenizer, type NativeTokenizer } from '../../../tokenizer/native.js';
import type { ConfiguredToken } from '../../../tokenizer/tokenizer-config.js';
import { invalid } from '../../ground/errors.js';

const START = '\u{f0000}';
const END = '\u{f0001}';
const MARKS = new RegExp(`[${START}${END}]`, 'gu');
/** A string in JSON text, with the colon after it if it is a key. */
const JSON_STRING = /("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?/g;

function anyOf(tokens: ConfiguredToken[]): string {
  const longestFirst = tokens.map(({ content }) => content).sort((a, b) => b.length - a.length);
  return longestFirst.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&')).join('|') || '(?!)';
}

export class ControlTokens {
  private readonly added: ConfiguredToken[];
  private readonly plain: NativeTokenizer;
  private readonly marked: RegExp;
  private readonly bySource = new Map<string, RegExp>();

  /**
   * `listed` is `chat_control_tokens`. Without it, an added token that is not special counts if the template has it. With
   * `only`, no other tokens count than those.
   */
  constructor(
    files: ModelFiles,
    private readonly listed: string[] | undefined,
    private readonly only?: string[],
  ) {
    const { added, encoder } = loadTokenizer(files, () => true);
    this.added = added;
    this.plain = encoder;
    this.marked = new RegExp(`${START}(${anyOf(added)})${END}|[${START}${END}]`, 'u');
  }

  /** Marks the control tokens of the template `source` in the values of some JSON text. */
  mark(json: string, source: string): string {
    const pattern = this.bySource.get(source) ?? this.patternFor(source);
    this.bySource.set(source, pattern);
    const mark = (text: string) => text.replace(MARKS, '').replace(pattern, `${START}$&${END}`);
    return json.replace(JSON_STRING, (whole, text, colon) => (colon ? whole : JSON.stringify(mark(JSON.parse(text)))));
  }

  /** The IDs of a rendered text. `usual` encodes what lies between the marks. */
  async encode(text: string, usual: (text: string, first: boolean) => Promise<number[]>): Promise<number[]> {
    const [head = '', ...pieces] = text.split(this.marked);
    const newline = await usual('\n', false);
    const parts = [await usual(head, true)];
    for (const [at, piece] of pieces.entries()) {
      if (!piece) continue;
      const isMarked = at % 2 === 0;
      const encode = (part: string) => (isMarked ? encodeNative(this.plain, part, false) : usual(part, false));
      // After a newline, SentencePiece does not add the space with which it begins a text.
      const led = await encode(`\n${piece}`);
      const ids = newline.every((id, place) => led[place] === id) ? led.slice(newline.length) : await encode(piece);
      if (isMarked && ids.includes(this.plain.tokenToId(piece) ?? -1)) {
        throw invalid(
          'messages',
          `has ${piece}, which this tokenizer cannot encode as text${this.only ? '' : ' (sanitize_control_tokens)'}`,
        );
      }
      parts.push(ids);
    }
    return parts.flat();
  }

  private patternFor(source: string): RegExp {
    const literals = tokenize(source).filter(({ kind }) => kind === 'data' || kind === 'string');
    const isWritten = (content: string) => content.trim() !== '' && literals.some(({ text }) => text.includes(content));
    const isControl = ({ special, content }: ConfiguredToken) =>
      this.only?.includes(content) ?? (special || (this.listed ? this.listed.includes(content) : isWritten(content)));
    return new RegExp(anyOf(this.added.filter(isControl)), 'g');
  }
}
