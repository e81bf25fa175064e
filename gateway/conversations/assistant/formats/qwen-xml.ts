import { closing, lineEnd, name, usually } from '../syntax/pieces.js';
import { taggedArguments } from '../syntax/tagged-arguments.js';
import type { ToolFormat } from '../syntax/tool-format.js';

/** `newline` is what stands on each side of a value. */
function functionTags(open: string, close: string, newline: string) {
  const parameters = taggedArguments({
    open: '<parameter=',
    middle: `>${newline}`,
    close: `${newline}</parameter>\n`,
    end: '</function>',
  });
  const ends = [closing('</function>\n', close, open, '<function='), usually(close), lineEnd];
  return {
    recognises: (template: string) => template.includes(open) && template.includes('<function='),
    triggers: [open, '<function='],
    call: [usually(`${open}\n`), '<function=', name, usually('>\n'), parameters, ...ends],
    separator: '',
  };
}

export const qwenXml: ToolFormat = {
  names: ['qwen3_coder', 'qwen3_xml', 'step3p5'],
  ...functionTags('<tool_call>', '</tool_call>', '\n'),
};

export const seedOss: ToolFormat = {
  names: ['seed_oss'],
  ...functionTags('<seed:tool_call>', '</seed:tool_call>', ''),
};
