// jinja2's statements, with the two extensions that transformers turns on: loop controls and `generation`.
import { ExpressionParser } from './expression-parser.js';
import { tokenize } from './lexer.js';
import type { Application, Expression, Frame, Macro, Statement, Target } from './syntax.js';

/** What is known of a frame's variables while it is parsed. */
interface Names {
  used: Set<string>;
  assignedFirst: string[];
  /** How many `if`s are open in it. */
  branches: number;
  /** What it and the frames within it read. */
  reads: Set<string>;
}

export function parse(source: string): Frame & Pick<Macro, 'reads'> {
  return new Parser(source).template();
}

class Parser {
  private readonly tokens: ExpressionParser;
  private readonly open: Names[] = [];
  private readonly frames: [Frame, Names, outer: Names[]][] = [];
  /** The tag that ended the last body. */
  private ended = '';

  constructor(source: string) {
    this.tokens = new ExpressionParser(tokenize(source), (name) => {
      this.open.at(-1)?.used.add(name);
      for (const { reads } of this.open) reads.add(name);
    });
  }

  template() {
    const root = this.frame([]);
    for (const [frame, { assignedFirst }, outer] of this.frames) {
      frame.hidden.push(...assignedFirst.filter((name) => !outer.some(({ used }) => used.has(name))));
    }
    return root;
  }

  /** `bound` are the variables that it starts with. */
  private frame(ends: string[], bound: Target = []): Frame & Pick<Macro, 'reads'> {
    const names: Names = { used: new Set(variablesOf(bound)), assignedFirst: [], branches: 0, reads: new Set() };
    this.open.push(names);
    const frame = { body: this.body(ends), hidden: [], reads: names.reads };
    this.open.pop();
    this.frames.push([frame, names, [...this.open]]);
    return frame;
  }

  private assign(target: Target): void {
    const { used, assignedFirst, branches } = this.open.at(-1) as Names;
    for (const name of variablesOf(target)) {
      if (!used.has(name) && branches === 0) assignedFirst.push(name);
      used.add(name);
    }
  }

  /** The rest of a tag and the statements after it, up to and including the name of a tag in `ends`. */
  private body(ends: string[]): Statement[] {
    const { tokens } = this;
    const statements: Statement[] = [];
    if (ends.length > 0) {
      tokens.accept(':');
      tokens.expect('%}');
    }
    for (;;) {
      const { kind, text, line } = tokens.next();
      if (kind === 'end' && ends.length === 0) return statements;
      if (kind === 'end') throw tokens.fail(`${ends.at(-1)} is missing`);
      if (kind === 'data') statements.push({ kind, text, line });
      else if (text === '{{') {
        statements.push({ kind: 'output', value: tokens.tuple(), line });
        tokens.expect('}}');
      } else {
        this.ended = tokens.name();
        if (ends.includes(this.ended)) return statements;
        statements.push(this.statement(this.ended, line));
        tokens.expect('%}');
      }
    }
  }

  private statement(tag: string, line: number): Statement {
    const { tokens } = this;
    switch (tag) {
      case 'if':
        return this.condition(line);
      case 'for':
        return this.loop(line);
      case 'break':
      case 'continue':
        return { kind: tag, line };
      case 'set': {
        const target = this.target();
        const statement: Statement = tokens.accept('=')
          ? { kind: 'set', target, value: tokens.tuple(), line }
          : { kind: 'capture', target, filters: this.filters(), frame: this.frame(['endset']), line };
        this.assign(target);
        return statement;
      }
      case 'filter':
        return {
          kind: 'capture',
          filters: [tokens.application(), ...this.filters()],
          frame: this.frame(['endfilter']),
          line,
        };
      case 'generation':
        return { kind: 'capture', filters: [], frame: this.frame(['endgeneration']), line };
      case 'with': {
        const bindings: [Target, Expression][] = [];
        while (!tokens.sees(['%}'])) {
          const target = this.target();
          tokens.expect('=');
          bindings.push([target, tokens.expression()]);
          tokens.accept(',');
        }
        return {
          kind: 'with',
          bindings,
          frame: this.frame(
            ['endwith'],
            bindings.map(([target]) => target),
          ),
          line,
        };
      }
      case 'macro': {
        const name = tokens.name();
        this.assign(name);
        return { kind: 'macro', macro: this.macro(name, this.parameters(), 'endmacro'), line };
      }
      case 'call': {
        const parameters = tokens.sees(['(']) ? this.parameters() : [];
        const call = tokens.expression();
        if (call.kind !== 'call') throw tokens.fail('expected a call');
        return { ...call, caller: this.macro('caller', parameters, 'endcall'), line };
      }
      default:
        throw tokens.fail(`the tag ${tag} is ${/^(end|else$|elif$)/.test(tag) ? 'out of place' : 'not supported'}`);
    }
  }

  private condition(line: number): Statement {
    const names = this.open.at(-1) as Names;
    const test = this.tokens.tuple(false);
    names.branches++;
    const body = this.body(['elif', 'else', 'endif']);
    const otherwise =
      this.ended === 'elif'
        ? [this.condition(this.tokens.peek().line)]
        : this.ended === 'else'
          ? this.body(['endif'])
          : [];
    names.branches--;
    return { kind: 'if', test, body, otherwise, line };
  }

  private loop(line: number): Statement {
    const { tokens } = this;
    const target = this.target();
    tokens.expect('in');
    const items = tokens.tuple(false);
    const test = tokens.accept('if') ? tokens.expression() : undefined;
    const recursive = Boolean(tokens.accept('recursive'));
    const frame = this.frame(['else', 'endfor'], [target, 'loop']);
    const otherwise = this.ended === 'else' ? this.frame(['endfor']) : undefined;
    return { kind: 'for', target, items, test, recursive, frame, otherwise, line };
  }

  private target(): Target {
    const { tokens } = this;
    const one = (): Target => {
      if (tokens.accept('(')) {
        const inner = this.target();
        tokens.expect(')');
        return inner;
      }
      const name = tokens.name();
      return tokens.accept('.') ? { namespace: name, attribute: tokens.name() } : name;
    };
    const targets = [one()];
    if (!tokens.sees([','])) return targets[0] as Target;
    while (tokens.accept(',') && !tokens.sees([')', 'in', '='])) targets.push(one());
    return targets;
  }

  private filters(): Application[] {
    const filters = [];
    while (this.tokens.accept('|')) filters.push(this.tokens.application());
    return filters;
  }

  private parameters(): Macro['parameters'] {
    const { tokens } = this;
    tokens.expect('(');
    return tokens.until(')', () => [tokens.name(), tokens.accept('=') ? tokens.expression() : undefined]);
  }

  private macro(name: string, parameters: Macro['parameters'], end: string): Macro {
    return {
      name,
      parameters,
      ...this.frame(
        [end],
        parameters.map(([parameter]) => parameter),
      ),
    };
  }
}

function variablesOf(target: Target): string[] {
  return Array.isArray(target) ? target.flatMap(variablesOf) : typeof target === 'string' ? [target] : [];
}
