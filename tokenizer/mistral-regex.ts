// `fix_mistral_regex`, which replaces the pattern that some of Mistral's tokenizers were published with.
import { jsonFile, type ModelFiles } from './model-files.js';
import { loadTokenizer } from './native.js';

const FAMILY = ['mistral', 'mistral3', 'voxtral', 'ministral', 'pixtral'];
const LEAD = String.raw`[^\r\n\p{L}\p{N}]?`;
const UPPER = String.raw`[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`;
const LOWER = String.raw`[\p{Ll}\p{Lm}\p{Lo}\p{M}]`;
const WORD = `${LEAD}${UPPER}*${LOWER}+|${LEAD}${UPPER}+${LOWER}*`;
const PATTERN = String.raw`${WORD}|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+`;
const SPLIT = { type: 'Split', pattern: { Regex: PATTERN }, behavior: 'Isolated', invert: false };
const BYTES = { type: 'ByteLevel', add_prefix_space: false, trim_offsets: true, use_regex: false };

interface Config {
  model_type?: string | null;
  transformers_version?: string | null;
}

interface PreTokenizer {
  type: string;
  pretokenizers?: PreTokenizer[];
}

/**
 * The files with tokenizer.json as transformers runs it. Trainers save the flag with any tokenizer, but it acts only on
 * a large vocabulary of Mistral's whose config.json is older than transformers 5.
 */
export function withMistralRegex(files: ModelFiles, readConfig: () => Config | undefined): ModelFiles {
  const config = jsonFile(files, 'tokenizer_config.json').fix_mistral_regex === true && readConfig();
  if (!config || !FAMILY.includes(config.model_type ?? 'mistral')) return files;
  if (Number.parseInt(config.transformers_version ?? '', 10) >= 5) return files;
  if (loadTokenizer(files).native.getVocabSize(true) <= 100_000) return files;
  const tokenizer: { pre_tokenizer?: PreTokenizer | null } = JSON.parse(files['tokenizer.json'] as string);
  const own = tokenizer.pre_tokenizer;
  if (!own) return files;
  const rest = own.pretokenizers?.slice(1) ?? [own.type === 'Metaspace' ? BYTES : own];
  tokenizer.pre_tokenizer = { type: 'Sequence', pretokenizers: [SPLIT, ...rest] };
  return { ...files, 'tokenizer.json': JSON.stringify(tokenizer) };
}
