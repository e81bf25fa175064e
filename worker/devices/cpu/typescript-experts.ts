// c/experts.c as plain loops.
import type { KernelContext } from '../../ground/onnx/custom-operators.js';
import { adaptersOf, multiply, readMatrix } from './typescript-matrices.js';
import { floats, integers, normalize, rowOf, sigmoid } from './typescript-vectors.js';

export function route(context: KernelContext): void {
  const all = floats(context, 0) as Float32Array;
  const [experts = 0, perToken = 0, normalized] = integers(context, 1);
  const tokens = all.length / experts;
  const choices = new Int32Array(context.output(0, tokens, perToken).buffer);
  const weights = context.output(1, tokens, perToken);
  for (let token = 0; token < tokens; token++) {
    // The sort is stable, so the lower index wins a tie.
    const ranked = Array.from(rowOf(all, token, experts), (logit, expert) => ({ logit, expert }));
    ranked.sort((a, b) => b.logit - a.logit);
    const masses = ranked.map(({ logit }) => Math.exp(logit - (ranked[0]?.logit as number)));
    const sum = masses.slice(0, normalized ? perToken : experts).reduce((a, b) => a + b);
    for (const [at, { expert }] of ranked.slice(0, perToken).entries()) {
      choices[token * perToken + at] = expert;
      weights[token * perToken + at] = (masses[at] as number) / sum;
    }
  }
}

export function experts(context: KernelContext): void {
  const up = readMatrix(context.input(1));
  const down = readMatrix(context.input(2));
  const x = (floats(context, 0) as Float32Array).slice();
  const choices = integers(context, 3);
  const [epsilon = 0, scale = 1] = floats(context, 5) as Float32Array;
  const [weights, gain, residual, shared, sharedGates] = [4, 6, 7, 8, 9].map((index) => floats(context, index));
  const [upAdapters, downAdapters] = [11, 12].map((index) => adaptersOf(context.input(10), context.input(index)));
  const tokens = x.length / up.inputs;
  const perToken = choices.length / tokens;
  const y = context.output(0, tokens, down.outputs);
  context.output(1, 0, 0);
  for (let token = 0; token < tokens; token++) {
    const row = rowOf(x, token, up.inputs);
    if (gain) normalize(row, gain, epsilon);
    let sums = new Float64Array(down.outputs);
    for (let visit = token * perToken; visit < (token + 1) * perToken; visit++) {
      const member = choices[visit];
      const inner = Float32Array.from(multiply(up, row, { member, adapter: upAdapters?.[token] }));
      const result = multiply(down, inner, { member, adapter: downAdapters?.[token] });
      sums = sums.map((sum, at) => sum + (weights?.[visit] as number) * (result[at] as number));
    }
    const gate = sigmoid(sharedGates?.[token] ?? 0);
    for (const [column, sum] of sums.entries()) {
      const at = token * down.outputs + column;
      y[at] = scale * (sum + gate * (shared?.[at] ?? 0)) + (residual?.[at] ?? 0);
    }
  }
}
