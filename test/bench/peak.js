/** The arithmetic that a job needs, and the most that these cores can do. A multiply-add counts as two operations. */
import { execFileSync } from 'node:child_process';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { builds, commonFlags, sourceFolder, usableBuilds } from '#worker/devices/cpu/build.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';

/** In a second, with the widest instructions that the processor has. */
export function peakOperations() {
  const [source, program] = [fileURLToPath(new URL('peak.c', import.meta.url)), join(temporaryFolder(), 'peak')];
  const flags = [...commonFlags, ...builds[usableBuilds({})[0]], '-pthread', '-I', sourceFolder];
  execFileSync('cc', [...flags, source, '-o', program]);
  return Number(execFileSync(program, [String(availableParallelism())]));
}

/** Linear layers and attention, if every distinct token is computed once and only sampled positions get logits. */
export function jobOperations(config, { prompts, promptTokens = 128, n = 1, copies = 1, episodes }) {
  const { layers, hiddenSize, intermediateSize, heads, kvHeads, headSize, vocabSize } = config;
  const weights = layers * hiddenSize * (2 * (heads + kvHeads) * headSize + 3 * intermediateSize);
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
