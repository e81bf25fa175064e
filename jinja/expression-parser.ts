// jinja2's expressions, from the loosest binding to the tightest.
import type { Operator } from './arithmetic.js';
import type { Token } from './lexer.js';
import type { Application, Arguments, Comparison, Expression } from './syntax.js';
import type { Value } from './values.js';

const CONSTANTS = new Map<string, Value>(
  Object.entries({ true: true, True: true, false: false, False: false, none: null, None: null }),
);

export class ExpressionParser {
  private at = 0;

  /** `onRead` hears of every variable. */
  constructor(
    private readonly tokens: Token[],
    private readonly onRead: (name: string) => void,
  ) {}

  peek(ahead = 0): Token {
    return this.tokens[Math.min(this.at + ahead, this.tokens.length - 1)] as Token;
  }

  next(): Token {
    this.at++;
    return this.peek(-1);
  }

  /** Whether that token is one of these symbols or words. */
  sees(texts: string[], ahead = 0): boolean {
    const { kind, text } = this.peek(ahead);
    return (kind === 'symbol' || kind === 'name') && texts.includes(text);
  }

  accept(...texts: string[]): string | undefined {
    return this.sees(texts) ? this.next().text : undefined;
  }

  expect(text: string): void {
    if (!this.accept(text)) throw this.fail(`expected ${text}, not ${this.peek().text}`);
  }

  name(): string {
    if (this.peek().kind !== 'name') throw this.fail(`expected a name, not ${this.peek().text}`);
    return this.next().text;
  }

  fail(problem: string): Error {
    return new Error(`line ${this.peek().line}: ${problem}`);
  }

  /** Items with commas between them and perhaps after them, up to and including `close`. */
  until<Item>(close: string, item: () => Item): Item[] {
    const items: Item[] = [];
    while (!this.accept(close)) {
      items.push(item());
      if (!this.sees([close])) this.expect(',');
    }
    return items;
  }

  /** One expression, or several as a tuple. After `if` and `in`, an `if` is not theirs. */
  tuple(conditional = true): Expression {
    const item = () => (conditional ? this.expression() : this.or());
    const items = [item()];
    if (!this.sees([','])) return items[0] as Expression;
    while (this.accept(',') && !this.sees([')', '}}', '%}'])) items.push(item());
    return { kind: 'tuple', items };
  }

  expression(): Expression {
    let value = this.or();
    while (this.accept('if'))
      value = {
        kind: 'conditional',
        value,
        test: this.or(),
        otherwise: this.accept('else') ? this.expression() : undefined,
      };
    return value;
  }

  /** A filter's name and arguments, after its bar. */
  application(): Application {
    return { name: this.name(), args: this.accept('(') ? this.arguments() : { positional: [], keywords: [] } };
  }

  private or(): Expression {
    let left = this.and();
    while (this.accept('or')) left = { kind: 'or', left, right: this.and() };
    return left;
  }

  private and(): Expression {
    let left = this.not();
    while (this.accept('and')) left = { kind: 'and', left, right: this.not() };
    return left;
  }

  private not(): Expression {
    if (this.accept('not')) return { kind: 'not', operand: this.not() };
    const first = this.sum();
    const links: [Comparison, Expression][] = [];
    for (;;) {
      const negated = this.sees(['in'], 1) && this.accept('not');
      const operator = this.accept('==', '!=', '<', '<=', '>', '>=', 'in');
      if (!operator) return links.length > 0 ? { kind: 'comparison', first, links } : first;
      links.push([(negated ? 'not in' : operator) as Comparison, this.sum()]);
    }
  }

  private sum(): Expression {
    const power = () => this.arithmetic(['**'], () => this.unary(true));
    const product = () => this.arithmetic(['*', '/', '//', '%'], power);
    return this.arithmetic(['+', '-'], () => {
      const items = [product()];
      while (this.accept('~')) items.push(product());
      return items.length > 1 ? { kind: 'concat', items } : (items[0] as Expression);
    });
  }

  private arithmetic(operators: Operator[], operand: () => Expression): Expression {
    let left = operand();
    while (this.sees(operators))
      left = { kind: 'arithmetic', left, operator: this.next().text as Operator, right: operand() };
    return left;
  }

  private unary(withFilters: boolean): Expression {
    const sign = this.accept('-', '+');
    let operand = this.postfix(
      sign ? { kind: sign === '-' ? 'negative' : 'positive', operand: this.unary(false) } : this.primary(),
    );
    while (withFilters && this.sees(['|', 'is', '('])) {
      if (this.accept('|')) operand = { kind: 'filter', operand, ...this.application() };
      else if (this.accept('(')) operand = { kind: 'call', callee: operand, args: this.arguments() };
      else operand = this.test(operand);
    }
    return operand;
  }

  /** A test's one argument needs no parentheses. */
  private test(operand: Expression): Expression {
    this.expect('is');
    const negated = this.accept('not');
    const enclosed = this.sees(['('], 1);
    const test: Expression = { kind: 'test', operand, ...this.application() };
    const follows = this.peek().kind === 'symbol' ? this.sees(['[', '{']) : !this.sees(['else', 'or', 'and']);
    if (!enclosed && follows) test.args.positional.push(this.postfix(this.primary()));
    return negated ? { kind: 'not', operand: test } : test;
  }

  private postfix(owner: Expression): Expression {
    if (this.accept('(')) return this.postfix({ kind: 'call', callee: owner, args: this.arguments() });
    if (this.accept('[')) return this.postfix(this.subscript(owner));
    if (!this.accept('.')) return owner;
    if (this.peek().kind === 'integer') return this.postfix({ kind: 'item', owner, key: this.primary() });
    return this.postfix({ kind: 'attribute', owner, name: this.name() });
  }

  private subscript(owner: Expression): Expression {
    const bound = () => (this.sees([':', ']']) ? undefined : this.tuple());
    const bounds = [bound()];
    while (bounds.length < 3 && this.accept(':')) bounds.push(bound());
    this.expect(']');
    return bounds.length > 1
      ? { kind: 'slice', owner, bounds }
      : { kind: 'item', owner, key: bounds[0] ?? { kind: 'tuple', items: [] } };
  }

  private arguments(): Arguments {
    const args: Arguments = { positional: [], keywords: [] };
    this.until(')', () => {
      if (this.accept('*')) args.spread = this.expression();
      else if (this.accept('**')) args.spreadKeywords = this.expression();
      else if (!this.sees(['='], 1)) args.positional.push(this.expression());
      else {
        const name = this.name();
        this.expect('=');
        args.keywords.push([name, this.expression()]);
      }
    });
    return args;
  }

  private primary(): Expression {
    if (this.accept('[')) return { kind: 'list', items: this.until(']', () => this.expression()) };
    if (this.accept('{')) return { kind: 'dict', pairs: this.until('}', () => this.pair()) };
    if (this.accept('(')) {
      const inner: Expression = this.sees([')']) ? { kind: 'tuple', items: [] } : this.tuple();
      this.expect(')');
      return inner;
    }
    const { kind, text } = this.peek();
    if (kind === 'symbol' || kind === 'end') throw this.fail(`unexpected ${text}`);
    this.next();
    if (kind === 'string') {
      let value = text;
      while (this.peek().kind === 'string') value += this.next().text;
      return { kind: 'constant', value };
    }
    if (kind !== 'name')
      return { kind: 'constant', value: (kind === 'float' ? Number : BigInt)(text.replaceAll('_', '')) };
    if (CONSTANTS.has(text)) return { kind: 'constant', value: CONSTANTS.get(text) as Value };
    this.onRead(text);
    return { kind: 'name', name: text };
  }

  private pair(): [Expression, Expression] {
    const key = this.expression();
    this.expect(':');
    return [key, this.expression()];
  }
}
