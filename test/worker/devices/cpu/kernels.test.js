// Every build of the C operators that this processor runs, against the ones in TypeScript.
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import t from 'tap';
import { builds, commonFlags, kernelSources, sourceFolder, usableBuilds } from '#worker/devices/cpu/build.js';
import { copyBytes } from '#worker/ground/onnx/host-memory.js';
import { Runtime } from '#worker/ground/onnx/runtime.js';
import { largestGap, tokens } from '../../../support/engine-client.js';
import { needs } from '../../../support/programs.js';
import { cpuOperators, realModel } from '../../../support/real-engine.js';
import { temporaryFolder, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const runtime = new Runtime({ threads: 2 });

/** The logits of a long prefill, then of ragged steps over shared blocks, in which tiles have every number of rows. */
function logitsOf(folder, options) {
  const { config, decoder } = realModel(runtime, folder, { operators: cpuOperators(options) });
  const run = (spans) => {
    const rows = spans.flatMap((span) => span.tokens).length;
    const logits = new Float32Array(rows * config.vocabSize);
    copyBytes(logits, decoder.run(spans, [...Array(rows).keys()]).data, logits.byteLength);
    return [...logits];
  };
  const prefill = run([{ blocks: [9, 4, 7], start: 0, tokens: tokens(0, 131) }]);
  const decodes = Array.from({ length: 13 }, (_, step) => {
    const span = (_, row) => ({
      blocks: [9, 4, 10 + row],
      start: 128 + step - row,
      tokens: tokens(step + row, 1),
      // A hybrid's newest row starts from the prefill's state.
      state: { from: row === step ? 0 : 1 + row, to: 1 + row },
    });
    return run(Array.from({ length: step + 1 }, span));
  });
  decoder.close();
  return prefill.concat(...decodes);
}

const ODD_SIZES = { hidden_size: 72, intermediate_size: 101, attention_bias: true, mlp_bias: true };
for (const [architecture, dtype, config, quantize] of [
  ['gemma3_text', 'BF16', { hidden_size: 72 }],
  ['llama', 'BF16', ODD_SIZES],
  ['llama', 'BF16', ODD_SIZES, 'int8'],
  ['qwen3', 'F16', { head_dim: 80, num_attention_heads: 7, num_key_value_heads: 1, tie_word_embeddings: true }],
  ['qwen3', 'F16', { tie_word_embeddings: true }, 'int8'],
  ['mistral', 'F32', { head_dim: 64, num_key_value_heads: 4 }],
  ['smollm3', 'F32', { use_sliding_window: true, sliding_window: 3 }],
  ['granitemoe', 'BF16', { intermediate_size: 37 }],
  ['qwen3_moe', 'F32', { norm_topk_prob: false }, 'int8'],
  ['qwen3_5', 'BF16', { linear_value_head_dim: 80, linear_num_value_heads: 6, partial_rotary_factor: 0.375 }],
]) {
  t.test(`${architecture} in ${quantize ?? dtype}`, async (t) => {
    const folder = tinyCheckpoint({ architecture, dtype, config });
    const expected = logitsOf(folder, { operators: 'typescript', quantize });
    let first;
    for (const operators of usableBuilds({})) {
      const logits = logitsOf(folder, { operators, quantize });
      // In int8 only the C operators round the activations, to 16 bits.
      const gap = largestGap(logits, expected);
      t.ok(gap < (quantize ? 3e-3 : 3e-5), `${operators} is within ${gap}`);
      if (operators === 'amx' && dtype === 'BF16' && !quantize) continue;
      first ??= logits;
      if (operators !== 'portable') t.equal(largestGap(logits, first), 0, 'every build that fuses has the same bits');
    }
  });
}

const crossTools = needs('aarch64-linux-gnu-gcc', 'qemu-aarch64');
t.test("the NEON build gives the bits of this processor's, and neither has a warning", crossTools, async (t) => {
  const sources = [
    fileURLToPath(new URL('harness.c', import.meta.url)),
    ...kernelSources.map((name) => join(sourceFolder, name)),
  ];
  const build = (compiler, flags) => {
    const program = join(temporaryFolder(), 'harness');
    execFileSync(compiler, [...commonFlags, '-Werror', ...flags, '-I', sourceFolder, ...sources, '-o', program]);
    return program;
  };
  const native = execFileSync(build('cc', builds[usableBuilds({}).find((name) => name !== 'amx')]), {
    encoding: 'utf8',
  });
  t.equal(execFileSync('qemu-aarch64', [build('aarch64-linux-gnu-gcc', ['-static'])], { encoding: 'utf8' }), native);
  t.equal(new Set(native.trim().split('\n')).size, 4 * 54 + 3 + 3 + 2, 'each case has a result of its own');
  t.notMatch(native, /nan/);
});
