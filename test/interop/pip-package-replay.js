/** The cases of pip-package.test.js for replay and distillation. They share its Python process. */
import { readFileSync } from 'node:fs';
import { CHAT, httpClient, user } from '../support/http-client.js';
import { localFleet } from '../support/local-fleet.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { templateFile } from './python.js';
import { sameLogprobs } from './server.js';

const agrees = (t, { found, wanted }, message) => sameLogprobs(t, found, wanted, message);

const allOne = (t, ratios, message) => sameLogprobs(t, ratios, Array(ratios.length).fill(1), message);

/** Serves a checkpoint from this process, for the options of the Python client. */
async function served(t, checkpoint) {
  const [model, weights_root] = [tinyCheckpoint(checkpoint), temporaryFolder()];
  const fleet = await localFleet(t, model, [{ adapterLimits: { count: 1, rank: 8 } }]);
  const { url } = await fleet.gateway({ weightsRoot: [weights_root], maxSamplingMask: 20 });
  return { server: { url, weights_root }, model };
}

/** The server of `both` must still have its starting weights. */
export function distillationCases(t, python, both) {
  t.test("a teacher's scores are transformers'", async (t) => {
    for (const [rank, label] of [
      [0, ['default', null]],
      [4, ['wise', 'default']],
    ]) {
      const report = await python('teacher_scores', { ...both, rank });
      agrees(t, report, 'of its own tokens, the best ones and candidates');
      t.strictSame([report.labels, report.padding], [[label, label], '-inf']);
    }
  });

  t.test('a student and its teacher behind one URL', async (t) => {
    const [model, teacher] = [both.model, tinyCheckpoint({ seed: 77 })];
    const [students, teachers] = await Promise.all([
      localFleet(t, model, [{ adapterLimits: { count: 1, rank: 64 } }]),
      localFleet(t, teacher, [{ pool: 'large' }]),
    ]);
    const worker = [students.workers[0].address, `large=${teachers.workers[0].address}`];
    const server = { url: (await students.gateway({ worker })).url };
    const { losses, first } = await python('distil_example', { server, model, teacher });
    sameLogprobs(t, [losses[0]], [first], "the example's loss is transformers' KL");
    t.ok(losses.at(-1) < 0.9 * losses[0], `which falls: ${losses}`);

    const { frozen, deleted, base_behind, ...report } = await python('several_models', {
      server,
      model,
      large: teacher,
    });
    t.strictSame(report, {
      kept: 'default',
      versions: ['7', '3', 'default'],
      as_before: [false, false, true],
      spans: [null, 'large'],
      under_adapter: '7',
      batches: [
        [[{ version: '7' }], ['judged']],
        [[{ version: '3', model: 'large' }], ['judged']],
      ],
    });
    t.match([frozen, deleted], [/sampled by 'before'/, /"before" does not exist/]);
    t.match(base_behind, /Version "6" .* expects 7/);
    t.match(await python('lost_name', both), /no longer has 'brief'/);
  });
}

export function replayCases(t, python) {
  t.test('replayed experts give the loss and the gradients of routing by hand', async (t) => {
    for (const [family, ...setup] of [
      ['granitemoe'],
      ['granitemoe', 'checkpoints', 'reentrant'],
      ['qwen3_moe', 'checkpoints', 'peft'],
      ['qwen3_5_moe_text', 'wrappers'],
      ['deepseek_v2'],
    ]) {
      const report = await python('replayed_training', { family, setup });
      agrees(t, report, `${family} ${setup}: two batches, and then the second without replay`);
      t.ok(Math.abs(report.found[1] - report.found[2]) > 0.01, 'which differs');
      t.ok(report.gradient_gap < 1e-5 && report.router_gradient > 0.1, 'gradients', report);
    }
    t.match(await python('replay_refusals', {}), {
      dense: /no blocks of experts/,
      no_topk: /cannot be replayed/,
      layers: /3 layers/,
      k: /2 experts, not 1/,
      expert: /expert 8/,
      positions: /\[2, 5\]/,
      transposed: /\[6, 2\]/,
    });
  });

  t.test('a logprob under a mask is that of a softmax over the mask', async (t) => {
    for (const seed of [1, 2, 3]) agrees(t, await python('masked_logprobs', { seed }), 'with its gradient');
  });

  // In the cases below, a router that is left to itself takes the worst experts.
  t.test('a mixture', async (t) => {
    const chatTemplate = readFileSync(templateFile('qwen2_5'), 'utf8');
    const config = { max_position_embeddings: 1024 };
    const both = await served(t, { architecture: 'granitemoe', chatTemplate, config });

    await t.test('a batch replays its episodes', async (t) => {
      const http = httpClient(both.server.url);
      const recorded = { return_sampling_mask: true, return_routed_experts: true, top_logprobs: 2 };
      async function episode(id, sampling, turns) {
        await http.ok(`/sessions/${id}`, { sampling: { ...recorded, seed: 1, ...sampling } }, { method: 'PATCH' });
        const messages = [];
        while (messages.length < 2 * turns) {
          messages.push(user('Hi'));
          messages.push((await http.ok(`/sessions/${id}${CHAT}`, { messages, max_tokens: 5 })).choices[0].message);
        }
        return (await http.ok(`/sessions/${id}/trajectories`)).trajectories[0];
      }
      const rows = [await episode('a1', { temperature: 0.7, top_p: 0.9 }, 2), await episode('a2', { top_k: 3 }, 1)];
      const report = await python('batch_replay', { ...both, prefix: 'a' });
      for (const mode of ['processed', 'tempered', 'raw']) agrees(t, report[mode], mode);
      const unpadded = (tensor) =>
        tensor.map((row, at) => row.slice(0, rows[at].token_ids.length).map((list) => list.filter(isValue)));
      const isValue = (value) => value !== -1 && value !== '-Infinity';
      t.strictSame(
        [report.masks, report.top_ids, report.top_logprobs].map(unpadded),
        [(row) => row.sampling_mask, (row) => row.top_logprobs.ids, (row) => row.top_logprobs.logprobs].map((of) =>
          rows.map(of),
        ),
        'its tensors hold what the export does',
      );

      await episode('b', { top_p: 0.9, presence_penalty: 1 }, 1);
      t.match((await python('batch_replay', { ...both, prefix: 'b' })).processed, { text: /presence_penalty/ });
      await episode('c', { top_p: 0.9, return_sampling_mask: false }, 1);
      t.match((await python('batch_replay', { ...both, prefix: 'c' })).processed, { text: /need sampling masks/ });
    });

    const split = { gradient_accumulation_steps: 2, steps_per_generation: 4, max_steps: 1, beta: 0.1 };
    const turns = {
      max_tool_calling_iterations: 1,
      max_completion_length: 200,
      generation_kwargs: { max_tokens: 4, seed: 1 },
    };
    await trains(t, 'TRL trains it', both, { settings: { max_steps: 3 } }, 3);
    await trains(t, 'through tool calls', both, { tools: true, settings: { ...turns, max_steps: 1 } }, 1);
    const { kl } = await trains(t, 'as an adapter, in shuffled parts', both, { lora: true, settings: split }, 1);
    t.ok(kl > 0.01, 'against a reference with its own experts');
    agrees(t, await python('trl_replay', { ...both, kind: 'RLOO', settings: { max_steps: 1 } }), 'RLOO');
    const { ratios } = await python('trl_replay', { ...both, replays: false, settings: { max_steps: 1 } });
    t.ok(ratios[0] < 0.9, 'without replay the ratio is not 1');
    const wide = { ...both, settings: { top_k: 21, max_steps: 1 } };
    allOne(t, (await python('trl_replay', wide)).ratios, 'with a top_k that is too large for a mask');
    const { found, wanted } = await python('verl_experts', both);
    t.strictSame(found, wanted, "verl gets transformers' experts");
  });

  t.test('a hybrid', async (t) => {
    await trains(t, 'TRL trains it', await served(t, { architecture: 'qwen3_5_moe_text' }), {}, 2);
  });

  async function trains(t, name, both, options, steps) {
    const report = await python('trl_replay', { ...both, ...options });
    allOne(t, report.ratios, `${name}: TRL's ratios with top_p 0.9`);
    agrees(t, report, "over transformers' own top_p");
    t.equal(report.gradients.filter((norm) => norm > 0).length, steps, 'steps with a gradient');
    return report;
  }
}
