// Takes fixed logits through every stage of the sampler, on a device and on the CPU.

import { v1 } from '../../../proto/contract.js';
import type { Device } from '../../devices/device.js';
import { hostDevice } from '../../devices/devices.js';
import type { Runtime } from '../../ground/onnx/runtime.js';
import { hostTensor } from '../../ground/onnx/tensor.js';
import type { Scored } from '../sampler/sample-row.js';
import { Sampler } from '../sampler/sampler.js';
import { type CheckResult, compare, limitsOf, type Pair, sampleRow } from './comparison.js';
import { uniform } from './generated-model.js';

const rows = 4;

export function checkSampler(runtime: Runtime, device: Device, vocabSize: number): CheckResult {
  const [actual, expected] = [device, hostDevice()].map((each) => {
    const sampler = new Sampler(runtime, each, vocabSize, rows);
    try {
      return sampleAll(sampler, vocabSize);
    } finally {
      sampler.close();
      each.release();
    }
  }) as [Scored[], Scored[]];
  const pairs = actual.map((scored, at): Pair => [scored, expected[at]]);
  return compare('sampling', pairs, limitsOf.float32);
}

function sampleAll(sampler: Sampler, vocabSize: number): Scored[] {
  const logits = uniform(3, rows * vocabSize).map((value) => 8 * value);
  const counts = new Map(Array.from({ length: Math.floor(vocabSize / 5) }, (_, id) => [id * 5, id % 3]));
  const plain = [{ temperature: 0 }, { temperature: 0.7 }, { logprobsMode: v1.LogprobsMode.LOGPROBS_MODE_RAW }, {}];
  const adjusted = [
    sampleRow({ topP: 0.5, temperature: 0.7, logprobsMode: v1.LogprobsMode.LOGPROBS_MODE_TEMPERED }),
    sampleRow({ topP: 0.9, minP: 0.5 }),
    sampleRow({ allowedTokenIds: [7, 9, vocabSize - 1], logitBias: [new v1.LogitBias({ tokenId: 7, bias: 2 })] }),
    { ...sampleRow({ repetitionPenalty: 1.3, frequencyPenalty: 0.5 }), counts },
  ];
  // CUDA's TopK has another kernel for each of these ranges.
  const cutoffs = [3, 20, 50, 200, 1000, 5000].map((topK) => [{ topK }, { topK, topP: 0.8 }, {}, {}].map(sampleRow));
  // Where masks leave fewer tokens than are asked for, some of those kernels fill up the list with padding.
  const few = { allowedTokenIds: [7, 9, vocabSize - 1] };
  const padded = [20, 50, 300].map((k) =>
    [{ ...few, logprobs: k }, { ...few, topK: k }, { ...few, topK: k, topP: 0.8 }, { logprobs: k }].map(sampleRow),
  );
  const columns = ['sampling_mask', 'sampling_logprobs', 'sampling_mask_logprobs'];
  const masks = [20, 300, 4096].map((topK) =>
    [{ topK }, { topK, topP: 0.1 }, { ...few, topK }, {}].map((each, row) =>
      sampleRow(row < 3 ? { ...each, columns } : each),
    ),
  );
  const batches = [plain.map(sampleRow), adjusted, ...cutoffs, ...padded, ...masks];
  return batches.flatMap((batch) => sampler.sample(hostTensor(logits, [rows, vocabSize]), batch));
}
