import { closing, name, usually } from '../syntax/pieces.js';
import { taggedArguments } from '../syntax/tagged-arguments.js';
import type { ToolFormat } from '../syntax/tool-format.js';

/** DeepSeek's markup from V3.2 on. Its versions differ in the name of the outer element, and in a space before names. */
function dsml(names: string[], outer: string, space = ''): ToolFormat {
  const open = (element: string) => `<｜DSML｜${space}${element}`;
  const close = (element: string) => `</｜DSML｜${space}${element}>`;
  const parameters = taggedArguments({
    open: open('parameter name="'),
    middle: '" string="true">',
    jsonMiddle: '" string="false">',
    close: `${close('parameter')}\n`,
    end: close('invoke'),
  });
  return {
    names,
    recognises: (template) => template.includes('｜DSML｜') && template.includes(`${space}${outer}>`),
    triggers: [open(`${outer}>`), open('invoke')],
    list: { open: [usually(`\n\n${open(outer)}>\n`)], close: [`\n${close(outer)}`] },
    call: [open('invoke name="'), name, '">\n', parameters, closing(close('invoke'), close(outer))],
    separator: '\n',
  };
}

export const deepseekV32 = dsml(['deepseek_v32', 'deepseekv32'], 'function_calls');
export const deepseekV4 = dsml(['deepseek_v4', 'deepseekv4'], 'tool_calls');
export const deepseekV41 = dsml(['deepseek_v41', 'deepseekv41'], 'calls', ' ');
