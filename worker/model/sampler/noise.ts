// Randomness as a pure function of seed, choice and position, so that any worker can continue any sequence.
// The host sends a few random words for each draw, and the device stretches them into the 2√V values that it needs.
import type { Graph } from '../../ground/onnx/graph.js';
import { hostTensor, type Tensor } from '../../ground/onnx/tensor.js';

/** Names one random draw. */
export interface DrawKey {
  seed: { low: number; high: number };
  choiceIndex: number;
  /** Of the token to be drawn, in the whole sequence: the prompt counts. */
  position: number;
}

const wordsPerDraw = 16;
/** Part of every key, so another value would give each seed another sample. */
const positionOffset = 2 ** 31;
const rotate = (word: number, bits: number) => (word << bits) | (word >>> (32 - bits));

/** Threefry-2x32 with 20 rounds: encrypts the two words at `at` in place. */
export function threefry(key0: number, key1: number, words: Int32Array | Uint32Array, at = 0): void {
  let first = key0 | 0;
  let second = key1 | 0;
  let third = key0 ^ key1 ^ 0x1bd11bda;
  let x = ((words[at] as number) + first) | 0;
  let y = ((words[at + 1] as number) + second) | 0;
  // Four rounds at a time, with the key added after them.
  for (let group = 1; group <= 5; group++) {
    const odd = group & 1;
    x = (x + y) | 0;
    y = (odd ? rotate(y, 13) : rotate(y, 17)) ^ x;
    x = (x + y) | 0;
    y = (odd ? rotate(y, 15) : rotate(y, 29)) ^ x;
    x = (x + y) | 0;
    y = (odd ? rotate(y, 26) : rotate(y, 16)) ^ x;
    x = (x + y) | 0;
    y = (odd ? rotate(y, 6) : rotate(y, 24)) ^ x;
    const used = first;
    first = second;
    second = third;
    third = used;
    x = (x + first) | 0;
    y = (y + second + group) | 0;
  }
  words[at] = x;
  words[at + 1] = y;
}

/** The random words of each draw, as the graph's input `entropy`. */
export function entropy(draws: DrawKey[]): Tensor {
  const words = new Int32Array(draws.length * wordsPerDraw);
  const key = new Int32Array(2);
  draws.forEach(({ seed, choiceIndex, position }, row) => {
    key[0] = choiceIndex;
    key[1] = positionOffset + position;
    threefry(seed.low, seed.high, key);
    fillRandomly(words, row * wordsPerDraw, wordsPerDraw, key[0], key[1]);
  });
  return hostTensor(words, [draws.length, wordsPerDraw]);
}

/**
 * Adds `length` standard Gumbel values for each row of `words`, independent of those of any other `level`. Each is
 * made from one combination of the words, modulo 2^32, with fixed random 16-bit factors. Any 16 of them are independent,
 * and a relation among more takes dozens of terms. float64 holds the sums exactly, so every device gets the same.
 */
export function gumbel(graph: Graph, words: string, length: number, level: number): string {
  const random = new Int32Array(wordsPerDraw * length);
  fillRandomly(random, 0, random.length, level, 0);
  const factors = Float64Array.from(random, (word) => (word >>> 16) / 2 ** 32);
  const sums = graph.op('MatMul', [
    graph.cast(words, 'float64'),
    graph.constant(hostTensor(factors, [wordsPerDraw, length])),
  ]);
  const halfStep = graph.constant(hostTensor(Float64Array.of(2 ** -33)));
  const uniform = graph.op('Add', [graph.op('Sub', [sums, graph.op('Floor', [sums])]), halfStep]);
  const negativeLog = (x: string) => graph.op('Neg', [graph.op('Log', [x])]);
  return negativeLog(graph.cast(negativeLog(uniform), 'float32'));
}

/** Fills words that are zero so far. */
function fillRandomly(words: Int32Array, start: number, length: number, key0: number, key1: number): void {
  for (let at = 0; at < length; at += 2) {
    words[start + at] = at;
    threefry(key0, key1, words, start + at);
  }
}
