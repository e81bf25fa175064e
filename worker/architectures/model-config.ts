import type { LinearRope, Llama3Rope, Rope, YarnRope } from './rope-config.js';

/** What every family has, and a family's `Own` settings. It is plain data, and can be sent to another thread. */
export type ModelConfig<Own extends object = object> = Own & {
  modelType: string;
  vocabSize: number;
  hiddenSize: number;
  intermediateSize: number;
  layers: number;
  heads: number;
  kvHeads: number;
  headSize: number;
  maxPositions: number;
  normEpsilon: number;
  ropeTheta: number;
  /** How many values of a head are rotated, unless all are. */
  rotarySize?: number;
  linearRope?: LinearRope;
  llama3Rope?: Llama3Rope;
  yarnRope?: YarnRope;
  tiedEmbeddings: boolean;
};

export function ropeOf({ ropeTheta, rotarySize, headSize, linearRope, llama3Rope, yarnRope }: ModelConfig): Rope {
  return { theta: ropeTheta, size: rotarySize ?? headSize, linear: linearRope, llama3: llama3Rope, yarn: yarnRope };
}
