/** A tool, and one call to it as each model family writes it. */

export const PARAMETERS = {
  type: 'object',
  properties: {
    code: { type: 'string' },
    force: { type: 'boolean' },
    line: { type: 'integer', minimum: 0 },
    path: { type: 'string' },
    tags: { type: 'array', items: { $ref: '#/$defs/tag' } },
    title: { anyOf: [{ type: 'string' }, { type: 'null' }] },
  },
  required: ['code'],
  additionalProperties: false,
  $defs: { tag: { enum: ['a', 'b'] } },
};

/** Only the schema tells that the path is a string. */
export const VALUES = { code: '  if a < b:\n    print("é")\n', force: true, line: 7, path: '7', tags: ['a'] };

const json = JSON.stringify(VALUES);
const each = (write, separator = '') =>
  Object.entries(VALUES)
    .map(([key, value]) => write(key, typeof value === 'string' ? value : JSON.stringify(value), value))
    .join(separator);
const keywords = `edit(${each((key, _, value) => `${key}=${value === true ? 'True' : JSON.stringify(value)}`, ', ')})`;
const dsml = (outer, space = '') => {
  const [open, close] = [`<｜DSML｜${space}`, `</｜DSML｜${space}`];
  const parameter = (key, text, value) =>
    `${open}parameter name="${key}" string="${typeof value === 'string'}">${text}${close}parameter>\n`;
  return `\n\n${open}${outer}>\n${open}invoke name="edit">\n${each(parameter)}${close}invoke>\n${close}${outer}>`;
};
const deepseek = (call) => `<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>${call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>`;

/** The parser's name, the call, and a part of a template where the name has several formats. */
export const SAMPLES = [
  ['hermes', `<tool_call>\n{"name": "edit", "arguments": ${json}}\n</tool_call>`],
  ['llama3_json', `{"name": "edit", "parameters": ${json}}`],
  [
    'qwen3_coder',
    `<tool_call>\n<function=edit>\n${each((key, text) => `<parameter=${key}>\n${text}\n</parameter>\n`)}</function>\n</tool_call>`,
  ],
  [
    'seed_oss',
    `<seed:tool_call>\n<function=edit>\n${each((key, text) => `<parameter=${key}>${text}</parameter>\n`)}</function>\n</seed:tool_call>`,
  ],
  [
    'glm45',
    `<tool_call>edit\n${each((key, text) => `<arg_key>${key}</arg_key>\n<arg_value>${text}</arg_value>\n`)}</tool_call>`,
  ],
  [
    'glm47',
    `<tool_call>edit${each((key, text) => `<arg_key>${key}</arg_key><arg_value>${text}</arg_value>`)}</tool_call>`,
  ],
  ['deepseek_v3', deepseek(`function<｜tool▁sep｜>edit\n\`\`\`json\n${json}\n\`\`\``)],
  ['deepseek_v31', deepseek(`edit<｜tool▁sep｜>${json}`)],
  ['deepseek_v32', dsml('function_calls')],
  ['deepseek_v4', dsml('tool_calls')],
  ['deepseek_v41', dsml('calls', ' ')],
  [
    'kimi_k2',
    `<|tool_calls_section_begin|><|tool_call_begin|>functions.edit:0<|tool_call_argument_begin|>${json}<|tool_call_end|><|tool_calls_section_end|>`,
  ],
  ['mistral', `[TOOL_CALLS]edit[ARGS]${json}`],
  ['mistral', `[TOOL_CALLS]edit[CALL_ID]abcdefghi[ARGS]${json}`, '[TOOL_CALLS] [CALL_ID]'],
  ['mistral', `[TOOL_CALLS][{"name": "edit", "arguments": ${json}}]`, '[TOOL_CALLS]'],
  ['granite', `<|tool_call|>[{"name": "edit", "arguments": ${json}}]`],
  [
    'gemma4',
    `<|tool_call>call:edit{${each((key, text, value) => `${key}:${text === value ? `<|"|>${text}<|"|>` : text.replaceAll('"', '<|"|>')}`, ',')}}<tool_call|>`,
  ],
  ['pythonic', `[${keywords}]`],
  ['lfm2', `<|tool_call_start|>[${keywords}]<|tool_call_end|>`],
  ['olmo3', `<function_calls>${keywords}</function_calls>`],
  ['openai', `<|channel|>commentary to=functions.edit <|constrain|>json<|message|>${json}`],
  [
    'minimax_m2',
    `<minimax:tool_call>\n<invoke name="edit">\n${each((key, text) => `<parameter name="${key}">${text}</parameter>\n`)}</invoke>\n</minimax:tool_call>`,
  ],
];
