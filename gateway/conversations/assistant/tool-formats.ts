import type { Model } from '../../generation/model.js';
import { anyObject } from '../../generation/settings/structured-output.js';
import { RawJson } from '../../ground/json/stringify.js';
import type { Tool } from '../../resources/text/conversation.js';

/** How a model family writes a call: a JSON object with the tool's name and arguments, between markers or bare. */
export interface ToolFormat {
  open: string;
  close: string;
  /** A bare call is the whole message, and its opening marker is optional. */
  bare: boolean;
  argumentsKey: string;
}

const formats = {
  hermes: { open: '<tool_call>', close: '</tool_call>', bare: false, argumentsKey: 'arguments' },
  llama3_json: { open: '<|python_tag|>', close: '', bare: true, argumentsKey: 'parameters' },
} satisfies Record<string, ToolFormat>;

export type ToolCallParser = keyof typeof formats | 'auto' | 'none';

/** The operator's choice, or else the format in which the chat template writes past calls. */
export function toolFormatOf(model: Model, chosen: ToolCallParser): ToolFormat | undefined {
  if (chosen !== 'auto') return chosen === 'none' ? undefined : formats[chosen];
  const source = model.template.source(true);
  // Some templates put XML, not JSON, between the same markers.
  if (source.includes(formats.hermes.open)) return /<function=|<arg_key>/.test(source) ? undefined : formats.hermes;
  return /"parameters\\?": /.test(source) ? formats.llama3_json : undefined;
}

/** An XGrammar structural format for one call to any of `tools`, or for several. */
export function callsFormat(format: ToolFormat, tools: Tool[], parallel: boolean) {
  const [before, after] = format.bare ? ['', ''] : [`${format.open}\n`, `\n${format.close}`];
  return {
    type: 'tags_with_separator',
    tags: tools.map((tool) => ({
      type: 'tag',
      begin: `${before}{"name": ${JSON.stringify(tool.name)}, "${format.argumentsKey}": `,
      content: { type: 'json_schema', json_schema: argumentsSchema(tool) },
      end: `}${after}`,
    })),
    separator: '\n',
    at_least_one: true,
    stop_after_first: !parallel || format.bare,
  };
}

/** Arguments are an object, even where a tool's schema does not say so. */
function argumentsSchema({ parameters }: Tool): RawJson {
  if (!parameters) return new RawJson('{"type": "object", "properties": {}, "additionalProperties": false}');
  return Object.keys(JSON.parse(parameters.text)).length > 0 ? parameters : new RawJson(anyObject);
}
