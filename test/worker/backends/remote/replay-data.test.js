// Sampling masks and routed experts through outside engines, against the mock model's own arithmetic.
import t from 'tap';
import { largestGap } from '../../../support/engine-client.js';
import { checkpoint, engineFleet } from '../../../support/engine-fleet.js';
import { CHAT, user } from '../../../support/http-client.js';
import { Refused } from '../../../support/mock-engine-control.js';
import { grammarMask, logitsAfter, routesAt, sampleInEarnest, scoringOptions } from '../../../support/mock-sampler.js';
import { numbersIn } from '../../../support/packed-arrays.js';
import { until } from '../../../support/processes.js';
import { logSoftmax, referenceDistribution } from '../../../support/reference-sampler.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const mixture = { architecture: 'qwen3_moe', config: { num_experts: 4, num_experts_per_tok: 2 } };
const model = tinyCheckpoint(mixture);
const prompt = [10, 11, 12];
const sorted = (ids) => ids.toSorted((a, b) => a - b);
const routesOf = (ids, start = 0, weightsAt = () => 0) =>
  ids.slice(start, -1).flatMap((_, at) => routesAt(ids, start + at, weightsAt(start + at)));

async function start(t, format, flags) {
  const { serverInfo, score } = scoringOptions(model, true);
  const { vllm_config } = serverInfo;
  vllm_config.model_config.return_sampling_mask = flags.masks;
  vllm_config.aux_output_config = { enable_return_routed_experts: flags.routes };
  const info = { vllm_config, enable_return_routed_experts: flags.routes, sampling_mask_max_tokens: 100 };
  const refuseUnmaskable = ({ temperature = 1, top_k = 0 }) => {
    if (flags.masks && !(temperature > 0 && top_k > 0))
      throw new Refused(400, { error: { message: 'needs top_k > 0' } });
  };
  const checkedScore = (body, engine) => refuseUnmaskable(body.sampling_params) ?? score(body, engine);
  const fleet = await engineFleet(t, [format], { model, mock: { serverInfo: info, score: checkedScore } });
  const [engine] = fleet.engines;
  sampleInEarnest(engine, flags);
  const { answer } = engine;
  engine.answer = async (body, response) => refuseUnmaskable(body.sampling_params) ?? answer(body, response);
  const call = (sampling_params, fields) =>
    fleet.call('/generate', {
      input_ids: prompt,
      sampling_params: { max_new_tokens: 4, ...sampling_params },
      ...fields,
    });
  const generate = async (...given) => {
    const { body, status, text } = await call(...given);
    if (status !== 200) throw new Error(text);
    return { ...body.meta_info, output: body.output_ids, ids: [...prompt, ...body.output_ids] };
  };
  return { fleet, engine, call, generate };
}

for (const [name, format, flags] of [
  ['vLLM, whose masks are read from its best tokens', 'vllm', { routes: true }],
  ['vLLM with --return-sampling-mask', 'vllm', { routes: true, masks: true }],
  ['SGLang', 'incremental sglang', { routes: true }],
]) {
  t.test(name, async (t) => {
    const { fleet, engine, call, generate } = await start(t, format, flags);

    await t.test('a mask is the support, and its logprobs are renormalised over it', async (t) => {
      for (const [params, sampling, mode] of [
        [{ top_k: 5, temperature: 0.7 }, { topK: 5, temperature: 0.7 }, 'selected'],
        [{ top_k: 9, top_p: 0.6 }, { topK: 9, topP: 0.6 }, 'support'],
        [{ top_k: 4, regex: 'a+' }, { topK: 4 }, 'selected'],
        [{ temperature: 0 }, { topK: 1 }, 'selected'],
      ]) {
        const fields = {
          return_sampling_mask: true,
          sampling_logprobs_mode: mode,
          return_logprob: true,
          top_logprobs_num: 2,
        };
        const reply = await generate({ ...params, logprobs_mode: 'processed' }, fields);
        for (const [at, id] of reply.output.entries()) {
          const restriction = params.regex && { mask: grammarMask(at) };
          const { logprobs } = referenceDistribution(logitsAfter(reply.ids[2 + at]), sampling, { restriction });
          const mask = reply.output_token_sampling_mask[at];
          t.strictSame(
            sorted(mask),
            [...logprobs.keys()].filter((each) => logprobs[each] > -Infinity),
          );
          const tuples = [reply.output_token_logprobs[at], ...reply.output_top_logprobs[at]];
          const found = [reply.output_token_sampling_logprobs[at], tuples.map(([logprob]) => logprob)].flat();
          const ids = [mode === 'support' ? mask : id, tuples.map(([, each]) => each)].flat();
          t.ok(
            largestGap(
              found,
              ids.map((each) => logprobs[each]),
            ) < 1e-4,
          );
        }
      }
    });

    await t.test('a request without a mask is served as ever', async (t) => {
      for (const temperature of [0, 1]) {
        const { output_token_logprobs, ids, ...reply } = await generate({ temperature }, { return_logprob: true });
        const rows = ids.slice(2, -1).map((id) => logSoftmax(logitsAfter(id)));
        t.ok(
          largestGap(
            output_token_logprobs.map(([value]) => value),
            rows.map((row, at) => row[ids[3 + at]]),
          ) < 1e-4,
        );
        if (temperature === 0)
          t.same(
            ids.slice(3),
            rows.map((row) => row.indexOf(Math.max(...row))),
          );
        t.notOk(reply.output_token_sampling_mask ?? reply.routed_experts);
      }
    });

    await t.test('routed experts cover every position but the last, however the output comes and ends', async (t) => {
      const { output } = await generate({ temperature: 0 });
      for (const [params, start = 0, length = params.max_new_tokens] of [
        [{ max_new_tokens: 0 }],
        [{ max_new_tokens: 70, ignore_eos: true, stop: 'never said' }, 2],
        [{ max_new_tokens: 5, forced_token_ids: [70, 71] }, 3],
        [{ max_new_tokens: 5, regex: 'a+' }],
        [{ temperature: 0, ignore_eos: true, stop_token_ids: [output[1]] }, 0, 2],
      ]) {
        const { ids, ...reply } = await generate(params, {
          return_routed_experts: true,
          routed_experts_start_len: start,
        });
        t.equal(ids.length, prompt.length + length);
        t.strictSame(numbersIn(reply.routed_experts, 'int32'), routesOf(ids, start), JSON.stringify(params));
      }
    });

    await t.test('across an update, each row is of the weights that sampled the next token', async (t) => {
      const sampling = { return_routed_experts: true, return_sampling_mask: true, top_k: 3, ignore_eos: true };
      await fleet.ok('/sessions/s', { sampling }, { method: 'PATCH' });
      const { answer } = engine;
      let legs = 0;
      // The first leg has 64 tokens, and the second is in the engine as the update comes.
      engine.answer = (body, response) => {
        engine.holdAt = ++legs === 2 ? 1 : Infinity;
        return answer(body, response);
      };
      const turn = fleet.stream(`/sessions/s${CHAT}`, { messages: [user('Hi')], max_tokens: 70 });
      await until(() => engine.held > 0, { interval: 2 });
      t.equal((await fleet.update('1', checkpoint(mixture))).status, 200);
      await turn;
      const [{ token_ids, routed_experts, weight_versions, sampling_mask }] = (
        await fleet.ok('/sessions/s/trajectories')
      ).trajectories;
      t.match(weight_versions, [{ version: 'default' }, { version: '1', start: token_ids.length - 6 }]);
      const weightsAt = (position) => (position + 1 < weight_versions[1].start ? 0 : engine.weights);
      t.strictSame(numbersIn(routed_experts.data, 'uint8'), routesOf(token_ids, 0, weightsAt));
      const best = (logits) => sorted([...logits.keys()].sort((a, b) => logits[b] - logits[a]).slice(0, 3));
      const first = token_ids.length - 71;
      const expected = token_ids.slice(first, -1).map((id, at) => best(logitsAfter(id, weightsAt(first + at))));
      t.strictSame(sampling_mask.slice(-70).map(sorted), expected);
    });

    await t.test('a mask that the engine cannot give is refused, with what it needs', async (t) => {
      const { status, body } = await call({ top_k: 200 }, { return_sampling_mask: true });
      if (flags.masks) t.equal(status, 200);
      else
        t.match(body.error, { param: 'return_sampling_mask', message: /top_k .*--(max-logprobs|sampling-mask-max)/ });
    });
  });
}

t.test('an engine without its flag refuses routed experts', async (t) => {
  for (const format of ['vllm', 'sglang']) {
    const { call } = await start(t, format, {});
    t.match(await call({}, { return_routed_experts: true }), {
      status: 400,
      body: { error: { param: 'return_routed_experts', message: /--enable-return-routed-experts/ } },
    });
  }
});
