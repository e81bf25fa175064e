// A parsed template.
import type { Operator } from './arithmetic.js';
import type { comparisons } from './comparison.js';
import type { Value } from './values.js';

export type Comparison = keyof typeof comparisons;

export interface Arguments {
  positional: Expression[];
  keywords: [string, Expression][];
  /** `*list` and `**dict`. */
  spread?: Expression;
  spreadKeywords?: Expression;
}

/** A filter or a test, without the value that it is applied to. */
export interface Application {
  name: string;
  args: Arguments;
}

export type Expression =
  | { kind: 'constant'; value: Value }
  | { kind: 'name'; name: string }
  | { kind: 'list' | 'tuple' | 'concat'; items: Expression[] }
  | { kind: 'dict'; pairs: [Expression, Expression][] }
  | { kind: 'attribute'; owner: Expression; name: string }
  | { kind: 'item'; owner: Expression; key: Expression }
  | { kind: 'slice'; owner: Expression; bounds: (Expression | undefined)[] }
  | { kind: 'call'; callee: Expression; args: Arguments }
  | ({ kind: 'filter' | 'test'; operand: Expression } & Application)
  | { kind: 'not' | 'negative' | 'positive'; operand: Expression }
  | { kind: 'and' | 'or'; left: Expression; right: Expression }
  | { kind: 'arithmetic'; operator: Operator; left: Expression; right: Expression }
  | { kind: 'comparison'; first: Expression; links: [Comparison, Expression][] }
  | { kind: 'conditional'; test: Expression; value: Expression; otherwise?: Expression };

/** A variable, several to unpack into, or an attribute of a namespace. */
export type Target = string | Target[] | { namespace: string; attribute: string };

/** Statements with variables of their own. */
export interface Frame {
  body: Statement[];
  /** Those that it assigns before it reads them. From its start they hide a variable that the template was given. */
  hidden: string[];
}

export interface Macro extends Frame {
  name: string;
  parameters: [name: string, fallback?: Expression][];
  /** Every name that its body reads. It takes `varargs`, `kwargs` and `caller` only if it reads them. */
  reads: Set<string>;
}

export type Statement = { line: number } & (
  | { kind: 'data'; text: string }
  | { kind: 'output'; value: Expression }
  | { kind: 'if'; test: Expression; body: Statement[]; otherwise: Statement[] }
  | {
      kind: 'for';
      target: Target;
      items: Expression;
      test?: Expression;
      recursive: boolean;
      frame: Frame;
      otherwise?: Frame;
    }
  | { kind: 'break' | 'continue' }
  | { kind: 'set'; target: Target; value: Expression }
  /** The frame's output goes through the filters, and into the target if there is one. */
  | { kind: 'capture'; target?: Target; filters: Application[]; frame: Frame }
  | { kind: 'with'; bindings: [Target, Expression][]; frame: Frame }
  | { kind: 'macro'; macro: Macro }
  | { kind: 'call'; callee: Expression; args: Arguments; caller: Macro }
);
