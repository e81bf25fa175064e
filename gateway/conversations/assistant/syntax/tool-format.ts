import type { Tool } from '../../../resources/text/conversation.js';
import { markersOf, type Syntax, shapesOf } from './pieces.js';
import { joined, row, type Shape, sequence, tag } from './shapes.js';

/** How a model family writes calls. The parser, the streaming and the grammar all follow from it. */
export interface ToolFormat {
  /** What `--tool-call-parser` takes for it: vLLM's names, then SGLang's. */
  names: string[];
  /** Whether a chat template is this family's. */
  recognises(template: string): boolean;
  /** The texts at which calls begin. */
  triggers: string[];
  /** What calls without a marker begin with. At the start of a message they need no trigger. */
  bare?: string[];
  /** What stands around a row of calls, if anything does. */
  list?: { open: Syntax; close: Syntax };
  call: Syntax;
  separator: string;
  /** A grammar allows only one call. */
  single?: boolean;
  /** The ID for a call whose model wrote none, if the usual one will not do. `index` counts the conversation's calls. */
  callId?(call: { usual: string; name: string; index: number }): string;
}

export const formatMarkers = ({ triggers, list, call }: ToolFormat) =>
  markersOf([...triggers, ...(list?.open ?? []), ...call, ...(list?.close ?? [])]);

/** The grammar for one call to any of `tools`, or for several. It always ends with a `row`. */
export function callsShape({ list, call, separator, single }: ToolFormat, tools: Tool[], parallel: boolean): Shape {
  const [any] = tools as [Tool];
  // XGrammar wants a separator, so the marker that begins each call may have to serve as one.
  const lead = separator ? '' : (shapesOf(call.slice(0, 1), any)[0] as string);
  const tags = tools.map((tool) => {
    const shapes = joined(shapesOf(call.slice(lead ? 1 : 0), tool));
    const begin = shapes.shift()?.value as string;
    const end = shapes.at(-1)?.value === undefined ? '' : shapes.pop()?.value;
    return tag(begin, sequence(...shapes), end ?? '');
  });
  const calls = row(tags, separator || lead, parallel && !single);
  const [open = '', close = ''] = [list?.open, list?.close].map((syntax) => shapesOf(syntax ?? [], any).join(''));
  return close ? row([tag(open + lead, calls, close)]) : sequence(open + lead, calls);
}
