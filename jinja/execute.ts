// Runs statements, and gathers what they write.
import { equal } from './comparison.js';
import { call, evaluate, evaluateArguments, Scope } from './evaluate.js';
import { filterNamed } from './filters.js';
import { str } from './printing.js';
import type { Frame, Macro, Statement, Target } from './syntax.js';
import {
  Attributes,
  type Callable,
  Collection,
  Dict,
  isTrue,
  iterate,
  misuse,
  Undefined,
  type Value,
  withParameters,
} from './values.js';

type Jump = 'break' | 'continue' | undefined;
type Loop = Extract<Statement, { kind: 'for' }>;

/** An error that needs no line number: it has one, or the template has raised it itself. */
export class TemplateError extends Error {}

/** The text of a frame, given a new scope with its starting variables. */
export function textOfFrame(frame: Frame, scope: Scope): string {
  const output: string[] = [];
  enter(frame, scope, output);
  return output.join('');
}

function enter({ body, hidden }: Frame, scope: Scope, output: string[]): Jump {
  for (const name of hidden) scope.variables.set(name, new Undefined(`'${name}' is undefined`));
  return run(body, scope, output);
}

function run(statements: Statement[], scope: Scope, output: string[]): Jump {
  for (const statement of statements) {
    try {
      const jump = execute(statement, scope, output);
      if (jump) return jump;
    } catch (error) {
      throw error instanceof TemplateError
        ? error
        : new TemplateError(`line ${statement.line}: ${(error as Error).message}`);
    }
  }
  return undefined;
}

function execute(node: Statement, scope: Scope, output: string[]): Jump {
  switch (node.kind) {
    case 'break':
    case 'continue':
      return node.kind;
    case 'if':
      return run(isTrue(evaluate(node.test, scope)) ? node.body : node.otherwise, scope, output);
    case 'for':
      return loop(node, evaluate(node.items, scope), 0, scope, output);
    case 'with': {
      const inner = new Scope(scope);
      for (const [target, value] of node.bindings) assign(target, evaluate(value, scope), inner);
      return enter(node.frame, inner, output);
    }
    case 'capture': {
      const [inner, captured]: [Scope, string[]] = [new Scope(scope), []];
      const jump = enter(node.frame, inner, captured);
      if (jump) return jump;
      let value: Value = captured.join('');
      for (const { name, args } of node.filters) value = filterNamed(name)(...evaluateArguments(args, inner, value));
      if (node.target) assign(node.target, value, scope);
      else output.push(str(value));
      break;
    }
    case 'data':
      output.push(node.text);
      break;
    case 'output':
      output.push(str(evaluate(node.value, scope)));
      break;
    case 'set':
      assign(node.target, evaluate(node.value, scope), scope);
      break;
    case 'macro':
      scope.variables.set(node.macro.name, define(node.macro, scope));
      break;
    case 'call': {
      const [args, keywords] = evaluateArguments(node.args, scope);
      output.push(str(call(evaluate(node.callee, scope), args, keywords.set('caller', define(node.caller, scope)))));
    }
  }
  return undefined;
}

function assign(target: Target, value: Value, scope: Scope): void {
  if (typeof target === 'string') scope.variables.set(target, value);
  else if (Array.isArray(target)) {
    const items = [...iterate(value)];
    if (items.length !== target.length) throw new Error(`cannot unpack ${items.length} values into ${target.length}`);
    for (const [at, inner] of target.entries()) assign(inner, items[at] as Value, scope);
  } else {
    const owner = scope.get(target.namespace);
    if (!(owner instanceof Attributes && owner.fields instanceof Map))
      throw misuse('only a namespace takes attributes, not', owner);
    owner.fields.set(target.attribute, value);
  }
}

/** Each turn starts from the variables outside the loop, so only a namespace carries anything over. */
function loop(node: Loop, given: Value, depth: number, scope: Scope, output: string[]): Jump {
  const scopeFor = (item: Value) => {
    const inner = new Scope(scope);
    assign(node.target, item, inner);
    return inner;
  };
  // The test comes just before each turn, which may have changed what it reads, unless a turn looks ahead.
  const source = iterate(given)[Symbol.iterator]();
  const items: Value[] = [];
  const has = (index: number) => {
    while (index >= items.length) {
      const { done, value } = source.next();
      if (done) return false;
      if (!node.test || isTrue(evaluate(node.test, scopeFor(value)))) items.push(value);
    }
    return true;
  };
  let at = 0;
  let last: Value | undefined;
  const length = () => (has(Infinity) ? 0 : items.length);
  const fields: Record<string, () => Value> = {
    index: () => BigInt(at + 1),
    index0: () => BigInt(at),
    revindex: () => BigInt(length() - at),
    revindex0: () => BigInt(length() - at - 1),
    first: () => at === 0,
    last: () => !has(at + 1),
    length: () => BigInt(length()),
    depth: () => BigInt(depth + 1),
    depth0: () => BigInt(depth),
    previtem: () => (at > 0 ? (items[at - 1] as Value) : new Undefined('there is no previous item')),
    nextitem: () => (has(at + 1) ? (items[at + 1] as Value) : new Undefined('there is no next item')),
    cycle: () => (args) => args[at % args.length] as Value,
    changed: () => (args) => {
      const before = last;
      last = args;
      return before === undefined || !equal(before, args);
    },
  };
  const recurse = withParameters('iterable', (inner) => {
    if (!node.recursive) throw new Error('the loop is not marked as recursive');
    const nested: string[] = [];
    loop(node, inner, depth + 1, scope, nested);
    return nested.join('');
  });
  const context = new Attributes(
    'LoopContext',
    { get: (name) => (Object.hasOwn(fields, name) ? fields[name]?.() : undefined) },
    recurse,
  );

  // As in jinja2, `else` runs unless some turn has reached its end.
  let completed = false;
  for (; has(at); at++) {
    const inner = scopeFor(items[at] as Value);
    inner.variables.set('loop', context);
    const jump = enter(node.frame, inner, output);
    if (jump === 'break') break;
    completed ||= !jump;
  }
  return node.otherwise && !completed ? enter(node.otherwise, new Scope(scope), output) : undefined;
}

function define(macro: Macro, scope: Scope): Callable {
  const { name, parameters, reads } = macro;
  return (args, given) => {
    const inner = new Scope(scope);
    const keywords = new Map(given);
    const take = (keyword: string) => {
      const value = keywords.get(keyword);
      keywords.delete(keyword);
      return value;
    };
    const values = parameters.map(([parameter], at) => (at < args.length ? args[at] : take(parameter)));
    const bind = (parameter: string, value: Value | undefined) =>
      inner.variables.set(
        parameter,
        value === undefined ? new Undefined(`${name} was not given '${parameter}'`) : value,
      );
    if (reads.has('caller')) bind('caller', take('caller'));
    for (const [at, [parameter]] of parameters.entries()) bind(parameter, values[at]);
    if (reads.has('varargs')) bind('varargs', new Collection('tuple', args.slice(parameters.length)));
    else if (args.length > parameters.length)
      throw new Error(`the macro ${name} takes ${parameters.length} arguments at most`);
    if (reads.has('kwargs')) bind('kwargs', new Dict(keywords));
    else if (keywords.size > 0)
      throw new Error(`the macro ${name} takes no keyword argument '${[...keywords.keys()][0]}'`);
    for (const [at, [parameter, fallback]] of parameters.entries()) {
      if (values[at] === undefined && fallback) bind(parameter, evaluate(fallback, inner));
    }
    return textOfFrame(macro, inner);
  };
}
