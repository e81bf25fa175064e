// What an adapter saves beside its pairs of matrices: whole tensors, and the rows of trainable tokens.
import type { DeclaredTensor } from '../../devices/model-graph.js';
import type { SourceTensor } from '../../ground/checkpoint/source-tensor.js';
import { checkedWeight, type ModelWeight, valuesOf } from '../../ground/checkpoint/weight.js';
import { ADAPTER_CONFIG } from '../../ground/hub/model-files.js';
import { Refusal } from '../../ground/refusal.js';
import { ADAPTER_WEIGHTS, type AdapterConfig, isUnset } from './adapter-config.js';
import { take } from './base.js';
import { checkWritten } from './damage.js';

/** All by the names of the model's tensors. */
export interface Wholes {
  /** PEFT writes these over the model's own, and so over any that is tied to them. */
  overwritten: Map<string, ModelWeight>;
  /** These are the adapter's own copies. */
  copies: Map<string, ModelWeight>;
  /** New values for some rows. */
  rows: Map<string, Map<number, Float32Array>>;
}

/** A live model's state has the adapter's own name in these. */
const ROWS = /^(.+)\.token_adapter\.trainable_tokens_delta(\.\w+)?$/;
const COPY = /\.modules_to_save(\.default)?(?=\.)/;
const WRAPPED = /\.(base_layer|original_module|token_adapter)(?=\.)/g;

export const strayTensor = (name: string) =>
  new Refusal(`${ADAPTER_WEIGHTS} has ${name}, which no LoRA adapter of this model can have, or has it twice.`);

export function readWholes(
  tensors: Map<string, SourceTensor>,
  declared: ReadonlyMap<string, DeclaredTensor>,
  config: AdapterConfig,
): Wholes {
  const [overwritten, copies] = [new Map<string, SourceTensor>(), new Map<string, SourceTensor>()];
  const rows: Wholes['rows'] = new Map();
  const saved = config.modules_to_save ?? [];
  for (const [name, tensor] of tensors) {
    const [, module] = ROWS.exec(name) ?? [];
    if (module) {
      const shape = declared.get(`${module}.weight`)?.shape;
      if (shape?.length !== 2) throw strayTensor(name);
      rows.set(`${module}.weight`, readRows(module, shape, tensor, config));
      continue;
    }
    const plain = name.replace(COPY, '').replace(WRAPPED, '');
    const copied = COPY.test(name) || (plain === name && saved.some((end) => name.includes(`${end}.`)));
    // A layer that is wrapped may be saved under two names.
    (copied ? copies : overwritten).set(plain, tensor);
  }
  const has = (names: Iterable<string>, end: string) => [...names].some((name) => `.${name}`.includes(`.${end}.`));
  const lost = saved.find((end) => has(declared.keys(), end) && !has(copies.keys(), end));
  if (lost) throw new Refusal(`${ADAPTER_WEIGHTS} has no tensor for ${lost}, which is in modules_to_save.`);
  if (rows.size === 0 && !isUnset(config.trainable_token_indices)) {
    throw new Refusal(`${ADAPTER_WEIGHTS} has no tensor for trainable_token_indices.`);
  }
  return { overwritten: checked(overwritten, declared), copies: checked(copies, declared), rows };
}

function checked(unread: Map<string, SourceTensor>, declared: ReadonlyMap<string, DeclaredTensor>) {
  const weights = new Map<string, ModelWeight>();
  for (const [name, tensor] of declared) {
    const present = unread.has(name) || tensor.spellings?.flat().some((piece) => unread.has(piece.name));
    if (present) weights.set(name, take(unread, name, tensor, ADAPTER_WEIGHTS));
  }
  for (const name of unread.keys()) throw strayTensor(name);
  checkWritten(weights, declared);
  return weights;
}

function readRows(module: string, [count = 0, width = 0]: number[], tensor: SourceTensor, config: AdapterConfig) {
  const given = config.trainable_token_indices ?? [];
  const last = (name: string) => name.split('.').at(-1);
  const lists = Array.isArray(given) ? [] : Object.entries(given);
  const named = (wanted: string) => lists.find(([name]) => last(name) === last(wanted))?.[1];
  const indices = Array.isArray(given) ? given : (named(module) ?? named('embed_tokens') ?? []);
  const outside = indices.find((index) => index >= count);
  if (outside) throw new Refusal(`${ADAPTER_CONFIG}: trainable_token_indices has ${outside}, past ${module}'s rows.`);
  const values = valuesOf(checkedWeight(`${module}'s trainable tokens`, [indices.length, width], tensor));
  return new Map(indices.map((index, at) => [index, values.subarray(at * width, (at + 1) * width)]));
}
