// c/gated-delta.c as plain loops. A history is [token][channel], and a memory [value head][key channel][value channel].
import type { KernelContext } from '../../ground/onnx/custom-operators.js';
import { dot, floats, integers, normalize, rowOf, sigmoid } from './typescript-vectors.js';

const silu = (x: number) => x * sigmoid(x);
const softplus = (x: number) => Math.max(x, 0) + Math.log1p(Math.exp(-Math.abs(x)));

export function gatedDelta(context: KernelContext): void {
  const given = (index: number) => floats(context, index) as Float32Array;
  const projected = given(0);
  const bounds = integers(context, 3);
  const targets = integers(context, 5);
  const [keyHeads = 0, valueHeads = 0, keySize = 0, valueSize = 0, taps = 0, epsilon = 0] = given(6);
  const [weights, logRates, stepBiases, gain] = [7, 8, 9, 10].map(given) as Four<Float32Array>;
  const values = valueHeads * valueSize;
  const channels = 2 * keyHeads * keySize + values;
  const y = context.output(0, bounds.at(-1) as number, values);
  context.output(1, 0, 0);

  for (const [span, from] of integers(context, 4).entries()) {
    const carry = (states: Float32Array, size: number) => {
      const own = rowOf(states, targets[span] as number, size);
      own.set(rowOf(states, from, size));
      return own;
    };
    const history = carry(given(1), (taps - 1) * channels);
    const memories = carry(given(2), values * keySize);
    for (let token = bounds[span] as number; token < (bounds[span + 1] as number); token++) {
      const row = rowOf(projected, token, channels + values + 2 * valueHeads);
      const mixed = convolve(history, row.subarray(0, channels), weights);
      for (let head = 0; head < valueHeads; head++) {
        const keyHead = Math.floor((head * keyHeads) / valueHeads);
        const step = softplus((row.at(head - valueHeads) as number) + (stepBiases[head] as number));
        const output = applyRule(rowOf(memories, head, keySize * valueSize), {
          query: withLength(rowOf(mixed, keyHead, keySize), 1 / Math.sqrt(keySize)),
          key: withLength(rowOf(mixed, keyHeads + keyHead, keySize), 1),
          value: rowOf(mixed.subarray(-values), head, valueSize),
          beta: sigmoid(row.at(head - 2 * valueHeads) as number),
          decay: Math.exp(-Math.exp(logRates[head] as number) * step),
        });
        normalize(output, gain, epsilon);
        const gate = rowOf(row.subarray(channels), head, valueSize);
        rowOf(y, token * valueHeads + head, valueSize).set(output.map((x, at) => x * silu(gate[at] as number)));
      }
    }
  }
}

type Four<Item> = [Item, Item, Item, Item];

/** Moves the history on by this token too. */
function convolve(history: Float32Array, token: Float32Array, weights: Float32Array): Float32Array {
  const channels = token.length;
  const window = new Float32Array(history.length + channels);
  window.set(history);
  window.set(token, history.length);
  history.set(window.subarray(channels));
  return token.map((_, channel) => {
    const own = rowOf(weights, channel, window.length / channels);
    return silu(own.reduce((sum, weight, tap) => sum + weight * (window[tap * channels + channel] as number), 0));
  });
}

function withLength(head: Float32Array, length: number): Float32Array {
  const factor = length / Math.sqrt(dot(head, 0, head, 0, head.length) + 1e-6);
  return head.map((x) => x * factor);
}

interface Token extends Record<'query' | 'key' | 'value', Float32Array> {
  beta: number;
  decay: number;
}

/** Writes the token into a head's memory, and gives what its query then reads there. */
function applyRule(memory: Float32Array, { query, key, value, beta, decay }: Token): Float32Array {
  const width = value.length;
  const read = (by: Float32Array, column: number) =>
    by.reduce((sum, x, row) => sum + x * (memory[row * width + column] as number), 0);
  return value.map((wanted, column) => {
    const change = beta * (wanted - decay * read(key, column));
    for (let row = 0, at = column; row < key.length; row++, at += width) {
      memory[at] = decay * (memory[at] as number) + (key[row] as number) * change;
    }
    return read(query, column);
  });
}
