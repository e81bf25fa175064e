import { jsonArguments } from '../syntax/json-pieces.js';
import { name, sometimes, usually } from '../syntax/pieces.js';
import type { ToolFormat } from '../syntax/tool-format.js';

const channels = ['<|channel|>commentary', '<|channel|>analysis'];

/** gpt-oss. The recipient stands before or after the channel, and the token that ends a call ends the output. */
export const harmony: ToolFormat = {
  names: ['openai', 'gpt-oss'],
  recognises: (template) => template.includes('<|channel|>commentary'),
  triggers: [...channels.map((channel) => `${channel} to=`), ' to=functions.'],
  call: [
    usually('<|channel|>commentary', ...channels),
    ' to=functions.',
    name,
    sometimes(...channels),
    usually(' <|constrain|>'),
    usually('json', 'code'),
    '<|message|>',
    jsonArguments,
    sometimes('<|call|>'),
  ],
  separator: '',
  single: true,
};
