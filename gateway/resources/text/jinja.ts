// @huggingface/jinja's declarations do not resolve under Node's module rules, so the parts used here are typed here.
import * as library from '@huggingface/jinja';

export interface JinjaValue {
  type: string;
  value: string | number | boolean | JinjaValue[] | Map<string, JinjaValue> | undefined;
}

export interface Statement {
  type: string;
}

export interface Environment {
  variables: Map<string, JinjaValue>;
  /** Converts a plain value, and declares it. */
  set(name: string, value: unknown): JinjaValue;
}

interface Interpreter {
  run(program: Statement): JinjaValue;
  evaluate(statement: Statement | undefined, environment: Environment): JinjaValue;
}

export const Environment: new () => Environment = library.Environment;
export const Interpreter: new (environment: Environment) => Interpreter = library.Interpreter;
