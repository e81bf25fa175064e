import { closing, name, usually } from '../syntax/pieces.js';
import { taggedArguments } from '../syntax/tagged-arguments.js';
import type { ToolFormat } from '../syntax/tool-format.js';

const quote = usually('"', "'");
const parameters = taggedArguments({
  open: '<parameter name="',
  middle: '">',
  close: '</parameter>\n',
  end: '</invoke>',
});

export const minimaxM2: ToolFormat = {
  names: ['minimax_m2', 'minimax-m2'],
  recognises: (template) => template.includes('<minimax:tool_call>'),
  triggers: ['<minimax:tool_call>', '<invoke name='],
  list: { open: [usually('<minimax:tool_call>\n')], close: ['\n</minimax:tool_call>'] },
  call: ['<invoke name=', quote, name, quote, '>\n', parameters, closing('</invoke>', '</minimax:tool_call>')],
  separator: '\n',
};
