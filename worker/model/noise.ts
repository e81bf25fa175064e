// Randomness as a pure function of seed, choice and position, so that any worker can continue any sequence.
// The host sends a few random words for each draw, and the device stretches them into the 2√V values that it needs.
import type { Graph } from '../onnx/graph.js';
import { hostTensor, type Tensor } from '../onnx/tensor.js';

/** Names one random draw. */
export interface DrawKey {
  seed: { low: number; high: number };
  choiceIndex: number;
  /** Of the token to be drawn, in the whole sequence: the prompt counts. */
  position: number;
}

const wordsPerDraw = 16;
/**
 * Workers of release 0.1.0 key their noise by the position in the output, with this bit clear. So a sequence that moves
 * between them and later ones never meets the same noise twice.
 */
const wholeSequenceBit = 2 ** 31;
const rotations = Uint8Array.of(13, 15, 26, 6, 17, 29, 16, 24);

/** Threefry-2x32 with 20 rounds: encrypts the two words of `block` in place. */
export function threefry(key0: number, key1: number, block: Uint32Array): void {
  let [first, second, third] = [key0 | 0, key1 | 0, key0 ^ key1 ^ 0x1bd11bda];
  let x = ((block[0] as number) + first) | 0;
  let y = ((block[1] as number) + second) | 0;
  for (let round = 0; round < 20; round++) {
    const bits = rotations[round & 7] as number;
    x = (x + y) | 0;
    y = ((y << bits) | (y >>> (32 - bits))) ^ x;
    if ((round & 3) === 3) {
      const used = first;
      first = second;
      second = third;
      third = used;
      x = (x + first) | 0;
      y = (y + second + (round >> 2) + 1) | 0;
    }
  }
  block[0] = x;
  block[1] = y;
}

/** The random words of each draw, as the graph's input `entropy`. */
export function entropy(draws: DrawKey[]): Tensor {
  const words = new Int32Array(draws.length * wordsPerDraw);
  for (const [row, { seed, choiceIndex, position }] of draws.entries()) {
    const key = Uint32Array.of(choiceIndex, wholeSequenceBit + position);
    threefry(seed.low, seed.high, key);
    words.set(randomWords(key, wordsPerDraw), row * wordsPerDraw);
  }
  return hostTensor(words, [draws.length, wordsPerDraw]);
}

/**
 * Adds `length` standard Gumbel values for each row of `words`, independent of those of any other `level`. Each is
 * made from one combination of the words, modulo 2^32, with fixed random 16-bit factors. Any 16 of them are independent,
 * and a relation among more takes dozens of terms. float64 holds the sums exactly, so every device gets the same.
 */
export function gumbel(graph: Graph, words: string, length: number, level: number): string {
  const factors = Float64Array.from(randomWords([level, 0], wordsPerDraw * length), (word) => (word >>> 16) / 2 ** 32);
  const sums = graph.op('MatMul', [
    graph.cast(words, 'float64'),
    graph.constant(hostTensor(factors, [wordsPerDraw, length])),
  ]);
  const halfStep = graph.constant(hostTensor(Float64Array.of(2 ** -33)));
  const uniform = graph.op('Add', [graph.op('Sub', [sums, graph.op('Floor', [sums])]), halfStep]);
  const negativeLog = (x: string) => graph.op('Neg', [graph.op('Log', [x])]);
  return negativeLog(graph.cast(negativeLog(uniform), 'float32'));
}

function randomWords([key0 = 0, key1 = 0]: Iterable<number>, length: number): Uint32Array {
  const words = new Uint32Array(length);
  for (let at = 0; at < length; at += 2) {
    words[at] = at;
    threefry(key0, key1, words.subarray(at, at + 2));
  }
  return words;
}
