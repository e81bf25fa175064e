// Which layouts of a checkpoint an outside engine may be given. What each engine reads is from its own loaders.
import t from 'tap';
import { checkLayout } from '#worker/backends/remote/checkpoint-check.js';
import { sglangReadsFusedExperts } from '#worker/backends/remote/sglang-control.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const VLLM = {};

for (const architecture of ['granitemoe', 'qwen3_moe']) {
  t.test(architecture, async (t) => {
    const [published, fused] = [false, true].map((fused) => tinyCheckpoint({ architecture, fused }));
    t.doesNotThrow(() => checkLayout(fused, published, published, VLLM));
    t.doesNotThrow(() => checkLayout(published, fused, fused, VLLM));
    const edit = (tensor) => (/1\..*experts\.down_proj/.test(tensor.name) ? { ...tensor, name: 'other' } : tensor);
    t.throws(
      () => checkLayout(tinyCheckpoint({ architecture, fused: true, edit }), published, published, VLLM),
      /has shape/,
    );

    const sglang = () => checkLayout(fused, published, published, { readsFusedExperts: sglangReadsFusedExperts });
    if (architecture === 'granitemoe') t.doesNotThrow(sglang);
    else t.throws(sglang, /would pass over model.layers.0.mlp.experts.gate_up_proj.*save_pretrained/);
  });
}

for (const architecture of ['llama', 'gemma3', 'qwen3_5']) {
  t.test(`${architecture}: an engine that ties the head refuses one that was trained apart`, async (t) => {
    const [tied, untied] = [true, false].map((tied) => tinyCheckpoint({ architecture, tied }));
    t.doesNotThrow(() => checkLayout(tied, tied, tied, VLLM));
    t.doesNotThrow(() => checkLayout(untied, untied, untied, VLLM));
    t.throws(() => checkLayout(untied, tied, tied, VLLM), /lm_head.weight in .* differs .* the engine ties the two/);
  });
}
