import { keywordArguments } from '../syntax/keyword-arguments.js';
import { name, sometimes, usually } from '../syntax/pieces.js';
import type { ToolFormat } from '../syntax/tool-format.js';

const call = [name, keywordArguments];

export const pythonic: ToolFormat = {
  names: ['pythonic', 'llama4_pythonic'],
  recognises: (template) => /\[func_name1\(|python list of function calls/i.test(template),
  triggers: ['<|python_start|>'],
  bare: ['['],
  list: { open: [sometimes('<|python_start|>'), '['], close: [']', sometimes('<|python_end|>')] },
  call,
  separator: ', ',
};

export const lfm2: ToolFormat = {
  names: ['lfm2'],
  recognises: (template) => /<\|tool_(call|list)_start\|>|List of tools: \[/.test(template),
  triggers: ['<|tool_call_start|>'],
  list: { open: ['<|tool_call_start|>', usually('[')], close: [']', usually('<|tool_call_end|>')] },
  call,
  separator: ', ',
};

export const olmo3: ToolFormat = {
  names: ['olmo3'],
  recognises: (template) => template.includes('<function_calls>') && template.includes('<functions>'),
  triggers: ['<function_calls>'],
  list: { open: ['<function_calls>'], close: ['</function_calls>'] },
  call,
  separator: '\n',
};
