import { architectureOf } from '../../architectures/architectures.js';
import type { ModelConfig } from '../../architectures/model-config.js';
import { hostDevice } from '../../devices/devices.js';
import type { DeclaredTensor } from '../../devices/model-graph.js';
import type { SourceTensor } from '../../ground/checkpoint/source-tensor.js';
import { Refusal } from '../../ground/refusal.js';
import { buildProgram } from '../model-spec.js';

/** The tensors that the model's program asks for. They are the same with any operators, and these need no compiler. */
export function expectedTensors(config: ModelConfig): Map<string, DeclaredTensor> {
  const { operators } = hostDevice().operators('float32', { operators: 'typescript' });
  return buildProgram({ config, operators }).graph.tensors;
}

/** A source's tensors as the model's family names them, without those that it has no use for. */
export function underOwnNames(tensors: Map<string, SourceTensor>, config: ModelConfig): Map<string, SourceTensor> {
  const { tensorName = String } = architectureOf(config.modelType);
  const renamed = new Map<string, SourceTensor>();
  for (const [stored, tensor] of tensors) {
    const name = tensorName(stored);
    if (name === undefined) continue;
    if (renamed.has(name)) throw new Refusal(`${tensor.file} has ${stored}, and the same tensor under another name.`);
    renamed.set(name, tensor);
  }
  return renamed;
}
