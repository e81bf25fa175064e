import { limitRules } from './compile-cost.js';

/** The rules of an EBNF grammar that is being written. Their names keep clear of those in a client's own EBNF. */
export class Rules {
  /** How many costly states its automata have, as `wholeMatch` counts them. */
  wideStates = 0;
  private readonly names = new Map<string, string>();
  private readonly lines: string[] = [];

  /** The name of the rule for `key`. `body` is called once, and may refer to the rule itself. */
  define(key: string, body: (name: string) => string): string {
    let name = this.names.get(key);
    if (!name) {
      name = `tokenwire_${this.names.size}`;
      this.names.set(key, name);
      limitRules(this.names.size);
      this.lines.push(`${name} ::= ${body(name)}`);
    }
    return name;
  }

  /** A name for an expression that is used more than once. */
  name(expression: string): string {
    return this.define(expression, () => expression);
  }

  toString(): string {
    return this.lines.join('\n');
  }
}
