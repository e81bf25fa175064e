// The one place where Hugging Face's own tokenizer is loaded, so that gateways and workers cannot differ in its IDs.
import { randomUUID } from 'node:crypto';
import { AddedToken, Tokenizer } from 'tokenizers';
import type { ModelFiles } from './model-files.js';
import { type ConfiguredToken, readTokenizerConfig } from './tokenizer-config.js';

export type NativeTokenizer = Tokenizer;

type Overlooked = (token: ConfiguredToken) => boolean;

export interface LoadedTokenizer {
  native: NativeTokenizer;
  /** For turning text into IDs. It is `native`, unless some added tokens are to be encoded as text. */
  encoder: NativeTokenizer;
  added: ConfiguredToken[];
  /** The IDs of the special tokens, and the text of those with a name such as `eos_token`. */
  special: Set<number>;
  named: Record<string, string>;
  /** As in tokenizer.json. */
  decoder: unknown;
  splitting: Splitting;
}

/** The parts of tokenizer.json that decide where a text can be cut. */
export interface Splitting {
  model?: { type?: string };
  pre_tokenizer?: unknown;
}

/** `asText` chooses the added tokens that the encoder overlooks: by default none, or with `split_special_tokens` the special ones. */
export function loadTokenizer(files: ModelFiles, asText?: Overlooked): LoadedTokenizer {
  const json = files['tokenizer.json'] ?? '';
  const { native, added_tokens: own = [], decoder, model, pre_tokenizer } = parse(json);
  // A trainer's saved tokenizer often keeps the truncation and padding of its last batch.
  native.disableTruncation();
  native.disablePadding();

  const { named, listed, mentioned, splitsSpecial } = readTokenizerConfig(files);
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
  const all = [...added.values()].map((token) =>
    fresh.includes(token) ? { ...token, special: isSpecial(token) } : token,
  );
  const skip = asText ?? (splitsSpecial && ((token: ConfiguredToken) => Boolean(token.special)));
  return {
    native,
    encoder: skip ? overlooking(json, native, all, skip) : native,
    added: all,
    special: new Set(special.map(({ content }) => native.tokenToId(content) as number)),
    named,
    decoder,
    splitting: { model: { type: model?.type }, pre_tokenizer },
  };
}

/**
 * A tokenizer that does not look for some of its added tokens, for which the library has no switch in Node. It numbers
 * them anew as it loads, so one beyond the model's own vocabulary keeps its place, under a name that no text holds.
 */
function overlooking(
  json: string,
  native: NativeTokenizer,
  added: ConfiguredToken[],
  skip: Overlooked,
): NativeTokenizer {
  const size = native.getVocabSize(false);
  const tokens = added.flatMap((token) => {
    const id = native.tokenToId(token.content) as number;
    const [special, normalized, single_word, lstrip, rstrip] = settingsOf(token);
    const content = skip(token) ? randomUUID() : token.content;
    return skip(token) && id < size ? [] : { id, content, special, normalized, single_word, lstrip, rstrip };
  });
  const changes = { added_tokens: tokens.sort((a, b) => a.id - b.id), truncation: null, padding: null };
  return Tokenizer.fromString(JSON.stringify({ ...JSON.parse(json), ...changes }));
}

function settingsOf(token: ConfiguredToken | undefined): boolean[] {
  return token
    ? [token.special, token.normalized ?? !token.special, token.single_word, token.lstrip, token.rstrip].map(Boolean)
    : [];
}

function parse(
  json: string,
): Splitting & { native: NativeTokenizer; added_tokens?: ConfiguredToken[]; decoder: unknown } {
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
