// What the formats that write arguments one by one have in common.
import type { JsonPath } from '../../../ground/json/source-index.js';
import type { Branch, Parameters } from './parameters.js';
import { either, json, optional, type Shape, sequence, textWithout } from './shapes.js';

export interface ArgumentShapes {
  one(key: string, path: JsonPath): Shape;
  separator: string;
  /** For a schema that names no property. */
  any: Shape;
}

/** The arguments in the schema's order, each of which may be left out unless it is required. */
export function argumentsShape(forms: Branch[], { one, separator, any }: ArgumentShapes): Shape {
  const shapes = forms.flatMap(({ keywords, properties, required }) => {
    const unnamed = required.filter((key) => !properties.has(String(key))).map(String);
    const paths = [...properties, ...unnamed.map((key): [string, JsonPath] => [key, ['additionalProperties']])];
    if (paths.length === 0) return (keywords.additionalProperties ?? !keywords.properties) ? any : '';
    const all = paths.map(([key, path]) => ({ shape: one(key, path), needed: required.includes(key) }));
    const from = (start: number) =>
      all.slice(start).map(({ shape, needed }) => (needed ? sequence : optional)(separator, shape));
    if (!separator) return sequence(...from(0));
    // The first that is written has no separator.
    const firstNeeded = all.findIndex(({ needed }) => needed);
    const firsts = firstNeeded < 0 ? all : all.slice(0, firstNeeded + 1);
    const rows = firsts.map(({ shape }, index) => sequence(shape, ...from(index + 1)));
    return firstNeeded < 0 ? [...rows, ''] : rows;
  });
  return either(...shapes);
}

/** A value as JSON. Many templates write a lone boolean as Python does, so their models may. */
export function valueShape(parameters: Parameters, path: JsonPath): Shape {
  const [only, ...others] = parameters.branchesAt(path);
  const { type, enum: values, const: value } = only?.keywords ?? {};
  const isBoolean = others.length === 0 && type === 'boolean' && values === undefined && value === undefined;
  return isBoolean ? either('true', 'false', 'True', 'False') : json(parameters.schemaAt(path));
}

export const toJson = (value: unknown) =>
  JSON.stringify(value, (_, each) => (typeof each === 'bigint' ? Number(each) : each));

/** What goes before an argument's value in the JSON text. */
export const memberStart = (key: string, index: number) => `${index > 0 ? ', ' : '{'}${JSON.stringify(key)}: `;

export const objectEnd = (members: number) => (members > 0 ? '}' : '{}');

/** A longer limit on a string would make the grammar too large. */
const longestBound = 256;

/** For a string without escapes, which `close` ends. */
export function stringPattern({ keywords: { pattern, minLength, maxLength } }: Branch, close: string): string {
  const whole =
    typeof pattern === 'string' && !/\(\?[=!<]|\\[bBpP1-9]/.test(pattern) && /^\^([^^$]|\[\^)*\$$/.test(pattern);
  if (whole) return pattern.slice(1, -1);
  const least = typeof minLength === 'number' ? Math.min(minLength, longestBound) : 0;
  const bounded = typeof maxLength === 'number' && maxLength <= longestBound;
  return bounded ? `[^${close[0]}]{${least},${maxLength}}` : textWithout(close, least);
}
