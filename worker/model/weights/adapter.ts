// Reads a LoRA adapter as PEFT saves it.
import { embeddingName, headName } from '../../architectures/blocks/vocabulary.js';
import type { ModelConfig } from '../../architectures/model-config.js';
import type { Source } from '../../ground/checkpoint/source.js';
import type { SourceTensor } from '../../ground/checkpoint/source-tensor.js';
import { checkedWeight, valuesOf } from '../../ground/checkpoint/weight.js';
import { ADAPTER_CONFIG } from '../../ground/hub/model-files.js';
import { Refusal } from '../../ground/refusal.js';
import { type AdapterConfig, readAdapterConfig, ADAPTER_WEIGHTS as WEIGHTS } from './adapter-config.js';
import { adapterTargets, blockDiagonal, joinParts, type LowRank, type Target, transposed } from './adapter-targets.js';
import { readWholes, strayTensor, type Wholes } from './adapter-wholes.js';
import { largest } from './damage.js';
import { expectedTensors, underOwnNames } from './expected-tensors.js';

/** Earlier releases of PEFT take a stack's inputs for its outputs. Where it is square, no shape shows that. */
const STACKS_SINCE = '0.19.1';

/** A module's tensors, by the names that follow the module's. A live model's state has the adapter's own name in them. */
const PARTS = {
  A: /^lora_(A(\.\w+)?\.weight|embedding_A(\.\w+)?)$/,
  B: /^lora_(B(\.\w+)?\.weight|embedding_B(\.\w+)?)$/,
  bias: /^lora_B(\.\w+)?\.bias$/,
  magnitudes: /^lora_magnitude_vector(\.\w+){0,2}$/,
};
const FOR_TRAINING = /\.lora_(velora_embed|monteclora_sampler)\b/;

type Pair = Partial<Record<string, SourceTensor>>;

export interface SavedAdapter extends Wholes {
  config: AdapterConfig;
  /** To each module or stack that has one, by the name that the model's program gives that. */
  changes: Map<string, LowRank>;
}

/** The value under the first pattern that matches the end of the module's name. */
function patterned(patterns: Record<string, number> | null | undefined, module: string): number | undefined {
  return Object.entries(patterns ?? {}).find(([pattern]) => {
    try {
      return new RegExp(`^(.*\\.)?(${pattern})$`).test(module);
    } catch {
      throw new Refusal(`${ADAPTER_CONFIG}: the pattern ${pattern} is not supported.`);
    }
  })?.[1];
}

export function readAdapter(source: Source, model: ModelConfig, mostRank: number): SavedAdapter {
  const missing = [ADAPTER_CONFIG, WEIGHTS].find((name) => !source.has(name));
  if (missing) throw new Refusal(`The adapter has no ${missing}.`);
  const config = readAdapterConfig(source);
  const declared = expectedTensors(model);
  const targets = adapterTargets(declared);
  // For each parameter of a module after the first, PEFT wraps the module once more.
  const targetsOf = (module: string) => targets.get(module.replace(/(\.base_layer)+$/, '')) ?? [];

  const stored = source.tensors(WEIGHTS);
  const pairs = new Map<string, Pair>();
  const wholes = new Map<string, SourceTensor>();
  const switchedOff = { bias: !config.lora_bias, magnitudes: !config.use_dora } as Record<string, boolean>;
  for (const [name, tensor] of underOwnNames(stored, model)) {
    const [, module, rest = ''] = /^(.+?)\.(lora_.+)$/.exec(name) ?? [];
    if (!module) wholes.set(name, tensor);
    if (!module || FOR_TRAINING.test(name)) continue;
    const [part] = Object.entries(PARTS).find(([, pattern]) => pattern.test(rest)) ?? [];
    if (!part || switchedOff[part] || targetsOf(module).length === 0 || pairs.get(module)?.[part]) {
      throw strayTensor(name);
    }
    pairs.set(module, { ...pairs.get(module), [part]: tensor });
  }
  if (pairs.size + wholes.size === 0) throw new Refusal(`${WEIGHTS} has no tensor.`);

  const root = rootOf([...stored.keys()]);
  const changes = new Map<string, LowRank>();
  const parts = new Map<string, Parameters<typeof joinParts>[1]>();
  for (const [module, pair] of pairs) {
    const target = chooseTarget(module, pair, targetsOf(module), config);
    const { name, firstRow } = target;
    if (changes.has(name) || (firstRow === undefined && parts.has(name))) {
      throw new Refusal(`${WEIGHTS} changes ${name} under two names.`);
    }
    const key = patternKey(module, target, root, config);
    const change = readPair({ module, key }, pair, target, config, mostRank);
    if (change.bias && !declared.has(`${name}.bias`)) {
      throw new Refusal(
        `${ADAPTER_CONFIG}: lora_bias is supported only on layers with a bias, and ${module} has none.`,
      );
    }
    if (firstRow === undefined) changes.set(name, change);
    else parts.set(name, [...(parts.get(name) ?? []), { ...change, firstRow }]);
  }
  for (const [name, list] of parts) changes.set(name, joinParts(declared.get(name)?.shape ?? [], list));
  return { ...readWholes(wholes, declared, config), changes, config };
}

/** The names of a pair do not tell which of a module's stacks it changes, so its shapes must. */
function chooseTarget(module: string, { A, B }: Pair, targets: Target[], config: AdapterConfig): Target {
  const [first] = targets as [Target];
  if (first.shape.length === 2 || !A || !B) return first;
  const target = targets.find(({ shape }) => shape[1] === B.shape[0] && shape[2] === A.shape[1]);
  const recent = (config.peft_version ?? '').localeCompare(STACKS_SINCE, 'en', { numeric: true }) >= 0;
  if (target && (recent || target.shape[1] !== target.shape[2])) return target;
  throw new Refusal(
    `${module} has lora_A [${A.shape}] and lora_B [${B.shape}], with peft_version ${config.peft_version ?? 'unset'}. ` +
      `Fused experts are read as PEFT saves them from ${STACKS_SINCE} on. Earlier releases swap inputs and outputs.`,
  );
}

/** What the trainer calls the model around the layers. That may lie inside one that also reads images. */
function rootOf(names: string[]): string {
  return (
    names.map((name) => /^(.*language_model\..*?)(layers|embed_tokens)\./.exec(name)?.[1]).find(Boolean) ?? 'model.'
  );
}

/** What PEFT matches its patterns against: a parameter's name if that is the target, and otherwise the module's. */
function patternKey(module: string, { name, shape }: Target, root: string, config: AdapterConfig): string {
  const own = (shape.length === 3 ? name : module).replace(/^model\./, () => root);
  const parameter = `${own}.weight`;
  return config.target_parameters?.some((end) => `.${parameter}`.endsWith(`.${end}`)) ? parameter : own;
}

function readPair(
  { module, key }: Record<'module' | 'key', string>,
  pair: Pair,
  target: Target,
  config: AdapterConfig,
  mostRank: number,
): LowRank {
  const rank = patterned(config.rank_pattern, key) ?? config.r;
  // PEFT doubles the rank where one pair stands for a gate's and an up's.
  if (rank > mostRank * (key.endsWith('.gate_up_proj') ? 2 : 1)) {
    throw new Refusal(`${key} has rank ${rank}, but --max-lora-rank is ${mostRank}.`);
  }
  const [inputs = 0, outputs = 0, members = 1] = target.shape.toReversed();
  const scale = (patterned(config.alpha_pattern, key) ?? config.lora_alpha) / (config.use_rslora ? rank ** 0.5 : rank);
  // An embedding's inputs are its rows.
  const embeds = `${target.name}.weight` === embeddingName;
  const [from, to] = embeds ? [outputs, inputs] : [inputs, outputs];
  const matrix = (side: string, [rows, columns]: [number, number], factor: number) => {
    const { nblocks = 1 } = config.use_bdlora ?? {};
    const blocks = pair[side]?.shape[1] === columns / nblocks ? nblocks : 1;
    const stored = values(`${module}.lora_${side}.weight`, [rows, columns / blocks], pair[side], factor);
    return blocks > 1 ? blockDiagonal(stored, rows, blocks) : stored;
  };
  const a = matrix('A', [members * rank, from], 1);
  const b = matrix('B', [to, rank * members], scale);
  // Training starts one of the two from zero, and could never move both from there.
  if (![a, b].some((each) => each.some(Boolean))) {
    throw new Refusal(`${module}'s lora_A and lora_B are both zeros, so the adapter seems to be only partly written.`);
  }
  // PEFT keeps a stack's B as [outputs, rank, members].
  const change: LowRank = embeds
    ? { rank, a: transposed(b, rank), b: transposed(a, from) }
    : { rank, a, b: members > 1 ? transposed(b, members) : b };
  if (config.lora_bias) change.bias = values(`${module}.lora_B.bias`, [to], pair.bias, scale);
  if (config.use_dora) change.magnitudes = values(`${module}.lora_magnitude_vector`, [to], pair.magnitudes, 1);
  if (config.init_lora_weights !== 'olora') return change;
  if (embeds || `${target.name}.weight` === headName || members > 1 || target.firstRow !== undefined) {
    throw new Refusal(`${ADAPTER_CONFIG}: init_lora_weights: OLoRA is not supported on ${module}.`);
  }
  return { ...change, projected: scale };
}

function values(name: string, shape: number[], tensor: SourceTensor | undefined, scale: number): Float32Array {
  if (!tensor) throw new Refusal(`${WEIGHTS} lacks the tensor ${name}.`);
  const result = valuesOf(checkedWeight(name, shape, tensor));
  for (let at = 0; at < result.length; at++) {
    const value = (result[at] as number) * scale;
    if (Math.abs(value) > largest) throw new Refusal(`${name} holds values so large that the model would overflow.`);
    result[at] = value;
  }
  return result;
}
