import { jsonCall } from '../syntax/json-pieces.js';
import { closing } from '../syntax/pieces.js';
import type { ToolFormat } from '../syntax/tool-format.js';

export const hermes: ToolFormat = {
  names: ['hermes', 'qwen3_json', 'granite4', 'qwen', 'qwen25'],
  recognises: (template) => template.includes('<tool_call>'),
  triggers: ['<tool_call>'],
  call: ['<tool_call>\n', jsonCall('arguments'), closing('\n</tool_call>', '<tool_call>')],
  separator: '\n',
};
