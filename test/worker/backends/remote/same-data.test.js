// What a trainer reads through an outside engine, against the arithmetic that our own engine is held to.
import t from 'tap';
import { audit } from '#cli/audit/audit.js';
import { GatewayClient } from '#cli/audit/gateway-client.js';
import { recordedSession } from '#cli/audit/trajectories.js';
import { largestGap } from '../../../support/engine-client.js';
import { base, engineFleet } from '../../../support/engine-fleet.js';
import { CHAT, COMPLETIONS, user } from '../../../support/http-client.js';
import { grammarMask, logitsAfter, sampleInEarnest, scoringOptions } from '../../../support/mock-sampler.js';
import { unpacked } from '../../../support/packed-arrays.js';
import { until } from '../../../support/processes.js';
import { logSoftmax, referenceDistribution } from '../../../support/reference-sampler.js';

const messages = [user('Hi')];
const prompt = [10, 11, 12];
const camelCase = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
const near = (t, actual, expected, name) => t.ok(largestGap(actual, expected) < 1e-4, name, { actual, expected });

/** For each position from `start` on, every token's logprob in each mode. `grammarFrom` is an output position. */
function distributions(ids, start, fields, { weightsAt = () => 0, grammarFrom = fields.regex ? 0 : Infinity } = {}) {
  const sampling = Object.fromEntries(Object.entries(fields).map(([name, value]) => [camelCase(name), value]));
  return ids.slice(start).map((id, at) => {
    const logits = logitsAfter(ids[start + at - 1], weightsAt(at));
    const restriction = at >= grammarFrom ? { mask: grammarMask(at - grammarFrom) } : undefined;
    const history = { promptIds: ids.slice(0, start), outputIds: ids.slice(start, start + at), restriction };
    return {
      id,
      processed: referenceDistribution(logits, { stopTokenIds: [2], ...sampling }, history).logprobs,
      tempered: logSoftmax(logits.map((logit) => logit / (fields.temperature || 1))),
      raw: logSoftmax(logits),
    };
  });
}

const SHAPES = [
  [{}],
  [{ temperature: 0.7 }],
  [{ temperature: 0 }],
  [{ top_p: 0.5 }],
  [{ temperature: 0.7, top_k: 5, min_p: 0.5 }],
  [{ temperature: 0.7, top_k: 1 }],
  [{ temperature: 1.5, presence_penalty: 1, min_tokens: 2 }],
  [{ temperature: 0.7, allowed_token_ids: [70, 71, 72] }],
  [{ allowed_token_ids: [70, 2], min_tokens: 4 }, [0, 0, 0, 0]],
  [{ temperature: 0.7, regex: 'a+' }, [0, 1, 0, 1]],
  [{ temperature: 1.5, regex: 'a+', top_k: 4 }, [0, 1, 0, 1]],
  [{ temperature: 0.7, min_tokens: 1, forced_token_ids: [70, 71] }, [0, 0, 1, 1]],
];

for (const [name, format, recent] of [
  ['vLLM 0.32', 'vllm'],
  ['vLLM 0.36 with trace replay', 'vllm', true],
  ['SGLang', 'incremental sglang'],
]) {
  t.test(name, async (t) => {
    const fleet = await engineFleet(t, [format], { mock: scoringOptions(base, recent) });
    const [engine] = fleet.engines;
    sampleInEarnest(engine);
    const oldRunner = format === 'vllm' && !recent;
    let sessions = 0;
    const turn = async (fields) => {
      const path = `/sessions/s${++sessions}`;
      await fleet.ok(path + CHAT, { messages, max_tokens: 4, seed: 1, ...fields });
      const exported = await fleet.ok(`${path}/trajectories`);
      const [trajectory] = exported.trajectories;
      return { ...trajectory, start: trajectory.turns[0].start, exported };
    };
    const expectColumns = (t, trajectory, fields, options) => {
      const rows = distributions(trajectory.token_ids, trajectory.start, fields, options);
      const columns = { processed: 'logprobs', tempered: 'tempered_logprobs', raw: 'raw_logprobs' };
      for (const [mode, column] of Object.entries(columns)) {
        const expected = rows.map((row) => Math.max(row[mode][row.id], -9999));
        near(t, trajectory[column].slice(trajectory.start), expected, `${column} with ${JSON.stringify(fields)}`);
      }
    };

    await t.test('a session has every column, and passes the audit', async (t) => {
      for (const [fields, mask = [1, 1, 1, 1]] of SHAPES) {
        const trajectory = await turn(fields);
        expectColumns(t, trajectory, fields);
        t.same(trajectory.loss_mask.slice(trajectory.start), mask);
        const report = await audit(recordedSession(trajectory.exported), new GatewayClient(fleet.url), {
          tolerance: 1e-4,
          concurrency: 1,
        });
        const bound = fields.regex || fields.presence_penalty || (oldRunner && (fields.top_k || fields.top_p));
        t.match(
          report.turns,
          [{ status: 'ok', checked_tokens: 4, unchecked_columns: { length: bound ? 1 : 0 } }],
          'audit',
        );
      }
    });

    await t.test('every mode has its alternatives and given tokens', async (t) => {
      const fields = { temperature: 0.7, top_k: 9 };
      for (const mode of [undefined, 'processed', 'raw']) {
        const generate = async (lists) => {
          const sampling_params = { ...fields, max_new_tokens: 3, seed: 2, logprobs_mode: mode };
          return fleet.ok('/generate', { input_ids: prompt, sampling_params, return_logprob: true, ...lists });
        };
        const { output_ids, meta_info } = await generate({ top_logprobs_num: 3 });
        const rows = distributions([...prompt, ...output_ids], 3, fields).map((row) => row[mode ?? 'tempered']);
        const values = (tuples) => tuples.map(([logprob]) => logprob);
        near(
          t,
          values(meta_info.output_token_logprobs),
          rows.map((row, at) => row[output_ids[at]]),
          mode,
        );
        near(
          t,
          values(meta_info.output_top_logprobs.flat()),
          rows.flatMap((row) => row.toSorted((a, b) => b - a).slice(0, 3)),
        );
        if (oldRunner) continue;
        const given = [7, output_ids[0]];
        const { output_token_ids_logprobs } = (await generate({ token_ids_logprob: given })).meta_info;
        near(
          t,
          values(output_token_ids_logprobs.flat()),
          rows.flatMap((row) => given.map((id) => Math.max(row[id], -9999))),
        );
      }
      const { choices } = await fleet.ok(COMPLETIONS, { prompt, echo: true, logprobs: 1, max_tokens: 0 });
      near(
        t,
        choices[0].logprobs.token_logprobs.slice(1),
        distributions(prompt, 1, {}).map(({ id, raw }) => raw[id]),
      );
    });

    await t.test("a teacher's scores", async (t) => {
      const ids = [...prompt, 13, 14];
      const rows = distributions(ids, 2, {}).map(({ raw }) => raw);
      const candidates = [
        [
          [7, 7],
          [400, 13],
          [0, 9],
        ],
      ];
      const { status, body } = await fleet.call('/score', { sequences: [ids], start: 2, top_k: 3, candidates });
      if (oldRunner) return t.has([status, body.error], [400, { param: 'candidates' }]);
      const found = unpacked(body.scores[0]);
      const picked = (lists) => lists.flatMap((list, at) => list.map((id) => rows[at][id]));
      const best = rows.flatMap((row) => row.toSorted((a, b) => b - a).slice(0, 3));
      near(t, found.logprobs, picked([[12], [13], [14]]), 'its own tokens');
      near(t, found.candidate_logprobs.flat(), picked(candidates[0]), 'candidates');
      near(t, [...found.top_logprobs.flat(), ...picked(found.top_ids)], [...best, ...best], 'the best');
    });

    await t.test('what the draw gives costs no pass, and nor does what nobody asked for', async (t) => {
      const before = [engine.requests.length, engine.prefills];
      await turn({});
      await fleet.ok(COMPLETIONS, { prompt, temperature: 0.7, top_k: 3, logprobs: 0 });
      await fleet.ok('/generate', {
        input_ids: prompt,
        sampling_params: { temperature: 0.7, max_new_tokens: 4 },
        return_logprob: true,
      });
      t.same([engine.requests.length - before[0], engine.prefills - before[1]], [3, 0]);
      await turn({ temperature: 0.7, top_k: 3 });
      t.equal(engine.requests.length - before[0] - 4, format === 'vllm' ? (recent ? 1 : 4) : 0, 'requests of the pass');
      const spoilsLists = ({ sampling_params }) => sampling_params.logprob_token_ids;
      if (oldRunner) t.notOk(engine.requests.some(spoilsLists), 'given tokens would empty the lists of other requests');
    });

    await t.test('the last token of the context is scored too', async (t) => {
      const fields = { temperature: 0.7 };
      const trajectory = await turn({ ...fields, max_tokens: undefined, messages: [user('x'.repeat(170))] });
      t.equal(trajectory.token_ids.length, format === 'vllm' ? 200 : 194);
      expectColumns(t, trajectory, fields);
    });

    await t.test('a grammar starts after the reasoning, which a budget closes', async (t) => {
      const [[think], [thought]] = await Promise.all(
        ['<think>', '</think>'].map(async (text) => (await fleet.ok('/tokenize', { prompt: text })).tokens),
      );
      const structured_outputs = { regex: 'a+', after_token_ids: [thought] };
      const { choices } = await fleet.ok(COMPLETIONS, {
        prompt: [think],
        ...{ structured_outputs, thinking_token_budget: 2, max_tokens: 6, temperature: 0.7, seed: 1 },
        ...{ logprobs: 0, logprobs_mode: 'tempered', return_token_ids: true, return_loss_mask: true },
      });
      const [{ token_ids, loss_mask, logprobs }] = choices;
      t.same([token_ids.slice(2, 4), token_ids[5], loss_mask], [[thought, 40], 40, [1, 1, 0, 0, 1, 0]]);
      near(
        t,
        logprobs.token_logprobs,
        distributions([think, ...token_ids], 1, { temperature: 0.7 }).map(({ id, tempered }) => tempered[id]),
      );
      if (format === 'vllm')
        t.equal(
          engine.requests.findLast(({ sampling_params }) => sampling_params.structured_outputs).reasoning_ended,
          true,
        );
    });

    /** Runs a turn that meets `updates` updates, each once the engine has sampled 24 tokens of it. */
    async function interrupted(fields, updates) {
      const weights = new Map([[engine.label, engine.weights]]);
      engine.holdAt = 24;
      let mark = engine.requests.length;
      const running = turn({ ...fields, max_tokens: 26, stream: true });
      for (let count = 0; count < updates; count++) {
        await until(() => engine.requests.length > mark && engine.held > 0 && engine.open === 1, { interval: 2 });
        mark = engine.requests.length;
        t.equal((await fleet.update(`${sessions}.${count}`)).status, 200);
        weights.set(engine.label, engine.weights);
      }
      engine.holdAt = Infinity;
      const trajectory = await running;
      const versions = trajectory.weight_versions.flatMap(({ version, start, end }) =>
        Array(end - start).fill(version),
      );
      return { trajectory, versions, weightsAt: (at) => weights.get(versions[at]) };
    }

    await t.test('across an update, every column is of the weights that its label names', async (t) => {
      const plain = await interrupted({ temperature: 0.7 }, 1);
      expectColumns(t, plain.trajectory, { temperature: 0.7 }, plain);
      t.equal(plain.versions.at(-1), engine.label);

      const fields = { temperature: 0.7, regex: 'a+' };
      const bound = await interrupted(fields, 1);
      expectColumns(t, bound.trajectory, fields, bound);
      t.same(new Set(bound.versions), new Set([engine.label]), 'a grammar starts over');
    });

    if (recent) {
      await t.test('a sequence whose unscored tokens were dropped is scored sooner', async (t) => {
        engine.holdAt = 10;
        const { done, tokens } = fleet.rollout({ temperature: 0.7, logprobs_mode: 'raw', max_tokens: 12 });
        await until(() => engine.held === 1, { interval: 2 });
        t.equal(tokens(), 0);
        await fleet.update('sooner');
        await until(() => tokens() === 8, { interval: 2 });
        engine.holdAt = Infinity;
        t.same((await done).versions, Array(12).fill('sooner'));
      });

      await t.test('a turn that updates would starve goes on without the columns', async (t) => {
        const { trajectory, versions } = await interrupted({ temperature: 0.7, regex: 'a+' }, 4);
        t.same(
          [trajectory.raw_logprobs, trajectory.tempered_logprobs, new Set(versions).size],
          [undefined, undefined, 2],
        );
      });
    }
  });
}
