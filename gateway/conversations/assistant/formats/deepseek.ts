import { jsonArguments } from '../syntax/json-pieces.js';
import { closing, name, usually } from '../syntax/pieces.js';
import type { ToolFormat } from '../syntax/tool-format.js';

const begin = '<｜tool▁call▁begin｜>';
const end = closing('<｜tool▁call▁end｜>', begin, '<｜tool▁calls▁end｜>');
const section = {
  triggers: ['<｜tool▁calls▁begin｜>', begin],
  list: { open: [usually('<｜tool▁calls▁begin｜>')], close: ['<｜tool▁calls▁end｜>'] },
};

export const deepseekV3: ToolFormat = {
  names: ['deepseek_v3', 'deepseekv3'],
  recognises: (template) => template.includes(begin) && template.includes('```json'),
  ...section,
  call: [begin, 'function<｜tool▁sep｜>', name, usually('\n```json\n', '```'), jsonArguments, usually('\n```'), end],
  separator: '\n',
};

export const deepseekV31: ToolFormat = {
  names: ['deepseek_v31', 'deepseekv31'],
  recognises: (template) => template.includes(begin),
  ...section,
  call: [begin, name, '<｜tool▁sep｜>', jsonArguments, end],
  separator: '',
};
