// The one place where Hugging Face's own tokenizer is loaded, so that gateways and workers cannot differ in its IDs.
import { AddedToken, Tokenizer } from 'tokenizers';
import type { ModelFiles } from './model-files.js';
import { type ConfiguredToken, readTokenizerConfig } from './tokenizer-config.js';

export type NativeTokenizer = Tokenizer;

export interface LoadedTokenizer {
  native: NativeTokenizer;
  /** The IDs of the special tokens, and the text of those with a name such as `eos_token`. */
  special: Set<number>;
  named: Record<string, string>;
  /** As in tokenizer.json. */
  decoder: unknown;
}

export function loadTokenizer(files: ModelFiles): LoadedTokenizer {
  const { native, added_tokens: own = [], decoder } = parse(files['tokenizer.json'] ?? '');
  // A trainer's saved tokenizer often keeps the truncation and padding of its last batch.
  native.disableTruncation();
  native.disablePadding();

  const { named, listed, mentioned } = readTokenizerConfig(files);
  const added = new Map(own.map((token) => [token.content, token]));
  const fresh: ConfiguredToken[] = [];
  const add = (token: ConfiguredToken) => {
    if (String(settingsOf(token)) !== String(settingsOf(added.get(token.content)))) fresh.push(token);
    added.set(token.content, token);
  };
  for (const token of listed) if (!(token.keepsSettings && added.has(token.content))) add(token);
  for (const token of mentioned) if (token.content && !added.has(token.content)) add({ ...token, special: true });
  const isSpecial = ({ special, content }: ConfiguredToken) => special || Object.values(named).includes(content);
  native.addAddedTokens(
    fresh.map((token) => {
      const [, normalized, singleWord, leftStrip, rightStrip] = settingsOf(token);
      return new AddedToken(token.content, isSpecial(token), { normalized, singleWord, leftStrip, rightStrip });
    }),
  );
  const special = [...own.filter((token) => token.special), ...fresh.filter(isSpecial)];
  return {
    native,
    special: new Set(special.map(({ content }) => native.tokenToId(content) as number)),
    named,
    decoder,
  };
}

function settingsOf(token: ConfiguredToken | undefined): boolean[] {
  return token
    ? [token.special, token.normalized ?? !token.special, token.single_word, token.lstrip, token.rstrip].map(Boolean)
    : [];
}

function parse(json: string): { native: NativeTokenizer; added_tokens?: ConfiguredToken[]; decoder: unknown } {
  try {
    return { ...JSON.parse(json), native: Tokenizer.fromString(json) };
  } catch (error) {
    throw new Error(`tokenizer.json is truncated or is not a tokenizer: ${(error as Error).message}`);
  }
}

export async function encodeNative(
  native: NativeTokenizer,
  text: string,
  addSpecialTokens: boolean,
): Promise<number[]> {
  return (await native.encode(text, null, { addSpecialTokens })).getIds();
}
