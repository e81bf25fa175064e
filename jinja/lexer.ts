// Cuts a template into tokens, under transformers' settings: trim_blocks and lstrip_blocks.
import { hexEscape } from './printing.js';
import { pythonStrip } from './python-strip.js';
import { unsupported } from './values.js';

export interface Token {
  /** A `symbol` is an operator, or the start or end of a tag. */
  kind: 'data' | 'symbol' | 'name' | 'string' | 'integer' | 'float' | 'end';
  text: string;
  line: number;
}

const DIGITS = String.raw`\d+(?:_\d+)*`;
const PATTERNS: [Token['kind'], RegExp][] = [
  ['float', new RegExp(`(?<!\\.)${DIGITS}(?:(?:\\.${DIGITS})?e[+-]?${DIGITS}|\\.${DIGITS})`, 'iy')],
  ['integer', /0b(?:_?[01])+|0o(?:_?[0-7])+|0x(?:_?[\da-f])+|[1-9](?:_?\d)*|0(?:_?0)*/iy],
  ['name', /[\p{XID_Start}_]\p{XID_Continue}*/uy],
  ['string', /'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"/sy],
  ['symbol', /\/\/|\*\*|[=!<>]=|[-+/*%~[\](){}<>=.:|,;]/y],
];
/** A block or a comment takes the line break after it, unless it ends with a plus. */
const CLOSES = { '{': /-\}\}|\}\}/y, '%': /[-+]%\}|%\}\n?/y, '#': /.*?(?:[-+]#\}|#\}\n?)/sy };
const ESCAPES: Record<string, string> = { '\n': '', a: '\x07', b: '\b', f: '\f', n: '\n', r: '\r', t: '\t', v: '\v' };

export function tokenize(template: string): Token[] {
  const source = template.replace(/\r\n?/g, '\n').replace(/\n$/, '');
  const tokens: Token[] = [];
  let at = 0;
  let line = 1;
  const advance = (length: number) => {
    const text = source.slice(at, at + length);
    line += text.split('\n').length - 1;
    at += length;
    return text;
  };
  const find = (pattern: RegExp) => {
    pattern.lastIndex = at;
    return pattern.exec(source);
  };
  const take = (pattern: RegExp) => advance(find(pattern)?.[0].length ?? 0);
  const add = (kind: Token['kind'], text: string) => tokens.push({ kind, text, line });
  const skipSpace = () => advance(source.length - at - pythonStrip(source.slice(at), 'lstrip').length);
  const close = (pattern: RegExp) => {
    const text = take(pattern);
    if (/-[}%#]\}$/.test(text)) skipSpace();
    return text !== '';
  };
  const fail = (problem: string) => new Error(`line ${line}: ${problem}`);

  /** Takes the text before a tag, less the white space that the tag removes. */
  const addData = ({ index, 1: opener, 2: sign }: RegExpExecArray) => {
    const startsLine = at === 0 || source[at - 1] === '\n';
    let text = advance(index - at);
    const lineStart = text.lastIndexOf('\n') + 1;
    const indented = (lineStart > 0 || startsLine) && pythonStrip(text.slice(lineStart), 'strip') === '';
    if (sign === '-') text = pythonStrip(text, 'rstrip');
    else if (sign !== '+' && opener !== '{' && indented) text = text.slice(0, lineStart);
    if (text) add('data', text);
  };

  const addTag = (opener: '{' | '%') => {
    add('symbol', `{${opener}`);
    let depth = 0;
    for (skipSpace(); depth > 0 || !close(CLOSES[opener]); skipSpace()) {
      const [kind, pattern] = PATTERNS.find(([, each]) => find(each)) ?? [];
      if (!kind || !pattern) throw fail(at < source.length ? `unexpected ${source[at]}` : 'a tag is not closed');
      const text = take(pattern);
      if (kind === 'symbol') depth += Number('([{'.includes(text)) - Number(')]}'.includes(text));
      add(kind, kind === 'string' ? unquote(text) : text);
    }
    add('symbol', opener === '{' ? '}}' : '%}');
  };

  for (let tag = find(/\{([{%#])([-+]?)/g); tag; tag = find(/\{([{%#])([-+]?)/g)) {
    addData(tag);
    if (close(/\{%[-+]?\s*raw\s*-?%\}/y)) {
      const end = find(/\{(%)([-+]?)\s*endraw\s*(?=[-+]?%\})/g);
      if (!end) throw fail('raw is not closed');
      addData(end);
      advance(end[0].length);
      close(CLOSES['%']);
      continue;
    }
    advance(tag[0].length);
    if (tag[1] !== '#') addTag(tag[1] as '{' | '%');
    else if (!close(CLOSES['#'])) throw fail('a comment is not closed');
  }
  if (at < source.length) add('data', advance(source.length - at));
  add('end', 'the end of the template');
  return tokens;
}

/** jinja2 writes what is not ASCII as escapes first, so a backslash before such a character escapes that backslash. */
function unquote(literal: string): string {
  const ascii = literal.slice(1, -1).replace(/\P{ASCII}/gu, hexEscape);
  return ascii.replace(
    /\\(?:([0-7]{1,3})|(x\p{AHex}{2}|u\p{AHex}{4}|U\p{AHex}{8})|(.))/gsu,
    (whole, octal, hex, other) => {
      if (other === undefined)
        return String.fromCodePoint(octal ? Number.parseInt(octal, 8) : Number.parseInt(hex.slice(1), 16));
      if ('xuUN'.includes(other)) throw unsupported(`this escape ${whole} in a string`);
      return ESCAPES[other] ?? (`\\'"`.includes(other) ? other : whole);
    },
  );
}
