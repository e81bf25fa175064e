// The pip package's client, plug-ins and examples, against one server and from one Python process.
import { readdirSync } from 'node:fs';
import { delimiter, resolve } from 'node:path';
import t from 'tap';
import { httpClient, user } from '../support/http-client.js';
import { until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { environmentFolder, pythonModule } from './python.js';
import { sameLogprobs, serve } from './server.js';

const examples = ['examples', 'examples/episodes'].map((folder) => resolve(folder));
process.env.PYTHONPATH = [...['trl', 'verl'].map(environmentFolder), ...examples].join(delimiter);
process.env.TOKENWIRE_ADMIN_KEY = 'trainer';
const python = pythonModule(t, 'pip_package');

// The file's filter would spoil every logprob below, if it reached a sample.
const model = tinyCheckpoint({
  tied: true,
  config: { max_position_embeddings: 1024 },
  generationConfig: { do_sample: true, top_k: 3 },
});
const root = temporaryFolder();
const [adminKey, apiKey] = [process.env.TOKENWIRE_ADMIN_KEY, 'agent'];
const flags = ['--weights-root', root, '--enable-lora', '--chat-template', 'tools', '--store-total-mib', 1];
const { url, client } = await serve(t, model, ...flags, '--api-key', apiKey);
const http = httpClient(url, adminKey);
const server = { url, key: adminKey, weights_root: root };
const both = { server, model };

const call = (method, args, options, more) => python('call', { server, method, args, options, ...more });
const agrees = (t, { found, wanted }, message) => sameLogprobs(t, found, wanted, message);
const leftovers = () => readdirSync(root).filter((name) => name.startsWith('push-'));

for (const asynchronous of [false, true]) {
  t.test(`the ${asynchronous ? 'asynchronous' : 'blocking'} client`, async (t) => {
    const use = (method, args, options, more) => call(method, args, options, { asynchronous, ...more });
    const prompts = [[20, 21, 22], [30]];
    const sampling = { n: 2, seed: 3, max_tokens: 5, ignore_eos: true };
    const { value: samples, warnings } = await use('generate', [prompts], sampling);
    t.strictSame(warnings, []);
    const direct = { prompt: prompts, ...sampling, top_k: 0, logprobs: 0, return_token_ids: true };
    const wanted = (await http.ok('/v1/completions', direct)).choices.map((choice) => ({
      prompt_ids: choice.prompt_token_ids,
      token_ids: choice.token_ids,
      logprobs: choice.logprobs.token_logprobs,
      text: choice.text,
      finish_reason: 'length',
      weight_versions: [{ version: 'default', start: 0, end: 5, adapter: null, base_version: null }],
    }));
    t.strictSame(samples, wanted, 'the samples of the completions route, in its order');

    const sequences = [samples[0], samples[3]].map((sample) => [...sample.prompt_ids, ...sample.token_ids]);
    const { value: scores } = await use('score', [sequences], { start: [3, 1] });
    sameLogprobs(t, scores.flat(), [...wanted[0].logprobs, ...wanted[3].logprobs], 'scores');
    t.match(await use('score', [sequences], { start: 0 }), { error: 'ValueError' });

    const unbounded = await use('generate', [[Array(824).fill(20)]], { ignore_eos: true, temprature: 0 });
    t.equal(unbounded.value[0].token_ids.length, 200, "without a budget, to the context's end");
    t.match(unbounded.warnings, [/sampling_params.temprature/]);

    const { error } = (await http.call('/generate', { input_ids: [[1e6]] })).body;
    const { message, code, param } = error;
    t.has(await use('generate', [[[1e6]]]), { error: 'ServerError', status: 400, message, code, param });
    t.match(await use('pause', [], {}, { server: { url, key: apiKey } }), { status: 403, text: /admin key/ });

    for (const [stop, start, state] of [
      ['pause', 'resume', 'is_paused'],
      ['sleep', 'wake', 'is_sleeping'],
    ]) {
      await use(stop);
      t.equal((await http.ok(`/${state}`))[state], true, stop);
      await use(start);
      t.equal((await http.ok(`/${state}`))[state], false, start);
    }
  });
}

t.test('the clients have the same methods, and no limit on waiting requests', async (t) => {
  const { blocking, asynchronous } = await python('method_names', {});
  t.strictSame(blocking, asynchronous);
  t.strictSame(await python('resume_behind_requests', { server, count: 110 }), Array(110).fill(1));
});

t.test('an aborted request is a sample, but never a score', async (t) => {
  for (const [method, wanted] of [
    ['generate', { value: [{ finish_reason: 'abort' }] }],
    ['score', { error: 'TokenwireError', text: /aborted/ }],
  ]) {
    await http.ok('/pause_generation', {});
    const result = call(method, [[[20, 21]]]);
    await until(async () => (await http.ok('/abort_requests', {})).aborted === 1);
    await http.ok('/resume', {});
    t.match(await result, wanted);
  }
});

function checkWrapped(t, reports) {
  for (const [name, { labels, found, wanted }] of Object.entries(reports)) {
    t.equal(labels[0], name);
    t.match(labels[1], /^\d0$/);
    sameLogprobs(t, found.flat(), wanted.flat(), `${name}: full weights, a base and its adapter`);
  }
}

t.test('pushes', async (t) => {
  checkWrapped(t, await python('push_alone', both));
  agrees(t, await python('push_shards', both), 'named tensors, in shards');
  agrees(t, await python('push_second_adapter', both), 'the active one of two adapters');
  await call('unload_adapter', ['pushed']);
  t.match(await call('score', [[[20, 21]]], { adapter: 'pushed' }), { error: 'ServerError', message: /pushed/ });
  t.match(await python('bad_pushes', both), {
    other_rope: /HTTP 400/,
    adapter_dropped: /Use push_adapter/,
    merged: /unmerge_adapter/,
    no_adapter: /Use push_weights/,
    no_root: /weights_root/,
  });
  t.strictSame(leftovers(), [], 'no folder stays, after success or failure');
});

t.test('pushes from two ranks', async (t) => {
  const [first, second] = await python('push_from_ranks', both);
  t.strictSame(Object.keys(first.reports), ['DDP', 'FSDP1', 'FSDP2']);
  checkWrapped(t, first.reports);
  t.match(first.failures, [{ error: 'ServerError', status: 403 }, { error: 'NotADirectoryError' }]);
  t.strictSame(second, first, 'both ranks get the labels and the errors');
});

function checkTraining(t, report, steps) {
  const close = report.gaps.filter((gap) => gap !== null && gap < 1e-4);
  t.equal(close.length, steps, `at each step TRL's logprobs are ours (gaps ${report.gaps})`);
  checkTrained(t, report);
}

function checkTrained(t, report) {
  agrees(t, report, 'the server has the trained model');
  const moved = Math.max(...report.found.map((logprob, index) => Math.abs(logprob - report.untrained[index])));
  t.ok(moved > 0.01, 'which is far from the untrained one');
}

t.test('TRL', async (t) => {
  // First, since the ranks are forked, and a trainer leaves threads behind.
  for (const report of await python('train_on_ranks', both)) checkTraining(t, report, 2);
  // The adapter comes second, so it meets a server whose base another run has changed.
  for (const lora of [false, true]) {
    const report = await python('grpo_example', { ...both, lora });
    t.equal(report.has_vllm, false);
    checkTraining(t, report, 3);
  }
  checkTrained(t, await python('train_merged', { ...both, kind: 'RLOO' }));
  t.match(await python('trl_refusals', both), [/vllm_mode="server"/, /stranger-0 sampled/, /stranger-1 sampled/]);
  agrees(t, await python('async_trainer_sync', both), "the asynchronous trainer's weight sync");
});

t.test('verl', async (t) => {
  const sampledAt = (t, report, step) => {
    sameLogprobs(t, report.log_probs, report.wanted, `the logprobs of step ${step}'s weights`);
    t.has(report.extra_fields, { global_steps: step, min_global_steps: step, max_global_steps: step });
    t.equal(report.token_ids.length, 6, 'max_response_length');
  };
  for (const lora of [false, true]) {
    const report = await python('verl_step', { ...both, lora });
    sampledAt(t, report, 7);
    t.has(report, { stop_reason: 'completed', asleep: [true, false], addresses: [new URL(url).host] });
    t.strictSame(report.lengths, [12 + 6 - 15, 2], "a later turn's budget, and the caller's");
  }
  const report = await python('verl_interrupted', both);
  sampledAt(t, report, 8);
  t.has(report, { paused: true, rejected: { stop_reason: 'aborted' } });
});

t.test('the example that trains on episodes', async (t) => {
  const steps = await python('episodes_example', { ...both, api_key: apiKey });
  t.equal(steps.length, 2);
  for (const [step, batch] of steps.entries()) {
    const sampled = (rows) => rows.flatMap((row, index) => row.filter((_, at) => batch.loss_mask[index][at]));
    sameLogprobs(t, sampled(batch.raw_logprobs), sampled(batch.wanted), `step ${step}: the exported logprobs`);
    t.equal(new Set(batch.input_ids.map(String)).size, 16, "16 episodes that differ, despite the agent's temperature");
    t.strictSame(batch.groups.toSorted(), [...Array(8).fill(0), ...Array(8).fill(1)]);
    t.ok(new Set(batch.rewards).size > 1, 'the rewards give a gradient');
    const labels = batch.weight_versions.map((spans) => spans.map(({ adapter, version }) => `${adapter} ${version}`));
    t.strictSame(labels, Array(16).fill(Array(2).fill(`agent step-${step}`)), 'two turns each, by the latest adapter');
  }
  t.strictSame((await http.ok('/sessions')).sessions, []);
});

t.test('sessions', async (t) => {
  const patch = (id, body) => http.ok(`/sessions/${encodeURIComponent(id)}`, body, { method: 'PATCH' });
  const ask = async (id, fields) => {
    const baseURL = (await call('session_url', [id])).value;
    const request = { messages: [user('Hi')], max_tokens: 3, ignore_eos: true, return_token_ids: true, logprobs: true };
    return client.withOptions({ baseURL, apiKey }).chat.completions.create({ ...request, ...fields });
  };
  const [branched, long, silent] = ['run/a?#', 'run/b %41', 'run/c'];
  const metadata = { note: 'a line separator: \u2028' };
  await call('update_session', [branched], { reward: 0, group: long, metadata });
  const replies = [await ask(branched, { n: 2, seed: 1 }), await ask(long, { max_tokens: 5 })];
  await call('update_session', [silent], { reward: 1, closed: true });
  await ask('run-beside');
  await t.rejects(ask(silent), { status: 409 }, 'closed');

  t.has((await call('export_sessions', [branched])).value, [{ id: branched, metadata }]);
  const { value: batch } = await call('fetch_batch', ['run/'], { pad_token_id: 7 });
  t.has(batch, { sessions: [branched, branched, long], rewards: [0, 0, 'NaN'], groups: [0, 0, 1], empty: [silent] });
  const width = replies[1].usage.total_tokens;
  const wanted = replies.flatMap(({ prompt_token_ids: prompt, choices }) =>
    choices.map(({ token_ids: output, logprobs }) => {
      const row = (before, sampled, after) => [...before, ...sampled, ...Array(width).fill(after)].slice(0, width);
      const all = (list, value) => list.map(() => value);
      const drawn = logprobs.content.map((entry) => Math.fround(entry.logprob));
      return {
        input_ids: row(prompt, output, 7),
        attention_mask: row(all(prompt, 1), all(output, 1), 0),
        loss_mask: row(all(prompt, false), all(output, true), false),
        logprobs: row(all(prompt, 0), drawn, 0),
      };
    }),
  );
  const rows = batch.sessions.map((_, at) =>
    Object.fromEntries(Object.keys(wanted[0]).map((key) => [key, batch[key][at]])),
  );
  const sorted = (list) => list.toSorted((a, b) => `${a.input_ids}`.localeCompare(`${b.input_ids}`));
  t.strictSame(sorted(rows), sorted(wanted), 'the rows hold what the agent was sent');

  await http.ok('/pause_generation', {});
  const straggler = ask(long);
  await until(async () => (await http.ok(`/sessions/${encodeURIComponent(long)}/trajectories`)).running);
  t.match(await call('fetch_batch', ['run/']), { error: 'TokenwireError', text: /still running/ });
  await http.ok('/resume', {});
  await straggler;
  t.equal((await call('delete_sessions', ['run/'])).value, 3);
  t.match(await call('fetch_batch', ['run/']), { error: 'TokenwireError', text: /no trajectory/ });

  const many = Array.from({ length: 250 }, (_, index) => `many/${100 + index}`);
  await Promise.all(many.map((id) => patch(id, { reward: 1 })));
  t.ok((await http.ok('/sessions?prefix=many/')).next, 'more than one page');
  t.strictSame((await call('list_sessions', ['many/'])).value.map(({ id }) => id).sort(), many);

  await ask('late/evicted');
  for (let index = 0; index < 40; index++) await patch(`filler/${index}`, { metadata: { text: 'x'.repeat(30_000) } });
  await ask('late/kept');
  t.has(await call('fetch_batch', ['late/']), { error: 'LostSessionsError', ids: ['late/evicted'] });
  const { value: rest } = await call('fetch_batch', ['late/'], { skip_lost: true });
  t.has(rest, { sessions: ['late/kept'], lost: ['late/evicted'] });
});
