import { jsonCall } from '../syntax/json-pieces.js';
import { usually } from '../syntax/pieces.js';
import type { ToolFormat } from '../syntax/tool-format.js';

/** Granite 3. Granite 4 writes as Hermes does. */
export const granite: ToolFormat = {
  names: ['granite'],
  recognises: (template) => template.includes('<|start_of_role|>') && !template.includes('</tool_call>'),
  triggers: ['<|tool_call|>', '<tool_call>'],
  bare: ['['],
  list: { open: [usually('<|tool_call|>', '<tool_call>'), usually('[')], close: [']'] },
  call: [jsonCall('arguments')],
  separator: ', ',
};
