import { callsShape } from '#gateway/conversations/assistant/syntax/tool-format.js';
import { toolFormatOf } from '#gateway/conversations/assistant/tool-formats.js';
import { RawJson, stringifyJson } from '#gateway/ground/json/stringify.js';
import { grammar } from './grammar-walks.js';

/** A schema with four fields, whose names no other index has. */
export function fourFields(index) {
  const properties = {
    [`query_${index}`]: { type: 'string' },
    [`limit_${index}`]: { type: 'integer' },
    [`unit_${index}`]: { enum: ['metric', `local_${index}`] },
    [`tags_${index}`]: { type: 'array', items: { type: 'string' } },
  };
  return { type: 'object', properties, required: Object.keys(properties).slice(0, 2) };
}

/** The grammar that a gateway sends for `tool_choice: "required"`, with the tools `tool_0`, `tool_1` and so on. */
export function requiredCall(schemas, parser = 'hermes') {
  const tools = schemas.map((schema, index) => ({
    name: `tool_${index}`,
    parameters: new RawJson(JSON.stringify(schema)),
  }));
  const format = callsShape(toolFormatOf('', parser), tools, true);
  return grammar('STRUCTURAL_TAG', stringifyJson({ type: 'structural_tag', format }));
}

export const manyTools = (count, parser) =>
  requiredCall(
    Array.from({ length: count }, (_, index) => fourFields(index)),
    parser,
  );

/** A call to one of `manyTools`, as each model family's template writes it. */
export function callText(index, parser, values = { [`query_${index}`]: 'a grey cat', [`limit_${index}`]: 12 }) {
  const call = (key) => `{"name": "tool_${index}", "${key}": ${JSON.stringify(values)}}`;
  return parser === 'hermes' ? `<tool_call>\n${call('arguments')}\n</tool_call>` : call('parameters');
}
