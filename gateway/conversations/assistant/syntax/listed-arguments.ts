// What the formats that write arguments one by one have in common.
import type { JsonPath } from '../../../ground/json/source-index.js';
import type { Tool } from '../../../resources/text/conversation.js';
import { Parameters } from './parameters.js';
import { either, json, optional, type Shape, sequence } from './shapes.js';

export interface ArgumentShapes {
  one(key: string, parameters: Parameters, path: JsonPath): Shape;
  separator: string;
  /** For a schema that names no property. */
  any: Shape;
}

/** The arguments in the schema's order, each of which may be left out unless it is required. */
export function argumentsShape(tool: Tool, { one, separator, any }: ArgumentShapes): Shape {
  const parameters = Parameters.of(tool);
  const forms = parameters.forms.flatMap(({ keywords, properties, required }) => {
    const unnamed = required.filter((key) => !properties.has(String(key))).map(String);
    const paths = [...properties, ...unnamed.map((key): [string, JsonPath] => [key, ['additionalProperties']])];
    if (paths.length === 0) return (keywords.additionalProperties ?? !keywords.properties) ? any : '';
    const all = paths.map(([key, path]) => ({ shape: one(key, parameters, path), needed: required.includes(key) }));
    const from = (start: number) =>
      all.slice(start).map(({ shape, needed }) => (needed ? sequence : optional)(separator, shape));
    if (!separator) return sequence(...from(0));
    // The first that is written has no separator.
    const firstNeeded = all.findIndex(({ needed }) => needed);
    const firsts = firstNeeded < 0 ? all : all.slice(0, firstNeeded + 1);
    const rows = firsts.map(({ shape }, index) => sequence(shape, ...from(index + 1)));
    return firstNeeded < 0 ? [...rows, ''] : rows;
  });
  return either(...forms);
}

/** A value as JSON. Many templates write a lone boolean as Python does, so their models may. */
export function valueShape(parameters: Parameters, path: JsonPath): Shape {
  const [only, ...others] = parameters.branchesAt(path);
  const { type, enum: values, const: value } = only?.keywords ?? {};
  const isBoolean = others.length === 0 && type === 'boolean' && values === undefined && value === undefined;
  return isBoolean ? either('true', 'false', 'True', 'False') : json(parameters.schemaAt(path));
}

/** What goes before an argument's value in the JSON text. */
export const memberStart = (key: string, index: number) => `${index > 0 ? ', ' : '{'}${JSON.stringify(key)}: `;

export const objectEnd = (members: number) => (members > 0 ? '}' : '{}');
