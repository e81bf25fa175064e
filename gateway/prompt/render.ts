// Runs on a text thread.
import { Template } from '@huggingface/jinja';
import { type Node, parseTree } from 'jsonc-parser';
import { LRUCache } from 'lru-cache';
import { Environment, Interpreter, type JinjaValue, type Statement } from './jinja.js';
import { dumps, fromJson, jinjaValue } from './python-json.js';

interface FilterExpression extends Statement {
  operand: Statement;
  filter: {
    value?: string;
    callee?: { value: string };
    args?: (Statement & { key?: { value: string }; value?: Statement })[];
  };
}

/** The library's `tojson` writes numbers as JavaScript does. */
class PythonInterpreter extends Interpreter {
  override evaluate(statement: Statement | undefined, environment: Environment): JinjaValue {
    if (statement?.type !== 'FilterExpression') return super.evaluate(statement, environment);
    const { operand, filter } = statement as FilterExpression;
    if ((filter.callee ?? filter).value !== 'tojson') return super.evaluate(statement, environment);

    const [ensureAscii, indent, separators, sortKeys] = ['ensure_ascii', 'indent', 'separators', 'sort_keys'].map(
      (name, position) => {
        const argument = filter.args?.find(({ key }, index) => (key ? key.value === name : index === position));
        return this.evaluate(argument?.key ? argument.value : argument, environment).value;
      },
    );
    return jinjaValue(
      dumps(this.evaluate(operand, environment), {
        ensureAscii: Boolean(ensureAscii),
        indent: typeof indent === 'number' ? ' '.repeat(indent) : typeof indent === 'string' ? indent : undefined,
        separators: Array.isArray(separators) ? [String(separators[0]), String(separators[1])] : undefined,
        sortKeys: Boolean(sortKeys),
      }),
    );
  }
}

const templates = new LRUCache<string, Template>({ max: 4, memoMethod: (source) => new Template(source) });

/** The library gives its globals only to `Template.render`, which cannot take exact values. */
const globals = {
  ...{ true: true, false: false, none: null, True: true, False: false, None: null },
  raise_exception(message: string) {
    throw new Error(message);
  },
  range: (...bounds: number[]) => JSON.parse(new Template('{{ range(*bounds) | tojson }}').render({ bounds })),
  strftime_now: (format: string) => new Template('{{ strftime_now(format) }}').render({ format }),
};

/** `variables` are JSON objects, and a later one's keys replace an earlier one's. */
export function render({ source, variables }: { source: string; variables: string[] }): string {
  const environment = new Environment();
  for (const json of variables) {
    const values = fromJson(parseTree(json) as Node, json).value as Map<string, JinjaValue>;
    for (const [name, value] of values) environment.variables.set(name, value);
  }
  for (const [name, value] of Object.entries(globals)) environment.variables.set(name, jinjaValue(value));
  return String(new PythonInterpreter(environment).run(templates.memo(source).parsed).value);
}
