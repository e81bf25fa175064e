import { gemmaArguments } from '../syntax/gemma-arguments.js';
import { closing, name, usually } from '../syntax/pieces.js';
import type { ToolFormat } from '../syntax/tool-format.js';

export const gemma4: ToolFormat = {
  names: ['gemma4'],
  recognises: (template) => template.includes('<|tool_call>'),
  triggers: ['<|tool_call>'],
  call: ['<|tool_call>', usually('call:'), name, gemmaArguments, closing('<tool_call|>', '<|tool_call>')],
  separator: '',
};
