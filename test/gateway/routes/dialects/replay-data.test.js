// Sampling masks and routed experts from our own engine. A mask is held to the reference sampler on the model's raw
// logprobs. Routed experts are held to one cold reading of the whole sequence, which test/interop holds to transformers.
import t from 'tap';
import { audit } from '#cli/audit/audit.js';
import { GatewayClient } from '#cli/audit/gateway-client.js';
import { recordedSession } from '#cli/audit/trajectories.js';
import { parseExchange } from '#gateway/conversations/sessions/session-record.js';
import { MemoryStore } from '#gateway/resources/store/memory-store.js';
import { largestGap, tokens } from '../../../support/engine-client.js';
import { CHAT, COMPLETIONS, foldChunks, RESPONSES, user } from '../../../support/http-client.js';
import { localFleet } from '../../../support/local-fleet.js';
import { numbersIn } from '../../../support/packed-arrays.js';
import { until } from '../../../support/processes.js';
import { referenceDistribution } from '../../../support/reference-sampler.js';
import { scriptedGateway } from '../../../support/scripted-gateway.js';
import { tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const VLLM = '/inference/v1/generate';
const ROW = [2, 3];
const WIDTH = 6;
const next = tinyCheckpoint({ architecture: 'qwen3_moe', seed: 2 });
const fleet = await localFleet(t, tinyCheckpoint({ architecture: 'qwen3_moe' }), [{}, {}]);
const gateway = await fleet.gateway({ maxLogprobs: 1024, maxSamplingMask: 40, weightsRoot: [next] });
const prompt = tokens(1, 20).map((id) => id + 3);
const both = { return_sampling_mask: true, return_routed_experts: true };
const policy = { seed: 1, temperature: 0.8, top_p: 0.5, ignore_eos: true };

const sorted = (ids) => ids.toSorted((a, b) => a - b);
const npyValues = (file) => numbersIn(file, 'uint8').slice(128);
const pin = (id, sampling) => gateway.call(`/sessions/${id}`, { sampling }, { method: 'PATCH' });
const exportOf = (id) => gateway.ok(`/sessions/${id}/trajectories`);
let salts = 0;

async function coldRoutes(ids, start = 0) {
  const body = { input_ids: ids, cache_salt: `${++salts}`, return_routed_experts: true };
  const { meta_info } = await gateway.ok('/generate', { ...body, sampling_params: { max_new_tokens: 0 } });
  return numbersIn(meta_info.routed_experts, 'int32').slice(start * WIDTH);
}

/** For each token from `start` on: the support under `policy`, its own logprob there, and the raw one. */
async function expectedMasks(ids, start) {
  const body = { input_ids: ids, return_logprob: true, logprob_start_len: start - 1, top_logprobs_num: 1024 };
  const { meta_info } = await gateway.ok('/generate', { ...body, sampling_params: { max_new_tokens: 0 } });
  const rows = meta_info.input_top_logprobs.slice(1).map((tuples) => {
    const logits = [];
    for (const [logprob, id] of tuples) logits[id] = logprob;
    return referenceDistribution(logits, { temperature: 0.8, topP: 0.5, topK: 40 }).logprobs;
  });
  return {
    masks: rows.map((row) => [...row.keys()].filter((id) => row[id] > -Infinity)),
    logprobs: rows.map((row, at) => row[ids[start + at]]),
  };
}

const [reference] = (
  await gateway.ok(VLLM, { token_ids: prompt, sampling_params: { ...policy, top_k: 40, max_tokens: 12, logprobs: 0 } })
).choices;
const ids = [...prompt, ...reference.token_ids];
const expected = { ...(await expectedMasks(ids, prompt.length)), routes: await coldRoutes(ids) };
const tempered = reference.logprobs.content.map(({ logprob }) => logprob);
const near = (t, found, wanted) => t.ok(largestGap(found, wanted) < 1e-4);

t.test("vLLM's spelling, whole and streamed, with logprobs that are renormalised over the mask", async (t) => {
  const params = { ...policy, max_tokens: 12, logprobs: 0, routed_experts_prompt_start: 5 };
  for (const [path, body] of [
    [VLLM, { token_ids: prompt, ...both, sampling_params: params }],
    [COMPLETIONS, { prompt, ...both, ...params, return_tokens_as_token_ids: true, return_token_ids: true }],
    [CHAT, { messages: [user('')], input_ids: prompt, ...both, ...params, return_token_ids: true }],
  ]) {
    for (const [choice] of [(await gateway.ok(path, body)).choices, foldChunks(await gateway.stream(path, body))]) {
      t.strictSame([choice.token_ids, choice.sampling_mask.map(sorted)], [reference.token_ids, expected.masks], path);
      near(
        t,
        choice.logprobs.token_logprobs ?? choice.logprobs.content.map(({ logprob }) => logprob),
        expected.logprobs,
      );
      t.strictSame(npyValues(choice.routed_experts), expected.routes.slice(5 * WIDTH));
    }
  }
  t.strictSame(
    Object.keys(reference).filter((key) => /mask|experts/.test(key)),
    [],
    'neither comes unasked',
  );
});

t.test("SGLang's and slime's", async (t) => {
  const generate = async (fields, params) => {
    const body = {
      input_ids: prompt,
      return_logprob: true,
      sampling_params: { ...policy, max_new_tokens: 12, ...params },
    };
    const reply = await gateway.ok('/generate', { ...body, ...fields });
    const { meta_info } = reply.at?.(-1) ?? reply;
    return { ...meta_info, logprobs: meta_info.output_token_logprobs.map(([logprob]) => logprob) };
  };
  const plain = await generate({ ...both, routed_experts_start_len: -1, stream: true });
  const { output_token_sampling_mask: rows } = plain;
  t.strictSame([rows.map(sorted), plain.output_token_sampling_mask_length], [expected.masks, 12]);
  near(t, [...plain.output_token_sampling_logprobs, ...plain.logprobs], [...expected.logprobs, ...tempered]);
  t.strictSame(numbersIn(plain.routed_experts, 'int32'), expected.routes.slice(19 * WIDTH));
  t.hasStrict(plain, { routed_experts_shape: [12, ...ROW], routed_experts_start_len: 19 });

  const support = { return_sampling_mask: true, sampling_logprobs_mode: 'support' };
  const { output_token_sampling_logprobs: all } = await generate(support);
  near(
    t,
    all.map((row) => row.reduce((sum, logprob) => sum + Math.exp(logprob), 0)),
    Array(12).fill(1),
  );
  near(
    t,
    all.map((row, at) => row[rows[at].indexOf(reference.token_ids[at])]),
    expected.logprobs,
  );
  const lengths = rows.map(({ length }) => length);
  t.hasStrict(await generate({ ...support, return_flat_raw_sampling_mask: true }), {
    output_token_sampling_mask_flat: rows.flat(),
    output_token_sampling_mask_row_lengths: lengths,
    output_token_sampling_logprobs_flat: all.flat(),
  });
  const packed = await generate({
    ...support,
    return_flat_raw_sampling_mask: true,
    return_flat_raw_sampling_mask_b64: true,
  });
  t.strictSame(
    numbersIn(packed.output_token_sampling_mask_flat_b64, packed.output_token_sampling_mask_flat_b64_dtype),
    rows.flat(),
  );

  const slime = await generate({}, { custom_params: { return_top_p_token_ids: true } });
  const offsets = numbersIn(slime.top_p_token_offsets, 'int32');
  const flat = numbersIn(slime.top_p_token_ids, 'int32');
  t.strictSame(
    offsets.slice(1).map((end, at) => flat.slice(offsets[at], end)),
    rows,
  );
  near(t, slime.logprobs, expected.logprobs);

  const chat = { messages: [user('')], input_ids: prompt, ...policy, max_tokens: 12, ...both, return_token_ids: true };
  const [{ meta_info }] = (await gateway.ok(CHAT, { ...chat, return_meta_info: true })).choices;
  const { sglext } = await gateway.ok(CHAT, chat);
  t.strictSame([meta_info.output_token_sampling_mask, sglext.sampling.top_k], [rows, 40]);
  for (const { routed_experts } of [meta_info, sglext])
    t.strictSame(numbersIn(routed_experts, 'int32'), expected.routes);
});

t.test('a reply with one answer has them in sglext, and a greedy token is alone in its mask', async (t) => {
  const body = { input: 'Hi', max_output_tokens: 5, temperature: 0, return_token_ids: true };
  const { sglext } = await gateway.ok(RESPONSES, { ...body, ...both });
  const [output] = (await gateway.ok(RESPONSES, body)).sglext.completion_token_ids;
  t.strictSame(sglext.completion_sampling_mask, [output.map((id) => [id])]);
  t.strictSame(numbersIn(sglext.routed_experts, 'int32'), await coldRoutes([...sglext.prompt_token_ids, ...output]));
});

t.test("the server-wide flags give them on vLLM's route, and change no request without a filter", async (t) => {
  const flagged = await fleet.gateway({
    returnSamplingMask: true,
    enableReturnRoutedExperts: true,
    maxSamplingMask: 40,
  });
  const choiceFor = async (params) =>
    (await flagged.ok(VLLM, { token_ids: prompt, sampling_params: { max_tokens: 12, ...params } })).choices[0];
  const { sampling_mask, routed_experts } = await choiceFor(policy);
  t.strictSame([sampling_mask.map(sorted), npyValues(routed_experts)], [expected.masks, expected.routes]);
  for (const params of [{}, { temperature: 0, top_k: 3 }]) t.equal((await choiceFor(params)).sampling_mask, undefined);
  t.hasStrict(await flagged.ok('/server_info?config_format=json'), {
    routing: { layers: 2, per_token: 3, experts: 7 },
    vllm_config: { model_config: { return_sampling_mask: true } },
  });
  await flagged.ok('/sessions/s/v1/messages', { model: 'default', messages: [user('Hi')], max_tokens: 3 });
  t.ok((await flagged.ok('/sessions/s/trajectories')).trajectories[0].routed_experts);
});

t.test('what cannot be given is refused by name', async (t) => {
  const dense = await scriptedGateway(t, { enableReturnRoutedExperts: true });
  await dense.ok(COMPLETIONS, { prompt, routed_experts_prompt_start: 3 });
  await pin('unbounded', { top_p: 0.9 });
  for (const [{ status, body }, param] of [
    [await dense.call(COMPLETIONS, { prompt, return_routed_experts: true }), 'return_routed_experts'],
    [await dense.call('/sessions/s', { sampling: both }, { method: 'PATCH' }), 'return_routed_experts'],
    [await gateway.call(COMPLETIONS, { prompt, ...both, top_k: 41 }), 'top_k'],
    [
      await gateway.call(COMPLETIONS, { prompt, ...both, routed_experts_prompt_start: 21 }),
      'routed_experts_prompt_start',
    ],
    [await gateway.call(COMPLETIONS, { prompt, sampling_logprobs_mode: 'support' }), 'sampling_logprobs_mode'],
    [await gateway.call(`/sessions/unbounded${CHAT}`, { messages: [user('Hi')], ...both }), 'return_sampling_mask'],
    [await pin('s', { top_logprobs: 1025 }), 'top_logprobs'],
  ]) {
    t.strictSame([status, body.error.param], [400, param]);
  }
});

t.test('they end with the tokens at a stop string', async (t) => {
  const body = {
    prompt,
    ...policy,
    ...both,
    max_tokens: 12,
    return_token_ids: true,
    allowed_token_ids: [100, 101, 102],
  };
  const [whole] = (await gateway.ok(COMPLETIONS, body)).choices;
  const [cut] = (await gateway.ok(COMPLETIONS, { ...body, stop: whole.text.slice(0, 5) })).choices;
  t.strictSame(cut.sampling_mask, whole.sampling_mask.slice(0, 5));
  t.strictSame(npyValues(cut.routed_experts), await coldRoutes([...prompt, ...cut.token_ids]));
});

t.test('a session', async (t) => {
  const stored = t.capture(MemoryStore.prototype, 'append', MemoryStore.prototype.append);
  const say = (messages, fields, options) =>
    gateway.ok(`/sessions/episode${CHAT}`, { messages, max_tokens: 6, return_token_ids: true, ...fields }, options);
  await pin('episode', { ...policy, ...both, top_logprobs: 3 });
  const opening = await say([user('Hi')], { n: 2, logprobs: true, top_logprobs: 1 });
  t.notMatch(JSON.stringify(opening), /sampling_mask|routed_experts/, 'a pin adds nothing to the reply');
  t.equal(opening.choices[0].logprobs.content[0].top_logprobs.length, 1);
  const history = [user('Hi'), opening.choices[1].message];
  await say([...history, user('Left')], { return_meta_info: true });
  const retry = [
    [...history, user('Right')],
    { ...both, routed_experts_prompt_start: 2 },
    { headers: { 'idempotency-key': 'k' } },
  ];
  const [asked] = (await say(...retry)).choices;
  const exported = await exportOf('episode');

  await t.test('exports them for every position of every branch', async (t) => {
    t.equal(exported.trajectories.length, 3);
    for (const {
      token_ids,
      loss_mask,
      routed_experts,
      sampling_mask,
      sampling_logprobs,
      top_logprobs,
      turns,
    } of exported.trajectories) {
      t.hasStrict(routed_experts, { shape: [token_ids.length - 1, ...ROW], dtype: 'uint8' });
      t.strictSame(numbersIn(routed_experts.data, 'uint8'), await coldRoutes(token_ids));
      const { masks, logprobs } = await expectedMasks(token_ids, 1);
      t.strictSame(
        sampling_mask.map(sorted),
        loss_mask.map((trained, at) => (trained ? masks[at - 1] : [])),
      );
      const trained = (list, shift = 0) => list.filter((_, at) => loss_mask[at + shift]);
      near(t, trained(sampling_logprobs), trained(logprobs, 1));
      const sampled = (at) => turns.some(({ start, end }) => start <= at && at < end);
      t.ok(token_ids.every((_, at) => top_logprobs.ids[at].length > 0 === sampled(at)));
      t.strictSame(
        trained(top_logprobs.ids).map(([best]) => best),
        trained(sampling_mask).map(([best]) => best),
      );
    }
  });

  await t.test('stores each position once', async (t) => {
    const exchanges = stored().flatMap(({ args: [, items] }) =>
      [...items].filter(([list]) => list.startsWith('exchange:')),
    );
    const columns = exchanges
      .map(([, json]) => parseExchange(json))
      .flatMap(({ routes, turns }) => [routes, ...turns.map(({ columns }) => columns.routed_experts)]);
    // A position's row depends on the tokens up to it, but each branch from a turn reads that turn's last token itself.
    const [lone, left, right] = exported.trajectories;
    const shared = left.turns[0];
    const positions =
      lone.token_ids.length - 1 + (left.token_ids.length - 1 - shared.start) + (right.token_ids.length - shared.end);
    t.equal(
      columns.reduce((sum, { data, type }) => sum + numbersIn(data, type).length, 0),
      positions * WIDTH,
    );
  });

  await t.test('gives a retry the same', async (t) => {
    t.strictSame(npyValues(asked.routed_experts), await coldRoutes([...asked.prompt_token_ids, ...asked.token_ids], 2));
    t.strictSame((await say(...retry)).choices, [asked]);
  });

  await t.test('passes the audit, which finds a wrong mask or expert', async (t) => {
    const turnsOf = async (session) =>
      (await audit(recordedSession(session), new GatewayClient(gateway.url), { tolerance: 1e-6, concurrency: 4 }))
        .turns;
    const clean = { sampling_mask: { differing: 0 }, routed_experts: { differing: 0 } };
    t.hasStrict(await turnsOf(exported), Array(4).fill({ status: 'ok', unchecked_columns: [], differences: clean }));
    const [edited] = structuredClone(exported).trajectories;
    edited.sampling_mask.at(-1).push(0);
    const bytes = Buffer.from(edited.routed_experts.data, 'base64');
    for (const at of [0, bytes.length - 1]) bytes[at] = 7;
    edited.routed_experts.data = bytes.toString('base64');
    const differences = {
      sampling_mask: { positions: 6, differing: 1 },
      routed_experts: { positions: edited.token_ids.length - 1, differing: 2 },
    };
    t.hasStrict(await turnsOf({ trajectories: [edited] }), [{ status: 'mismatch', differences }]);
  });
});

t.test('a session has all rows if the pin comes late, or its last turn is aborted in the queue', async (t) => {
  const say = (messages) => gateway.ok(`/sessions/late${CHAT}`, { messages, max_tokens: 4, ignore_eos: true });
  const messages = [user('Hi')];
  messages.push((await say(messages)).choices[0].message, user('On'));
  await pin('late', { return_routed_experts: true });
  messages.push((await say(messages)).choices[0].message, user('On'));
  await gateway.ok('/pause?mode=keep', {});
  const aborted = say(messages);
  await until(async () => (await exportOf('late')).running === 1, { interval: 2 });
  await gateway.ok('/sessions/late', { closed: true }, { method: 'PATCH' });
  await Promise.all([aborted, gateway.ok('/resume', {})]);
  const [{ token_ids, turns, routed_experts }] = (await exportOf('late')).trajectories;
  const read = await coldRoutes(token_ids.slice(0, turns[1].end));
  const unread = Array.from({ length: (token_ids.length - turns[1].end) * 2 }, () => [0, 1, 2]).flat();
  t.strictSame(numbersIn(routed_experts.data, 'uint8'), [...read, ...unread]);
});

t.test('through preemption, failover and an update, each row is as it was first computed', async (t) => {
  // Its cache holds eleven blocks, and it has seen no episode to keep room for. With drafts one sample could end first.
  const tight = await fleet.startWorker({ kvMemory: 704 * 512, maxModelLen: 512, disableDrafts: true });
  const body = { prompt, ...policy, ...both, n: 2, max_tokens: 330, return_token_ids: true };
  const alone = await (await fleet.gateway({ worker: [tight.address], maxSamplingMask: 40 })).ok(COMPLETIONS, body);
  t.ok(tight.backend.counters().cache.preemptions > 0);
  const whole = alone.choices.map(({ token_ids }) => [...prompt, ...token_ids]);
  for (const [at, { routed_experts }] of alone.choices.entries())
    t.strictSame(npyValues(routed_experts), await coldRoutes(whole[at]));
  t.strictSame(alone.choices[1].sampling_mask.slice(-20).map(sorted), (await expectedMasks(whole[1], 330)).masks);

  // The worker that runs the request says no more after its first tokens. The other goes on under new weights.
  const silenced = new Promise((resolve) => {
    let lost;
    for (const worker of fleet.workers) {
      const { listener } = worker.backend;
      const report = (news) => {
        if (worker !== lost) listener.report(news);
        if (news.updates.some(({ tokenIds }) => tokenIds.length > 0)) lost ??= worker;
        if (lost) resolve(lost);
      };
      worker.backend.listen({ ...listener, report });
    }
  });
  const moving = gateway.stream(COMPLETIONS, { ...body, max_tokens: 40 });
  const lost = await silenced;
  await gateway.ok('/pause?mode=keep', {});
  await lost.server.close(0);
  const oldRoutes = npyValues(alone.choices[0].routed_experts);
  await gateway.ok('/update_weights_from_disk', { model_path: next, weight_version: '1' });
  await gateway.ok('/resume', {});
  const chunks = await moving;
  const moved = foldChunks(chunks);
  const spans = chunks.findLast(({ sglext }) => sglext?.weight_versions).sglext.weight_versions;
  t.ok(spans.some(({ length }) => length === 2));
  for (const [at, { token_ids, sampling_mask, routed_experts }] of moved.entries()) {
    const old = spans[at][0].version === 'default' ? spans[at][0].end : 0;
    const fresh = spans[at].at(-1).version === '1' ? spans[at].at(-1).start : token_ids.length;
    const rows = npyValues(routed_experts);
    const edge = (count) => count && (prompt.length + count - 1) * WIDTH;
    t.strictSame(rows.slice(0, edge(old)), npyValues(alone.choices[at].routed_experts).slice(0, edge(old)));
    t.strictSame(rows.slice(edge(fresh)), (await coldRoutes([...prompt, ...token_ids])).slice(edge(fresh)));
    t.strictSame(sampling_mask.slice(0, old), alone.choices[at].sampling_mask.slice(0, old));
    t.ok(token_ids.every((id, position) => sampling_mask[position].includes(id)));
  }
  t.notSame(oldRoutes, await coldRoutes(whole[0]), 'the new weights route otherwise');
});
