import JSON5 from 'json5';

/** The text of a model's files by name, as a worker reads them and sends them to its gateways. */
export type ModelFiles = Record<string, string>;

/** What a gateway needs from a model to turn text and images into token IDs, and back. Only tokenizer.json is required. */
export const TEXT_FILES = [
  'tokenizer.json',
  'tokenizer_config.json',
  'special_tokens_map.json',
  'chat_template.jinja',
  'generation_config.json',
  'added_tokens.json',
  'additional_chat_templates/default.jinja',
  'additional_chat_templates/tool_use.jinja',
  'chat_template.json',
  'preprocessor_config.json',
  'processor_config.json',
];

/** Python writes Infinity and NaN into JSON, which JSON5 reads. `name` is what an error calls the text. */
export function parsePythonJson<Shape>(text: string, name: string): Shape {
  try {
    // JSON5 would print a warning for these two, which JSON allows in a string.
    return JSON5.parse(text.replaceAll('\u2028', '\\u2028').replaceAll('\u2029', '\\u2029'));
  } catch (error) {
    throw new Error(`${name} is truncated or is not JSON: ${(error as Error).message}`);
  }
}

/** One of the small files. One that is absent reads as an empty object. */
export function jsonFile<Shape = Record<string, unknown>>(files: ModelFiles, name: string): Shape {
  return parsePythonJson(files[name] ?? '{}', name);
}

/** config.json with its language model's settings at the top. A model that also reads images has them in `text_config`. */
export function withTextConfig<Shape extends object>(config: Shape): Shape {
  const { text_config: inner }: { text_config?: object } = config;
  // transformers 4 writes a null at the top for each setting that only the inner config has.
  const outer = Object.entries(config).filter(([key, value]) => value !== null || !(key in Object(inner)));
  return { ...inner, ...Object.fromEntries(outer) } as Shape;
}
