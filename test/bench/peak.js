/** The arithmetic that a job needs, and the most that these cores can do. A multiply-add counts as two operations. */
import { execFileSync } from 'node:child_process';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { embeddingName, headName } from '#worker/architectures/blocks/vocabulary.js';
import { builds, commonFlags, sourceFolder, usableBuilds } from '#worker/devices/cpu/build.js';
import { buildProgram } from '#worker/model/model-spec.js';
import { cpuOperators } from '../support/real-engine.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';

/** In a second, with the widest instructions that the processor has. */
export function peakOperations() {
  const [source, program] = [fileURLToPath(new URL('peak.c', import.meta.url)), join(temporaryFolder(), 'peak')];
  const flags = [...commonFlags, ...builds[usableBuilds({})[0]], '-pthread', '-I', sourceFolder];
  execFileSync('cc', [...flags, source, '-o', program]);
  return Number(execFileSync(program, [String(availableParallelism())]));
}

const sizeOf = (shape) => shape.reduce((a, b) => a * b);

/** A token's multiply-adds in the layers, whatever its position, and how many of the layers attend. */
function layerWork(config) {
  const { graph, states, routes } = buildProgram({ config, operators: cpuOperators() });
  let weights = 0;
  for (const [name, { shape }] of graph.tensors) {
    if (shape.length === 1 || name === embeddingName || name === headName) continue;
    weights += sizeOf(name.includes('.experts.') ? shape.with(0, routes[0].perToken) : shape);
  }
  // The delta rule reads its memory with the key, writes it, and reads it with the query.
  for (const [name, { shape }] of states) if (name.endsWith('.memory')) weights += 3 * sizeOf(shape);
  return { weights, layers: [...states.keys()].filter((name) => name.endsWith('.keys')).length };
}

/** Linear layers and attention, if every distinct token is computed once and only sampled positions get logits. */
export function jobOperations(config, { prompts, promptTokens = 128, n = 1, copies = 1, episodes }) {
  const { hiddenSize, heads, headSize, vocabSize } = config;
  const { weights, layers } = layerWork(config);
  const read = (from, to) => 2 * (to - from) * (weights + layers * heads * headSize * (from + to + 1));
  const answer = (from, length) => read(from, from + length - 1) + 2 * length * hiddenSize * vocabSize;
  if (!episodes) return prompts * (read(0, promptTokens) + n * copies * answer(promptTokens, 128));

  let operations = 0;
  for (const turns of episodes) {
    let length = 0;
    for (const { added, answered } of turns) {
      operations += read(Math.max(length - 1, 0), length + added) + answer(length + added, answered);
      length += added + answered;
    }
  }
  return operations;
}
