// The value of an expression.
import { calculate } from './arithmetic.js';
import { comparisons } from './comparison.js';
import { filterNamed } from './filters.js';
import { getAttribute, getItem, getSlice } from './lookup.js';
import { str } from './printing.js';
import type { Arguments, Expression } from './syntax.js';
import { testNamed } from './tests.js';
import {
  Attributes,
  Collection,
  Dict,
  expectText,
  isTrue,
  iterate,
  type Keywords,
  misuse,
  numberOf,
  Undefined,
  type Value,
} from './values.js';

export class Scope {
  readonly variables = new Map<string, Value>();

  constructor(private readonly outer?: Scope) {}

  get(name: string): Value {
    const value = this.variables.get(name);
    if (value !== undefined) return value;
    return this.outer ? this.outer.get(name) : new Undefined(`'${name}' is undefined`);
  }
}

export function evaluate(node: Expression, scope: Scope): Value {
  const value = (inner: Expression) => evaluate(inner, scope);
  switch (node.kind) {
    case 'constant':
      return node.value;
    case 'name':
      return scope.get(node.name);
    case 'list':
      return node.items.map(value);
    case 'tuple':
      return new Collection('tuple', node.items.map(value));
    case 'concat':
      return node.items.map(value).map(str).join('');
    case 'dict':
      return new Dict(node.pairs.map(([key, item]) => [value(key), value(item)]));
    case 'attribute':
      return getAttribute(value(node.owner), node.name);
    case 'item':
      return getItem(value(node.owner), value(node.key));
    case 'slice': {
      const owner = value(node.owner);
      const [start = null, stop = null, step = null] = node.bounds.map((bound) => bound && value(bound));
      return getSlice(owner, start, stop, step);
    }
    case 'call':
      return call(value(node.callee), ...evaluateArguments(node.args, scope));
    case 'filter':
    case 'test':
      return (node.kind === 'filter' ? filterNamed : testNamed)(node.name)(
        ...evaluateArguments(node.args, scope, value(node.operand)),
      );
    case 'not':
      return !isTrue(value(node.operand));
    case 'negative':
    case 'positive': {
      const operand = value(node.operand);
      const number = numberOf(operand);
      if (number === undefined) throw misuse('cannot put a sign before', operand);
      return node.kind === 'negative' ? -number : number;
    }
    case 'and':
    case 'or': {
      const left = value(node.left);
      return isTrue(left) === (node.kind === 'or') ? left : value(node.right);
    }
    case 'arithmetic':
      return calculate(node.operator, value(node.left), value(node.right));
    case 'comparison': {
      let left = value(node.first);
      return node.links.every(([operator, next]) => {
        const before = left;
        left = value(next);
        return comparisons[operator](before, left);
      });
    }
    case 'conditional':
      if (isTrue(value(node.test))) return value(node.value);
      return node.otherwise ? value(node.otherwise) : new Undefined('an inline if was false, and has no else');
  }
}

export function evaluateArguments(args: Arguments, scope: Scope, ...leading: Value[]): [Value[], Keywords] {
  const positional = [...leading, ...args.positional.map((each) => evaluate(each, scope))];
  const keywords: Keywords = new Map(args.keywords.map(([name, each]) => [name, evaluate(each, scope)]));
  if (args.spread) for (const item of iterate(evaluate(args.spread, scope))) positional.push(item);
  const spread = args.spreadKeywords && evaluate(args.spreadKeywords, scope);
  if (spread instanceof Dict) for (const [name, item] of spread.entries()) keywords.set(expectText(name), item);
  else if (spread !== undefined) throw misuse('** needs a dict, not', spread);
  return [positional, keywords];
}

export function call(callee: Value, args: Value[], keywords: Keywords): Value {
  const body = callee instanceof Attributes ? callee.call : callee;
  if (typeof body !== 'function') throw misuse('cannot call', callee);
  return body(args, keywords);
}
