// The AMX build on any x86 processor: its tile instructions are those of plain-amx.h, and all else is the real thing.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import t from 'tap';
import { readModelConfig } from '#worker/architectures/config.js';
import { builds, sourceFolder, usableBuilds } from '#worker/devices/cpu/build.js';
import { Cpu } from '#worker/devices/cpu/cpu.js';
import { encodeHeader } from '#worker/devices/cpu/kernels.js';
import { nativeKernels } from '#worker/devices/cpu/native-kernels.js';
import { loadLibrary } from '#worker/ground/onnx/c-api.js';
import { narrow } from '#worker/ground/onnx/floats.js';
import { copyBytes } from '#worker/ground/onnx/host-memory.js';
import { Runtime } from '#worker/ground/onnx/runtime.js';
import { selfCheck } from '#worker/model/self-check/self-check.js';
import { largestGap, tokens } from '../../../support/engine-client.js';
import { cpuOperators, realModel } from '../../../support/real-engine.js';
import { temporaryFolder, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

if (!builds.amx) {
  t.plan(0, 'AMX is x86');
  process.exit();
}

const runtime = new Runtime({ threads: 2 });
const onVectors = cpuOperators({ operators: usableBuilds({}).find((name) => name !== 'amx') });

/** A compiler by whose word the processor has AMX, and which builds for the vectors that it really has. */
function pretend(amxFlags) {
  const folder = temporaryFolder();
  writeFileSync(join(folder, 'claim.c'), 'const char *best_build(void) { return "amx"; }');
  const script = `#!/bin/sh
for word; do shift; case "$word" in -m*) ;; *) set -- "$@" "$word";; esac; done
case "$*" in
*processor.c*) exec cc -shared -fPIC "${folder}/claim.c" -o "$word";;
*-DAMX*) exec cc "$@" -Og ${builds[onVectors.name].join(' ')} ${amxFlags};;
*) exec cp "${onVectors.library}" "$word";;
esac`;
  writeFileSync(join(folder, 'cc'), script, { mode: 0o755 });
  return (options) => {
    process.env.CC = join(folder, 'cc');
    return new Cpu().operators('bfloat16', { operatorCache: folder, ...options });
  };
}

const plainForm = fileURLToPath(new URL('plain-amx.h', import.meta.url));
const choose = pretend(`-Werror -I "${sourceFolder}" -include "${plainForm}"`);
const { operators, warning } = choose();

t.test('AMX serves only if it builds and passes its self-check', async (t) => {
  t.same([operators.name, warning], ['amx', undefined]);
  const breakAmx = loadLibrary(operators.library).func('void break_amx(int)');
  t.teardown(() => breakAmx(0));
  const next = { name: 'avx512-vnni' };
  for (const fault of [1, 2]) {
    breakAmx(fault);
    t.match(choose(), { operators: next, warning: /failed its self-check.*avx512-vnni build serves/ });
    t.throws(() => choose({ operators: 'amx' }), /failed its self-check/);
  }
  t.match(pretend('--no-such-flag')(), { operators: next, warning: /no-such-flag/ });
});

/** The logits of one text, read in spans of these lengths. */
function logitsOf({ config, decoder }, lengths) {
  const text = tokens(3, 150);
  let start = 0;
  return lengths.flatMap((length) => {
    const span = { blocks: [4, 1, 2], start, tokens: text.slice(start, start + length) };
    const logits = new Float32Array(length * config.vocabSize);
    copyBytes(logits, decoder.run([span], [...span.tokens.keys()]).data, logits.byteLength);
    start += length;
    return [...logits];
  });
}

for (const [architecture, config] of [
  ['llama', { hidden_size: 72, intermediate_size: 101, attention_bias: true, mlp_bias: true }],
  ['granitemoe', { intermediate_size: 37, tie_word_embeddings: true }],
]) {
  t.test(`${architecture} is as on vectors but for rounding, and has the same bits in any batch`, async (t) => {
    const folder = tinyCheckpoint({ architecture, dtype: 'BF16', config });
    const model = realModel(runtime, folder, { operators });
    const whole = logitsOf(model, [150]);
    const gap = largestGap(whole, logitsOf(realModel(runtime, folder, { operators: onVectors }), [150]));
    t.ok(gap > 0 && gap < 3e-5, `within ${gap}`);
    t.equal(largestGap(logitsOf(model, [1, 2, 16, 17, 33, 64, 1, 15, 1]), whole), 0);
    t.equal(largestGap(logitsOf(model, [49, 65, 31, 5]), whole), 0);
  });
}

t.test('with adapters on linear layers and experts it agrees with the operators in TypeScript', async (t) => {
  const like = readModelConfig(tinyCheckpoint({ architecture: 'granitemoe' }));
  const { results } = selfCheck(runtime, new Cpu(), operators, like, {
    short: true,
    adapters: true,
    withoutSampler: true,
  });
  t.ok(results.some(({ name }) => name === 'adapters'));
  for (const { name, passed } of results) t.ok(passed, name);
});

t.test('the int8 copy of a matrix in pairs is the one that its rows give', async (t) => {
  const [cpu, kernels] = [new Cpu(), nativeKernels(operators.library)];
  const shape = { outputs: 45, inputs: 75, gated: true };
  const rows = narrow(
    'bfloat16',
    Float32Array.from(tokens(1, 90 * 75, 1000), (value) => value / 500 - 1),
  );
  const [paired, expected] = ['bfloat16', 'int8'].map((type) => {
    const matrix = cpu.allocate(kernels.matrixBytes({ type, ...shape }));
    copyBytes(matrix, encodeHeader({ type, ...shape }), 20);
    kernels.packRows(matrix, 0, 90, 'bfloat16', rows);
    return matrix;
  });
  const { bytes, write } = cpu.quantizer(operators);
  const copy = cpu.allocate(bytes(paired));
  write(paired, copy);
  // A lane past the last output has a scale only in the copy, so this is the first panel.
  const firstPanel = (matrix) => {
    const read = Buffer.alloc(kernels.matrixBytes({ type: 'int8', ...shape, outputs: 1 }));
    copyBytes(read, matrix, read.length);
    return read.toString('hex');
  };
  t.equal(firstPanel(copy), firstPanel(expected));
});
