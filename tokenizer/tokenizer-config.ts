// What the files beside tokenizer.json add to it, by the rules of transformers' PreTrainedTokenizerFast.
import { jsonFile, type ModelFiles } from './model-files.js';

export interface ConfiguredToken {
  content: string;
  special?: boolean;
  normalized?: boolean;
  single_word?: boolean;
  lstrip?: boolean;
  rstrip?: boolean;
  /** If tokenizer.json has it, it stays as it is there. */
  keepsSettings?: boolean;
}

export interface TokenizerConfig {
  /** Such as `eos_token`. Each is also a variable of the chat template. */
  named: Record<string, string>;
  /** These are added in order, whatever IDs the files give them. One that the tokenizer has takes these settings. */
  listed: ConfiguredToken[];
  /** These are added as special tokens, unless they are added tokens already. */
  mentioned: ConfiguredToken[];
  /** A special token's text is encoded like any other. */
  splitsSpecial: boolean;
}

const STANDARD = ['bos', 'eos', 'unk', 'sep', 'pad', 'cls', 'mask'].map((role) => `${role}_token`);

const asToken = (value: unknown): ConfiguredToken | undefined =>
  typeof value === 'string'
    ? { content: value }
    : typeof Object(value).content === 'string'
      ? (value as ConfiguredToken)
      : undefined;

export function readTokenizerConfig(files: ModelFiles): TokenizerConfig {
  const config = jsonFile(files, 'tokenizer_config.json');

  // The two older files count only where this key is absent, and then outrank the config.
  const decoder = config.added_tokens_decoder as Record<number, ConfiguredToken> | undefined;
  const older = decoder ? {} : jsonFile(files, 'special_tokens_map.json');
  const extras = [config.extra_special_tokens, older.extra_special_tokens];
  const entries = [config, older, ...extras.filter((extra) => !Array.isArray(extra))].flatMap((each) =>
    Object.entries(each ?? {}),
  );
  const named = new Map(entries.filter(([key]) => key.endsWith('_token')).map(([key, value]) => [key, asToken(value)]));
  const [own, more] = extras.map((extra) => (Array.isArray(extra) ? extra : []));
  const unnamed = [
    own?.length ? own : (config.additional_special_tokens ?? older.additional_special_tokens ?? []),
    more,
  ].flat();
  const mentioned = [...STANDARD.map((key) => named.get(key)), ...named.values(), ...unnamed.map(asToken)].filter(
    (token) => token !== undefined,
  );

  const isMentioned = (content: string) => mentioned.some((token) => token.content === content);
  const numbered = Object.entries(decoder ? {} : jsonFile<Record<string, number>>(files, 'added_tokens.json'));
  return {
    named: Object.fromEntries([...named].flatMap(([key, token]) => (token ? [[key, token.content]] : []))),
    listed: decoder
      ? Object.values(decoder)
      : numbered
          .sort(([, a], [, b]) => a - b)
          .map(([content]) => ({ content, special: isMentioned(content), keepsSettings: true })),
    mentioned,
    splitsSpecial: config.split_special_tokens === true,
  };
}
