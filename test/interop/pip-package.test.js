// The pip package's client, plug-ins and examples, and TRL's asynchronous trainer without them, from one Python process.
import { readdirSync } from 'node:fs';
import { delimiter, resolve } from 'node:path';
import t from 'tap';
import { httpClient, user } from '../support/http-client.js';
import { until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { deltaCases } from './pip-package-deltas.js';
import { distillationCases, replayCases } from './pip-package-replay.js';
import { takeCases } from './pip-package-takes.js';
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
const lora = ['--weights-root', root, '--enable-lora', '--max-loras', 6];
const [{ url, client }, open] = await Promise.all([
  serve(t, model, ...lora, '--chat-template', 'tools', '--store-total-mib', 1, '--api-key', apiKey),
  // For TRL's own clients, which send no key. A token takes 512 bytes of this model's cache.
  serve(
    t,
    model,
    ...lora,
    '--workers',
    2,
    '--max-model-len',
    128,
    '--kv-memory',
    '1MiB',
    '--max-lora-rank',
    8,
    '--admin-key',
    '',
  ),
]);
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
    const { value: samples } = await use('generate', [prompts], sampling);
    const direct = { prompt: prompts, ...sampling, top_k: 0, logprobs: 0, return_token_ids: true };
    const wanted = (await http.ok('/v1/completions', direct)).choices.map((choice) => ({
      prompt_ids: choice.prompt_token_ids,
      token_ids: choice.token_ids,
      logprobs: choice.logprobs.token_logprobs,
      loss_mask: Array(5).fill(1),
      text: choice.text,
      finish_reason: 'length',
      sampling_mask: null,
      sampling_logprobs: null,
      routed_experts: null,
      weight_versions: [
        {
          version: 'default',
          start: 0,
          end: 5,
          adapter: null,
          base_version: null,
          context_version: null,
          base_context_version: null,
          model: null,
        },
      ],
    }));
    t.strictSame(samples, wanted, 'the samples of the completions route, in its order');

    const sequences = [samples[0], samples[3]].map((sample) => [...sample.prompt_ids, ...sample.token_ids]);
    const { value: scores } = await use('score', [sequences], { start: [3, 1] });
    sameLogprobs(t, scores.flat(), [...wanted[0].logprobs, ...wanted[3].logprobs], 'scores');
    t.match(await use('score', [sequences], { start: 0 }), { error: 'ValueError' });

    const unbounded = await use('generate', [[Array(824).fill(20)]], { ignore_eos: true });
    t.equal(unbounded.value[0].token_ids.length, 200, "without a budget, to the context's end");
    t.match(await use('generate', [prompts], { max_tokens: 1, temprature: 0 }), {
      error: 'TokenwireError',
      text: /temprature/,
    });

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
    ['score', { error: 'ServerError', code: 'aborted' }],
  ]) {
    await http.ok('/pause_generation', {});
    const result = call(method, [[[20, 21]]]);
    await until(async () => (await http.ok('/abort_requests', {})).aborted === 1);
    await http.ok('/resume', {});
    t.match(await result, wanted);
  }
});

const FILTERS = { temperature: 0.7, top_p: 0.9, top_k: 20, min_p: 0.05 };
const nearOne = (t, ratios, message) =>
  sameLogprobs(
    t,
    ratios,
    ratios.map(() => 1),
    message,
  );

// This and the next few come before any push, as they compare with the starting weights.
t.test("TRL's asynchronous trainer gets the logprobs that it would compute", async (t) => {
  for (const plugged of [false, true]) {
    const setup = { server: plugged ? server : { ...server, url: open.url }, model, plugged };
    const settings = { ...(plugged ? { ...FILTERS, top_k: 0 } : { temperature: 0.7 }), max_completion_length: 8 };
    const report = await python('async_roll_out', { ...setup, settings });
    agrees(t, report, plugged ? 'with the plug-in, a key and filters' : 'as it is');

    const adapter = { ...setup, rank: 4, max_staleness: 4 };
    if (!plugged) {
      t.equal(report.concurrency, (2 * 2 ** 20) / 512 / 128, 'it sizes its concurrency from the whole pool');
      await t.rejects(python('async_publish_adapter', { ...adapter, rank: 16 }), /with `--max-lora-rank 8`/);
      // Given a /version below 0.28, it would go on without a sampling mask.
      await t.rejects(python('async_roll_out', { ...setup, settings: FILTERS }), /404.*\/version/, 'a filter stops it');
    }
    await t.rejects(python('async_publish_adapter', { ...adapter, max_staleness: 5 }), /with `--max-loras 6`/);
    t.equal(await python('async_publish_adapter', adapter), true, 'it does not fall back to NCCL');
    agrees(t, await python('async_roll_out', { ...setup, settings, rank: 4 }), 'under its adapter');
    await python('async_unload_adapters', { server: setup.server, plugged });
    const { data } = await httpClient(setup.server.url, adminKey).ok('/v1/models');
    t.strictSame(
      data.map(({ id }) => id),
      [model],
    );
  }
});

distillationCases(t, python, both);

t.test('a batch is on policy, whatever shaped its samples', async (t) => {
  const penalties = { repetition_penalty: 1.3, presence_penalty: 0.5, frequency_penalty: 0.5 };
  const parameters = { type: 'object', properties: { box: { enum: ['#', '%'] } }, required: ['box'] };
  const tools = [{ type: 'function', function: { name: 'open', strict: true, parameters } }];
  const forcedCall = { tools, tool_choice: 'required', parallel_tool_calls: false, max_tokens: 80 };
  const episodes = [
    [FILTERS, penalties],
    [{ temperature: 0 }, { temperature: 1.5 }],
    [{ ...forcedCall, temperature: 0.7 }],
  ];
  for (const [index, turns] of episodes.entries()) {
    const { value: key } = await call('update_session', [`policy/${index}`], { reward: 1 });
    const agent = client.withOptions({ baseURL: `${url}/sessions/policy%2F${index}/v1`, apiKey: key });
    const messages = [];
    for (const fields of turns) {
      messages.push(user('Hi'));
      messages.push(
        (await agent.chat.completions.create({ messages, max_tokens: 8, seed: 1, ...fields })).choices[0].message,
      );
    }
    t.equal((await httpClient(url, key).call('/trajectories')).status, 403, "the agent's key opens no more");
  }
  const batch = await python('batch_ratios', { ...both, prefix: 'policy/' });
  t.equal(batch.ratios.length, 3);
  nearOne(t, batch.ratios, "each episode's ratio, by transformers");
  const [{ start, end }] = batch.weight_versions[2];
  t.strictSame(new Set(batch.loss_mask[2].slice(start, end)), new Set([false, true]), 'forced tokens carry no loss');
  await call('delete_sessions', ['policy/']);
});

function checkWrapped(t, reports) {
  for (const [name, { labels, found, wanted, losses }] of Object.entries(reports)) {
    t.equal(labels[0], name);
    t.match(labels[1], /^\d0$/);
    sameLogprobs(t, found.flat(), wanted.flat(), `${name}: full weights, a base and its adapter`);
    if (losses) t.strictSame(losses.probed, losses.plain, 'probes leave no trace in training');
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
  });
  t.strictSame(leftovers(), [], 'no folder stays, after success or failure');
});

t.test('pushes without a weights_root are uploaded', async (t) => {
  const uploading = { server: { url, key: adminKey }, model };
  agrees(t, await python('push_shards', uploading), 'named tensors, in shards');
  agrees(t, await python('push_second_adapter', uploading), 'an adapter');
  agrees(t, await python('load_saved_adapter', { ...uploading, folder: temporaryFolder() }), 'a folder of PEFT');
  await call('unload_adapter', ['pushed']);
  agrees(t, await python('upload_in_parts', uploading), 'parts that come at once');
  agrees(t, await python('push_beside_a_step', uploading), 'no other task comes between the shards');
  t.match(await python('bad_pushes', uploading), { other_rope: /HTTP 400/ });
});

t.test('a push is refused unless the server computes what the model does', async (t) => {
  const refused = { error: 'ServerError', status: 422, code: 'probe_mismatch', unchanged: true };
  const passed = { label: /^\d+$/ };
  t.match(await python('probed_pushes', both), {
    skipped: refused,
    transposed: refused,
    unmerged: refused,
    unapplied: refused,
    other_base: refused,
    nan: { error: 'TokenwireError', text: /NaN/, unchanged: true },
    reused_label: { status: 409, code: 'label_in_use', unchanged: true },
    other_eos: { status: 400, message: /EOS tokens/, unchanged: true },
    tolerated: passed,
    autocast: passed,
    bfloat16: passed,
    bfloat16_adapter: passed,
  });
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
  t.match(await python('trl_refusals', both), [
    /vllm_mode="server"/,
    /stranger-0 sampled/,
    /stranger-1 sampled/,
    /HTTP 422/,
    /HTTP 422/,
  ]);
  agrees(t, await python('async_trainer_sync', both), "the asynchronous trainer's weight sync");
});

t.test("GRPOTrainer's own ratio is 1", async (t) => {
  const step = async (name, settings) => {
    const { ratios, rows } = await python('trl_step', { ...both, settings: { ...FILTERS, ...settings } });
    nearOne(t, ratios, name);
    sameLogprobs(
      t,
      rows.flatMap((row) => row.found),
      rows.flatMap((row) => row.wanted),
      "transformers' logprobs",
    );
    return rows;
  };
  const generation_kwargs = { presence_penalty: 0.5, frequency_penalty: 0.5 };
  await step('with filters and penalties', { repetition_penalty: 1.3, generation_kwargs });
  const rows = await step('with a grammar', {
    top_k: 0,
    top_p: 1,
    min_p: 0,
    vllm_structured_outputs_regex: '[0-9]#[0-9]#{9}',
  });
  t.strictSame(
    rows.map((row) => row.loss_mask),
    Array(6).fill([1, 0, 1, 0, 0, 0, 0, 0]),
    'only a choice carries a loss',
  );
});

replayCases(t, python);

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
  await t.rejects(python('verl_stranger', both), /stranger sampled, which verl did not push/);
});

t.test('the example that trains on episodes', async (t) => {
  const steps = await python('episodes_example', both);
  t.equal(steps.length, 2);
  for (const [step, batch] of steps.entries()) {
    const sampled = (rows) => rows.flatMap((row, index) => row.filter((_, at) => batch.loss_mask[index][at]));
    sameLogprobs(t, sampled(batch.logprobs), sampled(batch.wanted), `step ${step}: the exported logprobs`);
    t.equal(new Set(batch.input_ids.map(String)).size, 16, "16 episodes that differ, despite the agent's temperature");
    t.strictSame(batch.groups.toSorted(), [...Array(8).fill(0), ...Array(8).fill(1)]);
    t.ok(new Set(batch.rewards).size > 1, 'the rewards give a gradient');
    const labels = batch.weight_versions.map((spans) => spans.map(({ adapter, version }) => `${adapter} ${version}`));
    t.strictSame(new Set(labels.flat()), new Set([`agent ${step + 1}`]), 'by the latest adapter');
    // Random weights may run out of tokens in the call, which ends the episode.
    t.equal(Math.max(...labels.map((spans) => spans.length)), 2, 'a call and an answer');
  }
  t.strictSame((await http.ok('/sessions')).sessions, []);
});

deltaCases(t, python, { ...both, keyless: open.url });
takeCases(t, python, both);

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
  t.match(await call('fetch_batch', ['run/']), { error: 'TokenwireError', text: /%41' has no reward/ });
  const options = { pad_token_id: 7, default_reward: -1, logprobs_mode: 'processed' };
  const { value: batch } = await call('fetch_batch', ['run/'], options);
  t.has(batch, { sessions: [branched, branched, long], rewards: [0, 0, -1], groups: [0, 0, 1], empty: [silent] });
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

  const [whole] = (await call('export_sessions', [branched])).value;
  const [first] = whole.trajectories;
  const withRow = (fields) => ({ ...whole, trajectories: [{ ...first, ...fields }] });
  for (const [session, text, waiver] of [
    [withRow({ turns: [{ ...first.turns[0], ambiguous: true }] }), /either of two/, { allow_ambiguous: true }],
    [withRow({ tempered_logprobs: undefined }), /has no tempered_logprobs/, { logprobs_mode: 'raw' }],
  ]) {
    t.match(await python('batch_of_export', { export: session }), { error: 'TokenwireError', text });
    t.has(await python('batch_of_export', { export: session, ...waiver }), { value: { sessions: [branched] } });
  }

  const inRaw = withRow({ turns: [{ ...first.turns[0], sampling: { logprobs_mode: 'raw' } }] });
  t.match(await python('batch_of_export', { export: inRaw, logprobs_mode: 'processed' }), { text: /chose another/ });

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
  await call('export_sessions', ['']);
  await ask('refused/a');
  t.match(await call('fetch_batch', ['refused/']), { text: /has no reward/ });
  const metadata30k = { text: 'x'.repeat(30_000) };
  let refusal;
  for (let index = 0; index < 40 && !refusal?.error; index++) {
    refusal = await call('update_session', [`filler/${index}`], { metadata: metadata30k });
  }
  t.match(refusal, { error: 'ServerError', status: 507, code: 'store_full' }, 'nothing unread makes room');
  t.has(await call('list_sessions', ['refused/']), { value: [{ lost: false }] }, 'nor does a refused batch');
  await call('delete_sessions', ['filler/']);
  await ask('late/kept');
  t.has(await call('fetch_batch', ['late/']), { error: 'LostSessionsError', ids: ['late/evicted'] });
  const { value: rest } = await call('fetch_batch', ['late/'], { skip_lost: true, default_reward: 0 });
  t.has(rest, { sessions: ['late/kept'], lost: ['late/evicted'] });
});
