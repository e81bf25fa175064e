// The sampler's graphs as sessions, and the plumbing for their per-row inputs and outputs.

import type { CustomOperator } from '../../ground/onnx/custom-operators.js';
import type { Graph } from '../../ground/onnx/graph.js';
import type { Provider } from '../../ground/onnx/provider.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import type { Session } from '../../ground/onnx/session.js';
import { hostTensor, type Tensor } from '../../ground/onnx/tensor.js';
import { cutoffGraph, drawGraph, editGraph, givenGraph, maskGraph, scoreGraph, topGraph } from './sampler-graphs.js';

export type Stages = ReturnType<typeof createStages>;

export function createStages(
  runtime: Runtime,
  provider: Provider | undefined,
  vocabSize: number,
  operators?: CustomOperator[],
) {
  const session = (graph: Graph) => runtime.createSession(graph, provider, { operators });
  const own = operators !== undefined;
  return {
    mask: session(maskGraph(vocabSize)),
    edit: session(editGraph(vocabSize)),
    cutoff: session(cutoffGraph(vocabSize, { own, onlyBest: true })),
    listingCutoff: session(cutoffGraph(vocabSize, { own, onlyBest: true, listing: true })),
    wideCutoff: session(cutoffGraph(vocabSize, { own })),
    draw: session(drawGraph(vocabSize, { own })),
    filteredDraw: session(drawGraph(vocabSize, { own, filtered: true })),
    score: session(scoreGraph(vocabSize, own)),
    top: session(topGraph(vocabSize, own)),
    given: session(givenGraph(vocabSize)),
  };
}

export function rowList(entries: { row: number }[]): Tensor {
  return hostTensor(Int32Array.from(entries, ({ row }) => row));
}

/** Runs a stage whose outputs `names` hold one float a row. */
export function runRows<Name extends string>(
  stage: Session,
  inputs: Record<string, Tensor>,
  rows: number,
  names: readonly Name[],
  otherOutputs: Record<string, Tensor> = {},
): Record<Name, Float32Array> {
  const outputs = names.map((name) => [name, hostTensor(new Float32Array(rows), [rows, 1])] as const);
  stage.run(inputs, { ...Object.fromEntries(outputs), ...otherOutputs });
  return Object.fromEntries(outputs.map(([name, { data }]) => [name, data])) as Record<Name, Float32Array>;
}
