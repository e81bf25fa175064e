// Reads a LoRA adapter as PEFT saves it.
import type { ModelConfig } from '../../architectures/model-config.js';
import type { Source } from '../../ground/checkpoint/source.js';
import type { SourceTensor } from '../../ground/checkpoint/source-tensor.js';
import { checkedWeight, valuesOf } from '../../ground/checkpoint/weight.js';
import { ADAPTER_CONFIG } from '../../ground/hub/model-files.js';
import { Refusal } from '../../ground/refusal.js';
import { type AdapterConfig, readAdapterConfig } from './adapter-config.js';
import { adapterTargets, joinParts, type LowRank, membersFirst, type Target } from './adapter-targets.js';
import { largest } from './damage.js';
import { expectedTensors, underOwnNames } from './expected-tensors.js';

const WEIGHTS = 'adapter_model.safetensors';
/** Earlier releases of PEFT take a stack's inputs for its outputs. Where it is square, no shape shows that. */
const STACKS_SINCE = '0.19.1';

type Pair = Partial<Record<string, SourceTensor>>;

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

/** The adapter's change to each module or stack that it has, by the name that the model's program gives that. */
export function readAdapter(source: Source, model: ModelConfig, mostRank: number): Map<string, LowRank> {
  const missing = [ADAPTER_CONFIG, WEIGHTS].find((name) => !source.has(name));
  if (missing) throw new Refusal(`The adapter has no ${missing}.`);
  const config = readAdapterConfig(source);
  const declared = expectedTensors(model);
  const targets = adapterTargets(declared);
  // For each parameter of a module after the first, PEFT wraps the module once more.
  const targetsOf = (module: string) => targets.get(module.replace(/(\.base_layer)+$/, '')) ?? [];

  const stored = source.tensors(WEIGHTS);
  const pairs = new Map<string, Pair>();
  for (const [name, tensor] of underOwnNames(stored, model)) {
    // A live model's state has the adapter's own name before "weight".
    const [, module = '', side = ''] = /^(.+)\.lora_([AB])(?:\.\w+)?\.weight$/.exec(name) ?? [];
    if (targetsOf(module).length === 0 || pairs.get(module)?.[side]) {
      throw new Refusal(`${WEIGHTS} has ${name}, which is not the one lora_A or lora_B of a layer's projection.`);
    }
    pairs.set(module, { ...pairs.get(module), [side]: tensor });
  }
  if (pairs.size === 0) throw new Refusal(`${WEIGHTS} has no tensor.`);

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
    if (firstRow === undefined) changes.set(name, change);
    else parts.set(name, [...(parts.get(name) ?? []), { ...change, firstRow }]);
  }
  for (const [name, list] of parts) changes.set(name, joinParts(declared.get(name)?.shape ?? [], list));
  return changes;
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
  return names.map((name) => /^(.*language_model\..*?)layers\./.exec(name)?.[1]).find(Boolean) ?? 'model.';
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
  const a = values(`${module}.lora_A.weight`, [members * rank, inputs], pair.A, 1);
  const b = values(`${module}.lora_B.weight`, [outputs, rank * members], pair.B, scale);
  // Training starts one of the two from zero, and could never move both from there.
  if (![a, b].some((each) => each.some(Boolean))) {
    throw new Refusal(`${module}'s lora_A and lora_B are both zeros, so the adapter seems to be only partly written.`);
  }
  return { rank, a, b: members > 1 ? membersFirst(b, members) : b };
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
