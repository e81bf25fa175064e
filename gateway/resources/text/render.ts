import { Template } from '@huggingface/jinja';
import { type Node, parseTree } from 'jsonc-parser';
import { LRUCache } from 'lru-cache';
import { Environment, Interpreter, type JinjaValue, type Statement } from './jinja.js';
import { dumps, fromJson, jinjaValue } from './python-json.js';
import { pythonStrip, type StripMethod } from './python-strip.js';

interface FilterExpression extends Statement {
  operand: Statement;
  filter: {
    value?: string;
    callee?: { value: string };
    args?: (Statement & { key?: { value: string }; value?: Statement })[];
  };
}

interface CallExpression extends Statement {
  callee: { object?: Statement; property?: { value: string } };
  args: Statement[];
}

/** The library's `tojson` writes numbers as JavaScript does, and its `strip` is JavaScript's `trim`. */
class PythonInterpreter extends Interpreter {
  override evaluate(statement: Statement | undefined, environment: Environment): JinjaValue {
    return this.asInPython(statement, environment) ?? super.evaluate(statement, environment);
  }

  private asInPython(statement: Statement | undefined, environment: Environment): JinjaValue | undefined {
    if (statement?.type === 'FilterExpression') {
      const { operand, filter } = statement as FilterExpression;
      const name = (filter.callee ?? filter).value;
      if (name === 'tojson') return this.tojson(statement as FilterExpression, environment);
      if (name === 'trim') return this.strip(operand, 'strip', filter.args?.[0], environment);
    } else if (statement?.type === 'CallExpression') {
      const { callee, args } = statement as CallExpression;
      const name = callee.property?.value;
      if (name === 'strip' || name === 'lstrip' || name === 'rstrip') {
        return this.strip(callee.object, name, args[0], environment);
      }
    }
    return undefined;
  }

  private strip(
    operand: Statement | undefined,
    method: StripMethod,
    argument: Statement | undefined,
    environment: Environment,
  ) {
    const text = this.evaluate(operand, environment).value;
    if (typeof text !== 'string') return undefined;
    const characters = this.evaluate(argument, environment).value;
    return jinjaValue(pythonStrip(text, method, typeof characters === 'string' ? characters : undefined));
  }

  private tojson({ operand, filter }: FilterExpression, environment: Environment): JinjaValue {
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
