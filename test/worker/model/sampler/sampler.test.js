import assert from 'node:assert/strict';
import fc from 'fast-check';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { Cpu } from '#worker/devices/cpu/cpu.js';
import { Runtime } from '#worker/ground/onnx/runtime.js';
import { Session } from '#worker/ground/onnx/session.js';
import { hostTensor } from '#worker/ground/onnx/tensor.js';
import { isForced } from '#worker/model/constraints/forced-token.js';
import { threefry } from '#worker/model/sampler/noise.js';
import { Sampler } from '#worker/model/sampler/sampler.js';
import { largestGap, sampling, tokens } from '../../../support/engine-client.js';
import { cpuOperators } from '../../../support/real-engine.js';
import { logSoftmax, referenceDistribution } from '../../../support/reference-sampler.js';

const runtime = new Runtime({ threads: 1 });
const { LOGPROBS_MODE_RAW: RAW, LOGPROBS_MODE_TEMPERED: TEMPERED } = v1.LogprobsMode;
// Neither a multiple of 8 nor of the group width, so that masks and groups have a ragged end.
const V = 45;
const custom = new Cpu().samplerOperators(cpuOperators());
const sampler = new Sampler(runtime, new Cpu(), V, 4000, custom);

const randomLogits = (seed, length, spread = 6) =>
  tokens(seed, length, 2 ** 20).map((value) => (value / 2 ** 20 - 0.5) * spread);

/** Samples one row for each case: `logits`, sampling `settings`, and the history and restriction. */
function sample(cases, using = sampler) {
  const rows = cases.map(({ settings, promptIds = [], outputIds = [], restriction, ...key }) => {
    const counts = new Map(promptIds.map((id) => [id, 0]));
    for (const id of outputIds) counts.set(id, (counts.get(id) ?? 0) + 1);
    const resolved = sampling(settings);
    const { choiceIndex = 0, position = outputIds.length } = key;
    return {
      sampling: resolved,
      seed: resolved.seed,
      choiceIndex,
      position,
      outputLength: outputIds.length,
      restriction,
      counts,
    };
  });
  const { length } = cases[0].logits;
  const logits = new Float32Array(cases.length * length);
  for (const [row, each] of cases.entries()) logits.set(each.logits, row * length);
  return using.sample(hostTensor(logits, [cases.length, length]), rows);
}

function assertSameDistribution(result, logprobs) {
  const possible = logprobs.flatMap((logprob, id) => (logprob > -Infinity ? id : []));
  assert.deepEqual(
    result.top.tokenIds.toSorted((a, b) => a - b),
    possible,
  );
  const expected = result.top.tokenIds.map((id) => logprobs[id]);
  assert(largestGap([result.logprob, ...result.top.logprobs], [logprobs[result.tokenId], ...expected]) < 1e-4);
}

/** The same draw has the same token in every mode, and its columns are those modes' logprobs to the bit. */
function assertOtherModes(each, { tokenId }) {
  const changes = [
    { logprobsMode: TEMPERED },
    { logprobsMode: RAW },
    { columns: ['raw_logprobs', 'tempered_logprobs'] },
  ];
  const [tempered, raw, both] = sample(
    changes.map((change) => ({ ...each, settings: { ...each.settings, ...change } })),
  );
  assertSameDistribution(tempered, logSoftmax(each.logits.map((logit) => logit / (each.settings.temperature || 1))));
  assert.deepEqual(
    [tempered.tokenId, both.cells.tempered_logprobs, both.cells.raw_logprobs],
    [tokenId, tempered.logprob, raw.logprob],
  );
}

const MASK = { columns: ['sampling_mask', 'sampling_logprobs', 'sampling_mask_logprobs'] };

/** Asking for the mask changes no draw, and gives the reference's support. */
function assertMask(each, { tokenId }, logprobs) {
  const [{ cells, ...masked }] = sample([{ ...each, settings: { ...each.settings, ...MASK, logprobsMode: RAW } }]);
  const greedy = each.settings.temperature === 0;
  const expected = greedy ? logprobs.map((_, id) => (id === tokenId ? 0 : -Infinity)) : logprobs;
  const top = { tokenIds: [...cells.sampling_mask], logprobs: [...cells.sampling_mask_logprobs] };
  assert.equal(masked.tokenId, tokenId);
  assertSameDistribution({ tokenId, logprob: cells.sampling_logprobs, top }, expected);
}

t.test('a mask has no more than top_k tokens where the last ones tie, and no other token is drawn', async (t) => {
  const logits = Array.from({ length: V }, (_, id) => (id === 30 ? Math.log(2) : id % 2 ? 0 : -1));
  for (const more of [{}, { minTokens: 1, stopTokenIds: [0] }, { allowedTokenIds: [1, 3, 5, 7, 9, 30] }]) {
    const results = sample(
      Array.from({ length: 100 }, (_, seed) => ({ logits, settings: { seed, topK: 3, ...MASK, ...more } })),
    );
    t.strictSame(new Set(results.map(({ cells }) => cells.sampling_mask.join())), new Set(['30,1,3']));
    t.strictSame([...new Set(results.map(({ tokenId }) => tokenId))].sort(), [1, 3, 30]);
    const expected = results.map(({ tokenId }) => Math.log(tokenId === 30 ? 1 / 2 : 1 / 4));
    t.ok(
      largestGap(
        results.map(({ logprob }) => logprob),
        expected,
      ) < 1e-6,
    );
  }
});

t.test(
  "the CPU's own operators find the same tokens as onnxruntime's, with the same logprobs but for rounding",
  async (t) => {
    const size = 5001;
    const samplers = [custom, undefined].map((operators) => new Sampler(runtime, new Cpu(), size, 6, operators));
    const rows = [
      randomLogits(1, size),
      randomLogits(2, size, 500),
      randomLogits(3, size, 1e-3).map((logit) => logit - 40),
      randomLogits(4, size).map(Math.round),
    ];
    for (const topK of [1, 7, 300, 4096]) {
      const settings = { topK, topP: 0.95, logprobs: 9, ...MASK };
      const cases = rows.map((logits) => ({ logits, settings }));
      cases.push({ logits: rows[0], settings: { ...settings, allowedTokenIds: [3, 77, 5000] } });
      const results = samplers.map((each) => sample(cases, each));
      const [ours, theirs] = results.map((each) => each.flatMap(({ logprob, top }) => [logprob, ...top.logprobs]));
      const ids = ({ tokenId, top, cells }) => [tokenId, top.tokenIds, [...cells.sampling_mask]];
      t.strictSame(...results.map((each) => each.map(ids)));
      t.ok(largestGap(ours, theirs) < 1e-6);
      t.equal(sample([{ logits: rows[0].with(9, Number.NaN), settings }], samplers[0])[0].fault, 'model');
    }
  },
);

t.test('Threefry gives the published answers', async (t) => {
  const encrypt = (key0, key1, ...words) => {
    const block = Uint32Array.from(words);
    threefry(key0, key1, block);
    return [...block];
  };
  t.same(encrypt(0, 0, 0, 0), [0x6b200159, 0x99ba4efe]);
  t.same(encrypt(-1, -1, -1, -1), [0x1cb996fc, 0xbb002be7]);
  t.same(encrypt(0x13198a2e, 0x03707344, 0x243f6a88, 0x85a308d3), [0xc4923a9c, 0x483df7a0]);
});

t.test(
  'any batch of settings gives each row the reference distribution, and the bits that it gets alone',
  async (t) => {
    const id = fc.nat(V - 1);
    const hundredths = (min, max) => fc.integer({ min, max }).map((value) => value / 100);
    const settings = fc.record(
      {
        seed: fc.integer(),
        temperature: fc.oneof(fc.constant(0), hundredths(20, 300)),
        topK: fc.nat(V + 5),
        topP: hundredths(1, 100),
        minP: hundredths(0, 100),
        repetitionPenalty: hundredths(50, 200),
        frequencyPenalty: hundredths(-200, 200),
        presencePenalty: hundredths(-200, 200),
        minTokens: fc.nat(8),
        stopTokenIds: fc.array(id, { maxLength: 3 }),
        allowedTokenIds: fc.array(id, { maxLength: 40, size: 'max' }),
        logitBias: fc.uniqueArray(fc.record({ tokenId: id, bias: hundredths(-500, 500) }), {
          selector: ({ tokenId }) => tokenId,
        }),
      },
      { requiredKeys: [] },
    );
    const mask = fc.uint32Array({ minLength: 2, maxLength: 2 });
    const bias = fc.array(fc.tuple(id, hundredths(-300, 300))).map((entries) => new Map(entries));
    const row = fc.record({
      logits: fc.nat().map((seed) => randomLogits(seed, V)),
      settings: settings.map((each) => ({ ...each, logprobs: V })),
      promptIds: fc.array(id),
      outputIds: fc.array(id),
      restriction: fc.record({ mask, bias }, { requiredKeys: [] }),
    });
    let compared = 0;
    const property = fc.property(fc.array(row, { minLength: 1, maxLength: 5 }), (cases) => {
      for (const [at, result] of sample(cases).entries()) {
        const { logprobs, margin } = referenceDistribution(cases[at].logits, cases[at].settings, cases[at]);
        assert.equal(result.fault, logprobs.some(Number.isFinite) ? undefined : 'settings');
        if (result.fault || margin < 1e-4) continue;
        assertSameDistribution(result, logprobs);
        assert.deepEqual(sample([cases[at]])[0], result);
        if (cases[at].settings.temperature === 0) assert.equal(logprobs[result.tokenId], Math.max(...logprobs));
        assertOtherModes(cases[at], result);
        assertMask(cases[at], result, logprobs);
        compared++;
      }
    });
    fc.assert(property, { seed: 1, numRuns: 300 });
    t.ok(compared > 500);
  },
);

const history = { promptIds: tokens(1, 12, V), outputIds: tokens(2, 20, V) };
for (const [name, settings] of Object.entries({
  plain: {},
  cold: { temperature: 0.5 },
  hot: { temperature: 3 },
  'top-k': { topK: 7 },
  'top-p': { topP: 0.7 },
  'min-p': { minP: 0.2 },
  repetition: { repetitionPenalty: 1.8 },
  frequency: { frequencyPenalty: 0.8 },
  presence: { presencePenalty: -1.5 },
  bias: { logitBias: [{ tokenId: 44, bias: 4 }] },
  allowed: { allowedTokenIds: [0, 1, 9, 30, 44] },
  'min-tokens': { minTokens: 21, stopTokenIds: tokens(3, 15, V) },
  together: { temperature: 1.4, topK: 20, topP: 0.9, minP: 0.05, repetitionPenalty: 1.3, frequencyPenalty: 0.3 },
})) {
  t.test(`draws follow the reference distribution: ${name}`, async (t) => {
    const logits = randomLogits(5, V, 4);
    const draws = 4000;
    const cases = Array.from({ length: draws }, (_, seed) => ({ logits, ...history, settings: { ...settings, seed } }));
    const counts = Array(V).fill(0);
    for (const { tokenId } of sample(cases)) counts[tokenId]++;
    const expected = referenceDistribution(logits, settings, history).logprobs.map((value) => draws * Math.exp(value));
    const terms = counts.flatMap((count, id) =>
      count || expected[id] ? (count - expected[id]) ** 2 / expected[id] : [],
    );
    const chiSquare = terms.reduce((sum, term) => sum + term);
    t.ok(chiSquare < terms.length + 4 * Math.sqrt(2 * terms.length), `chi-square ${chiSquare} on ${terms.length}`);
  });
}

t.test('a long tail gets its share of a large vocabulary', async (t) => {
  const size = 20_000;
  const logits = Array.from({ length: size }, (_, id) => (id === 0 ? Math.log(size - 1) : 0));
  const large = new Sampler(runtime, new Cpu(), size, 100);
  const counts = Array(9).fill(0);
  for (let position = 0; position < 20; position++) {
    const cases = Array.from({ length: 100 }, (_, choiceIndex) => ({ logits, position, choiceIndex }));
    for (const { tokenId } of sample(cases, large)) counts[Math.ceil((8 * tokenId) / size)]++;
  }
  const [head, ...eighths] = counts;
  t.ok(Math.abs(head - 1000) < 90 && eighths.every((count) => Math.abs(count - 125) < 44), String(counts));
});

t.test('each seed, choice and position has randomness of its own', async (t) => {
  const stream = (seed, choiceIndex, from = 0) => {
    const key = (_, at) => ({ logits: Array(V).fill(0), settings: { seed }, choiceIndex, position: from + at });
    return sample(Array.from({ length: 400 }, key)).map(({ tokenId }) => tokenId);
  };
  const streams = [stream(0, 0), stream(0, 1), stream(1, 0), stream(2 ** 32, 0), stream(-2, 0), stream(0, 0, 1)];
  for (const [index, first] of streams.entries()) {
    for (const second of streams.slice(index + 1)) t.ok(first.filter((id, at) => id === second[at]).length < 25);
  }
  t.same(stream(0, 0, 1).slice(0, -1), streams[0].slice(1));
});

t.test('filters that reach past the best 256 and the best 4096 tokens are exact', async (t) => {
  const logits = randomLogits(7, 9001, 3).map((logit, id) => Math.fround(logit + id * 1e-7));
  const filters = [{ topP: 0.01 }, { topP: 0.4 }, { topP: 0.97 }, { topK: 300 }, { topK: 5000, topP: 0.9 }];
  const cases = [...filters, { minP: 0.5, topP: 0.99 }].map((each) => ({
    logits,
    settings: { ...each, logprobs: 9001 },
  }));
  for (const [at, result] of sample(cases, new Sampler(runtime, new Cpu(), 9001, 6)).entries()) {
    t.doesNotThrow(() => assertSameDistribution(result, referenceDistribution(logits, cases[at].settings).logprobs));
  }
});

t.test("raw mode and scoring give the model's own logprobs", async (t) => {
  const logits = randomLogits(9, V);
  const raw = logSoftmax(logits);
  const order = [...raw.keys()].sort((a, b) => raw[b] - raw[a]);
  const settings = { temperature: 0.4, topK: 3, logitBias: [{ tokenId: order[9], bias: 20 }], logprobs: V };
  const [processed, unprocessed] = sample([
    { logits, settings },
    { logits, settings: { ...settings, logprobsMode: RAW } },
  ]);
  t.same([processed.tokenId, unprocessed.tokenId], [order[9], order[9]]);
  t.equal(processed.top.tokenIds.length, 3);
  assertSameDistribution(unprocessed, raw);

  const [scored] = sampler.score(hostTensor(Float32Array.from(logits), [1, V]), [
    { row: 0, tokenId: order[4], alternatives: 2 },
  ]);
  t.match(scored, { rank: 5, top: { tokenIds: order.slice(0, 2) } });
  t.ok(Math.abs(scored.logprob - raw[order[4]]) < 1e-5);
});

t.test('a token counts as forced exactly where the masks leave no other', async (t) => {
  const few = fc.array(fc.constantFrom(0, 31, 32, 44), { maxLength: 3 });
  const maskOf = (ids) =>
    Uint32Array.from([0, 1], (at) => ids.reduce((word, id) => word | (id >> 5 === at && 1 << id), 0));
  const settings = fc.record({ allowedTokenIds: few, stopTokenIds: few, minTokens: fc.nat(1) });
  let forced = 0;
  const property = fc.property(settings, fc.option(few.map(maskOf), { nil: undefined }), (each, mask) => {
    const { logprobs } = referenceDistribution(randomLogits(1, V), each, { restriction: { mask } });
    const alone = logprobs.filter(Number.isFinite).length === 1;
    forced += alone;
    return isForced(sampling({ ...each, topK: 1 }), 0, mask) === alone;
  });
  fc.assert(property, { seed: 1, numRuns: 400 });
  t.ok(forced > 50);
});

t.test("the padding of CUDA's TopK is no alternative", async (t) => {
  // Its radix kernel sorts the lowest float32, under an ID that was never written, above minus infinity.
  const { run } = Session.prototype;
  const { restore } = t.capture(Session.prototype, 'run', function (inputs, outputs) {
    run.call(this, inputs, outputs);
    for (const [at, value] of outputs.ids ? outputs.values.data.entries() : []) {
      if (value === -Infinity) [outputs.values.data[at], outputs.ids.data[at]] = [-3.4028234663852886e38, 7n];
    }
  });
  const [{ top }] = sample([{ logits: randomLogits(1, V), settings: { allowedTokenIds: [3, 4], logprobs: 40 } }]);
  restore();
  t.same(top.tokenIds.toSorted(), [3, 4]);
});

t.test('a forced token gets the logprob that it would have been drawn with', async (t) => {
  const logits = randomLogits(11, V);
  const { logprobs } = referenceDistribution(logits, { temperature: 0.7, topK: 9 });
  const forced = logits.map((_, id) => ({ logits, settings: { temperature: 0.7, topK: 9, forcedTokenIds: [id] } }));
  for (const [id, { tokenId, logprob, fault }] of sample(forced).entries()) {
    t.ok(tokenId === id && !fault && (logprob === logprobs[id] || Math.abs(logprob - logprobs[id]) < 1e-5));
  }
});

t.test('extreme settings give finite numbers, and bad logits fail their own row only', async (t) => {
  const logits = randomLogits(13, V);
  const best = logits.indexOf(Math.max(...logits));
  const certain = [{ temperature: 1e-300 }, { topP: 1e-300 }, { minP: 1 }, { topK: 1 }];
  for (const result of sample(certain.map((settings) => ({ logits, settings })))) {
    t.same([result.tokenId, Math.abs(result.logprob), result.fault], [best, 0, undefined]);
  }
  const [flat] = sample([{ logits, settings: { temperature: 3e38, allowedTokenIds: [1, 2] } }]);
  t.ok(Math.abs(flat.logprob - Math.log(0.5)) < 1e-6);

  const settings = { topP: 0.9, logprobs: 3 };
  const bad = [Number.NaN, Infinity].map((value) => logits.with(3, value));
  const results = sample([...bad, Array(V).fill(Number.NaN), logits].map((each) => ({ logits: each, settings })));
  t.same(
    results.map(({ fault }) => fault),
    ['model', 'model', 'model', undefined],
  );
  t.same(results[3], sample(Array(4).fill({ logits, settings }))[3]);
});
