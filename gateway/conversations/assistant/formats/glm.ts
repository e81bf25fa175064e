import { closing, lineEnd, name } from '../syntax/pieces.js';
import { taggedArguments } from '../syntax/tagged-arguments.js';
import type { ToolFormat } from '../syntax/tool-format.js';

/** `newline` is what follows the name and each element. */
function argumentTags(newline: string) {
  const parameters = taggedArguments({
    open: '<arg_key>',
    middle: `</arg_key>${newline}<arg_value>`,
    close: `</arg_value>${newline}`,
    end: '</tool_call>',
  });
  return {
    triggers: ['<tool_call>'],
    call: ['<tool_call>', name, newline, parameters, closing('</tool_call>', '<tool_call>'), lineEnd],
    separator: '',
  };
}

export const glm45: ToolFormat = {
  names: ['glm45', 'glm', 'poolside_v1'],
  recognises: (template) => /<\/arg_key>(\r?\n|\\n)/.test(template),
  ...argumentTags('\n'),
};

export const glm47: ToolFormat = {
  names: ['glm47', 'poolside_v1'],
  recognises: (template) => template.includes('<arg_key>'),
  ...argumentTags(''),
};
