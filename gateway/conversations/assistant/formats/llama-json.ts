import { jsonCall } from '../syntax/json-pieces.js';
import { sometimes } from '../syntax/pieces.js';
import type { ToolFormat } from '../syntax/tool-format.js';

export const llamaJson: ToolFormat = {
  names: ['llama3_json', 'llama4_json', 'llama3'],
  recognises: (template) => /\{\\?"name\\?": (?:(?!description).){0,200}"parameters\\?": /s.test(template),
  triggers: ['<|python_tag|>', '{"name"', '{"type": "function"'],
  bare: ['{'],
  list: { open: [sometimes('<|python_tag|>')], close: [] },
  call: [jsonCall('parameters')],
  separator: '; ',
  single: true,
};
