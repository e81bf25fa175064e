/** How a model family sets its reasoning apart. */
export interface ReasoningFormat {
  /** What `--reasoning-parser` takes for it. */
  names: string[];
  recognises(template: string): boolean;
  open: string;
  close: string;
  /** What the model writes before `open`, and after `close` if that is not just newlines. */
  before?: string;
  after?: string;
  /** The header of an answer, in a format that has one with or without reasoning. Reasoning may then come again. */
  answer?: string;
  /** Markers around an answer, which are no part of it. */
  framing?: string[];
}

const thinkTags = { open: '<think>', close: '</think>' };
const thinkNames = `think qwen3 qwen3-thinking deepseek_r1 deepseek-r1 deepseek_v3 deepseek-v3 deepseek_v4 deepseek-v4
  deepseek_v41 deepseek-v41 glm45 glm47 kimi_k2 minimax minimax_m2 nemotron_v3 nemotron_3 olmo3 poolside_v1 step3p5`;

export const think: ReasoningFormat = { names: thinkNames.split(/\s+/), recognises: () => true, ...thinkTags };

function span(names: string[], open: string, close: string): ReasoningFormat {
  return { names, recognises: (template) => template.includes(close), open, close };
}

/** The first that recognises a template is its format. */
export const reasoningFormats: ReasoningFormat[] = [
  {
    names: ['openai_gptoss', 'gpt-oss'],
    recognises: (template) => template.includes('<|channel|>analysis'),
    open: '<|channel|>analysis<|message|>',
    close: '<|end|>',
    after: '<|start|>assistant',
    answer: '<|channel|>final<|message|>',
    framing: [
      '<|start|>assistant',
      '<|channel|>final<|message|>',
      '<|channel|>final <|constrain|>json<|message|>',
      '<|channel|>commentary<|message|>',
      '<|end|>',
    ],
  },
  span(['mistral'], '[THINK]', '[/THINK]'),
  span(['seed_oss'], '<seed:think>', '</seed:think>'),
  span(['kimi'], '◁think▷', '◁/think▷'),
  span(['gemma4'], '<|channel>thought', '<channel|>'),
  {
    names: ['granite'],
    recognises: (template) => template.includes('<response></response>'),
    ...thinkTags,
    framing: ['<response>', '</response>'],
  },
  span(['granite'], 'Here is my thought process:', 'Here is my response:'),
  { names: ['glm45'], recognises: (template) => /\[gMASK].*\\n<think>/s.test(template), ...thinkTags, before: '\n' },
  think,
];

/** The format of that name, or with `auto` the template's. Among formats of one name the template decides. */
export function chooseFormat<Format extends Pick<ReasoningFormat, 'names' | 'recognises'>>(
  formats: Format[],
  template: string,
  chosen: string,
): Format | undefined {
  const named = formats.filter(({ names }) => names.includes(chosen));
  return (chosen === 'auto' ? formats : named).find((format) => format.recognises(template)) ?? named.at(-1);
}

/** The values of a flag that chooses among `formats`. */
export const formatChoices = (formats: { names: string[] }[]) => [
  'auto',
  'none',
  ...[...new Set(formats.flatMap(({ names }) => names))].sort(),
];
