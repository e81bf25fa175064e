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
