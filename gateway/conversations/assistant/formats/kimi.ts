import { jsonArguments } from '../syntax/json-pieces.js';
import { closing, name, type Piece, usually } from '../syntax/pieces.js';
import { regex } from '../syntax/shapes.js';
import type { ToolFormat } from '../syntax/tool-format.js';

const begin = '<|tool_call_begin|>';
const sectionEnd = '<|tool_calls_section_end|>';

/** The name is part of the call's ID, by which the template heads its result. */
const header: Piece = {
  *read(input, call) {
    if (!(yield* name.read(input, call))) return false;
    if (/:\d+$/.test(call.name)) call.id = call.name;
    call.name = call.name.replace(/^functions\.|:\d+$/g, '');
    return call.name !== '';
  },
  shapes: (tool) => [`functions.${tool.name}:`, regex(String.raw`\d{1,5}`)],
  markers: [],
};

export const kimiK2: ToolFormat = {
  names: ['kimi_k2'],
  recognises: (template) => template.includes('<|tool_calls_section_begin|>'),
  triggers: ['<|tool_calls_section_begin|>', begin],
  list: { open: [usually('<|tool_calls_section_begin|>')], close: [sectionEnd] },
  call: [begin, header, '<|tool_call_argument_begin|>', jsonArguments, closing('<|tool_call_end|>', begin, sectionEnd)],
  separator: '',
  callId: (call) => `functions.${call.name}:${call.index}`,
};
