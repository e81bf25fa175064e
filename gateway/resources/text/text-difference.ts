// Whether two sets of a model's files give the same IDs and stops. Saving a tokenizer again changes how its files are
// spelled, so this compares what they do. It loads two tokenizers, and so belongs on a thread.
import { isDeepStrictEqual } from 'node:util';
import { parse } from '../../../jinja/parser.js';
import { withMistralRegex } from '../../../tokenizer/mistral-regex.js';
import { jsonFile, type ModelFiles, withTextConfig } from '../../../tokenizer/model-files.js';
import { encodeNative, type LoadedTokenizer, loadTokenizer } from '../../../tokenizer/native.js';
import { imageLayout } from './images/image-layouts.js';
import { templateSources } from './model-text.js';

/** Texts on which normalizers and pre-tokenizers differ. */
const PROBES = [
  "Hello, world! I'm sure they'LL say theWeather isn't anD/or\n\n1. 1234567 at 3.14159",
  '  two spaces,\ttabs\t\t and CRLF\r\n\r\n \n ',
  'café cafe\u0301 ﬁ İ １２３ ² 日本語 한국어 العربية 🦊\u00a0\u200b',
  'def f(x):\n        return {"a": [x ** 2]}',
];

/** Below any least size, above any most, and between. */
const IMAGE_SIZES = [
  [1, 2],
  [640, 480],
  [1080, 1920],
  [8192, 8000],
] as const;

export interface Comparison {
  served: { files: ModelFiles; eosTokenIds: number[]; vocabSize: number; modelType: string };
  /** Only those that the update has, with its config.json. */
  updated: ModelFiles;
  /** False where the gateway has a template of its own. */
  template: boolean;
}

type EosSetting = { eos_token_id?: number | number[] | null };

/** What differs, with its file, or undefined. A file that the update lacks is taken to be the served one. */
export async function textDifference({ served, updated, template }: Comparison): Promise<string | undefined> {
  const own = loadTokenizer(served.files);
  const files = tokenizerFiles(served.files, updated);
  const other = files ? loadTokenizer(files) : own;
  return (
    (files && (await tokenizerDifference({ ...own, files: served.files }, { ...other, files }))) ??
    (template ? templateDifference(served.files, updated, own, other) : undefined) ??
    imageDifference(served, updated) ??
    eosDifference(served, updated, own, other)
  );
}

/** Undefined if the update has none. */
function tokenizerFiles(served: ModelFiles, updated: ModelFiles): ModelFiles | undefined {
  const names = ['tokenizer.json', 'tokenizer_config.json', 'special_tokens_map.json', 'added_tokens.json'];
  if (!names.some((name) => name in updated)) return undefined;
  const files = updated['tokenizer.json'] && updated['tokenizer_config.json'] ? updated : { ...served, ...updated };
  if (!updated['tokenizer.json']) return files;
  const [before, after] = [served, updated].map((each) => jsonFile(each, 'tokenizer_config.json'));
  // transformers 5 builds these two steps from a model's tokenizer class as it loads, whatever the file had. It drops
  // SmolLM2's split of digits, for one. That is no choice of the trainer's.
  const rebuilt = after?.backend && !/^(TokenizersBackend|PreTrainedTokenizerFast)$/.test(`${after.tokenizer_class}`);
  const prefixes = [before?.add_prefix_space, after?.add_prefix_space];
  if (!rebuilt || (prefixes.includes(true) && prefixes.includes(false)))
    return withMistralRegex(files, () => jsonFile(updated, 'config.json'));
  const { normalizer, pre_tokenizer } = JSON.parse(served['tokenizer.json'] as string);
  const tokenizer = { ...JSON.parse(updated['tokenizer.json']), normalizer, pre_tokenizer };
  return { ...files, 'tokenizer.json': JSON.stringify(tokenizer) };
}

type Side = LoadedTokenizer & { files: ModelFiles };

async function tokenizerDifference(own: Side, other: Side): Promise<string | undefined> {
  const differs = (how: string) => `its tokenizer (tokenizer.json or tokenizer_config.json) ${how}`;
  const was = new Map(Object.entries(own.native.getVocab(true)));
  const is = new Map(Object.entries(other.native.getVocab(true)));
  const moved = [...is.keys(), ...was.keys()].find((token) => was.get(token) !== is.get(token));
  if (moved !== undefined) {
    return differs(`gives ${JSON.stringify(moved)} the ID ${is.get(moved) ?? 'none'}, not ${was.get(moved) ?? 'none'}`);
  }
  const merges = ({ files }: Side) =>
    JSON.parse(files['tokenizer.json'] as string).model.merges?.map((pair: string | string[]) =>
      [pair].flat().join(' '),
    );
  if (!isDeepStrictEqual(merges(own), merges(other))) return differs('has other merges');
  const sanitizes = ({ files }: Side) => Boolean(jsonFile(files, 'tokenizer_config.json').sanitize_control_tokens);
  if (sanitizes(own) !== sanitizes(other)) return differs('has another sanitize_control_tokens');

  const added = new Set([...own.added, ...other.added].map(({ content }) => `a${content}b ${content} c`));
  for (const text of [...PROBES, ...added]) {
    const [a, b] = await Promise.all([own, other].map(({ encoder }) => encodeNative(encoder, text, true)));
    if (!isDeepStrictEqual(a, b)) return differs(`gives other IDs for ${JSON.stringify(text)}`);
  }
  return undefined;
}

function templateDifference(served: ModelFiles, updated: ModelFiles, own: LoadedTokenizer, other: LoadedTokenizer) {
  const sourcesOf = (files: ModelFiles) =>
    templateSources(files, jsonFile(files, 'tokenizer_config.json').chat_template);
  const was = sourcesOf(served);
  const given = sourcesOf(updated);
  const is = { ...was, default: given.default ?? was.default, tool_use: given.tool_use ?? was.tool_use };
  for (const [before = '', after = ''] of [
    [was.default, is.default],
    [was.tool_use ?? was.default, is.tool_use ?? is.default],
  ]) {
    if (before !== after && meaningOf(before) !== meaningOf(after)) {
      return 'its chat template (chat_template.jinja or tokenizer_config.json) is another one';
    }
    const renamed = Object.keys({ ...own.named, ...other.named }).find(
      (name) => own.named[name] !== other.named[name] && before.includes(name),
    );
    if (renamed) return `its tokenizer_config.json has another ${renamed}, which the chat template prints`;
  }
  return undefined;
}

/** Without comments and layout. */
const meaningOf = (source: string) =>
  JSON.stringify(parse(source), (key, value) =>
    key === 'line' ? undefined : typeof value === 'bigint' ? `${value}n` : value,
  );

function imageDifference({ modelType, files }: Comparison['served'], updated: ModelFiles): string | undefined {
  const [was, is] = [files, { ...files, ...updated }].map((each) => imageLayout(modelType, each));
  for (const [width, height] of IMAGE_SIZES) {
    if (isDeepStrictEqual(was?.spell({ width, height }), was && is?.spell({ width, height }))) continue;
    return `its processor (preprocessor_config.json or processor_config.json) gives other tokens for an image of ${width} × ${height}`;
  }
  return undefined;
}

function eosDifference(
  served: Comparison['served'],
  updated: ModelFiles,
  own: LoadedTokenizer,
  other: LoadedTokenizer,
) {
  const ofTokenizer = ({ named, native }: LoadedTokenizer) =>
    named.eos_token ? native.tokenToId(named.eos_token) : null;
  const ofFile = (files: ModelFiles, name: string) => withTextConfig(jsonFile<EosSetting>(files, name)).eos_token_id;
  // The served config.json is not at hand, so what only it explains stays unless the update has both files.
  const explained = [ofTokenizer(own), ofFile(served.files, 'generation_config.json')].flat();
  const whole = updated['config.json'] && updated['generation_config.json'];
  const ids = [
    ofTokenizer(other),
    ofFile({ ...served.files, ...updated }, 'generation_config.json'),
    ofFile(updated, 'config.json'),
    whole ? [] : served.eosTokenIds.filter((id) => !explained.includes(id)),
  ].flat();
  const show = (all: unknown[]) =>
    [...new Set(all)]
      .filter((id) => typeof id === 'number' && id >= 0 && id < served.vocabSize)
      .sort()
      .join(', ');
  if (show(ids) === show(served.eosTokenIds)) return undefined;
  const files = 'generation_config.json, config.json and tokenizer_config.json';
  return `its EOS tokens (from ${files}) are [${show(ids)}], not [${show(served.eosTokenIds)}]`;
}
