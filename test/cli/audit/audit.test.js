import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import t from 'tap';
import { httpClient } from '../../support/http-client.js';
import { freePort, startProcess, startServe } from '../../support/processes.js';
import { HERMES_TEMPLATE, RESPONSE_TOOLS } from '../../support/templates.js';
import { temporaryFolder, tinyCheckpoint } from '../../support/tiny-checkpoint.js';

const MAIN = fileURLToPath(import.meta.resolve('#cli/main.js'));
const root = temporaryFolder();
const server = await startServe([
  ...[
    '--model',
    tinyCheckpoint({ chatTemplate: HERMES_TEMPLATE, generationConfig: { top_k: 40 } }),
    '--admin-key',
    'key',
  ],
  ...['--threads', 1],
  ...['--weights-root', root, '--checkpoint-dir', temporaryFolder(), '--logits-processor', 'thinking-budget'],
]);
t.teardown(() => server.stop());

const call = httpClient(server.url, 'key').ok;

/** Holds a conversation with one turn for each set of request fields, and returns its export. */
async function converse(session, turns) {
  const messages = [];
  for (const fields of turns) {
    messages.push({ role: 'user', content: 'hello' });
    const reply = await call(`/sessions/${session}/v1/chat/completions`, {
      messages,
      max_tokens: 10,
      seed: 1,
      ...fields,
    });
    messages.push(reply.choices[0].message);
  }
  return call(`/sessions/${session}/trajectories`);
}

function saved(content) {
  const file = join(temporaryFolder(), 'export.json');
  writeFileSync(file, typeof content === 'string' ? content : JSON.stringify(content));
  return file;
}

async function audit(...args) {
  const env = { TOKENWIRE_URL: `${server.url}/v1/`, TOKENWIRE_ADMIN_KEY: 'key' };
  const { exited, output } = startProcess(process.execPath, [MAIN, 'audit', ...args], { env });
  const code = await exited;
  return { code, text: output(), ...(args.includes('--json') && JSON.parse(output())) };
}

const tokenize = async (prompt) => (await call('/tokenize', { prompt, add_special_tokens: false })).tokens;
const forcing = (ids) => ({ forced_token_ids: ids, max_tokens: ids.length, top_k: -1 });
const letters = [...Buffer.from('abcde')].map((byte) => byte + 3);

const SETTINGS = [
  { temperature: 0.6, top_p: 0.8, min_p: 0.05 },
  { temperature: 0 },
  {
    allowed_token_ids: letters,
    repetition_penalty: 1.4,
    frequency_penalty: 0.7,
    presence_penalty: 0.3,
    logit_bias: { [letters[0]]: 2 },
  },
  { logit_bias: { 2: 30 }, min_tokens: 4 },
  { logit_bias: { 2: 30 }, ignore_eos: true, max_tokens: 3 },
  { allowed_token_ids: letters, stop: ['a'], min_tokens: 0 },
  { logprobs_mode: 'raw', temperature: 2 },
  { structured_outputs: { regex: '[a-f]{6}' } },
  { response_format: { type: 'json_object' } },
  {
    logit_bias: { [(await tokenize('<think>'))[0]]: 30 },
    logits_processors: ['thinking-budget'],
    vllm_xargs: { thinking_budget: 2 },
  },
];
const exported = await converse('varied', SETTINGS);

t.test('every turn scores as it was sampled, whatever its settings', async (t) => {
  const { code, turns, passed } = await audit('varied', '--json', '--tolerance', '1e-4');
  t.same([code, passed, turns.length], [0, true, SETTINGS.length]);
  turns.forEach((turn, index) => {
    const columns = ['logprobs', 'tempered_logprobs', 'raw_logprobs'];
    const expected = { status: 'ok', checked_tokens: turn.tokens, columns, weight_versions: ['default'] };
    t.hasStrict(turn, expected, Object.keys(SETTINGS[index]).join());
  });
});

t.test('so does a forced tool call on the Responses route', async (t) => {
  const request = { input: 'hello', tools: RESPONSE_TOOLS, tool_choice: 'required' };
  await call('/sessions/tools/v1/responses', { ...request, max_output_tokens: 60, seed: 1 });
  t.hasStrict(await audit('tools', '--json'), { code: 0, turns: [{ status: 'ok' }] });
});

t.test('a wrong logprob or setting in a file is found', async (t) => {
  const edited = structuredClone(exported);
  const [{ turns: recorded, logprobs, tempered_logprobs, raw_logprobs }] = edited.trajectories;
  logprobs[recorded[0].start + 3] -= 0.25;
  tempered_logprobs[recorded[7].start] = logprobs[recorded[7].start];
  raw_logprobs[recorded[8].start] -= 0.25;
  recorded[2].sampling.frequency_penalty = 0;
  recorded[3].sampling.logits_processors = ['missing'];
  recorded[6].sampling = { allowed_token_ids: [0] };
  const file = saved(`\ufeff${JSON.stringify(edited)}`);

  const { code, turns } = await audit(file, '--json');
  t.equal(code, 1);
  t.same(
    turns.map((turn) => turn.status),
    ['mismatch', 'ok', 'mismatch', 'refused', 'ok', 'ok', 'mismatch', 'mismatch', 'mismatch', 'ok'],
  );
  t.has(turns[0].gap, { column: 'logprobs', position: 3 });
  t.strictSame([turns[7].gap.column, turns[8].gap.column], ['tempered_logprobs', 'raw_logprobs']);
  t.ok(Math.abs(turns[0].gap.max - 0.25) < 1e-4);
  t.match(turns[3].reason, /missing/);
  t.match(await audit(file), { code: 1, text: /largest gap is at token 3[\s\S]*FAILED: 4 of 10 turns/ });
});

t.test('drift is reported in the turn where it arises, and a shared turn once', async (t) => {
  const [hello, cat, split] = [
    await tokenize('hello'),
    await tokenize(' cat'),
    [...Buffer.from(' cat')].map((byte) => byte + 3),
  ];
  const first = forcing([...hello, ...split, ...hello, 2]);
  await converse('drift', [first, forcing([...hello, ...cat, 2])]);
  const history = [
    { role: 'user', content: 'hello' },
    { role: 'assistant', content: 'hello cathello' },
    { role: 'user', content: 'again' },
  ];
  await call('/sessions/drift/v1/chat/completions', { messages: history, ...forcing([...cat, 2]) });

  const { code, turns } = await audit('drift', '--json');
  t.equal(code, 0);
  const drift = {
    position: hello.length,
    sampled: { token_ids: split, token_strs: [' ', 'c', 'a', 't'] },
    retokenized: { token_ids: cat, token_strs: [' cat'] },
  };
  t.same(
    turns.map((turn) => turn.drift),
    [drift, null, null],
  );
});

t.test('an audit passes only if it has checked every token', async (t) => {
  const model_path = tinyCheckpoint({ seed: 2, folder: join(root, 'step'), chatTemplate: HERMES_TEMPLATE });
  await call('/update_weights_from_disk', { model_path, weight_version: 'new' });
  await call('/sessions/silent', { reward: 1 }, { method: 'PATCH' });
  const whole = await converse('spanning', [{ ignore_eos: true }]);
  const { start, end } = whole.trajectories[0].turns[0];
  /** The first four tokens get this span, and a logprob that would fail. */
  const beginningWith = (span) => {
    const [trajectory] = structuredClone(whole.trajectories);
    trajectory.logprobs[start] = -50;
    trajectory.weight_versions = [
      { ...span, start, end: start + 4 },
      { version: 'new', start: start + 4, end },
    ];
    return saved({ trajectories: [trajectory] });
  };
  const spanning = beginningWith({ version: '\x1b[2Jold' });
  const cases = [
    [['varied', '--allow-unchecked'], 3, /its weights are gone[\s\S]*NOTHING WAS CHECKED/],
    [['silent'], 3, /NOTHING WAS CHECKED/],
    [[spanning], 3, /ok +\\u\{1b\}\[2Jold,new +6\/10[\s\S]*INCOMPLETE/],
    [[spanning, '--allow-unchecked'], 0, /Passed.*6 of 10 tokens/],
    [[beginningWith({ version: 'new', context_version: 'old' })], 3, /6\/10[\s\S]*keys and values of older weights/],
    [[saved({ ...whole, running: 1 })], 3, /still running/],
  ];
  await Promise.all(cases.map(async ([args, code, text]) => t.match(await audit(...args), { code, text }, `${text}`)));
});

t.test('an audit that cannot be done says why', async (t) => {
  const cases = [
    [['missing.json'], /neither a file nor a session/],
    [[saved('{')], /is not JSON/],
    [[saved({ turns: [] })], /not a session's export/],
    [[saved({ trajectories: [{ ...exported.trajectories[0], turns: [] }] })], /lies in no turn/],
    [['varied', '--tolerance', 'tight'], /Expected a number/],
    [['varied', '--admin-key', 'wrong'], /key/],
    [['varied', '--url', `127.0.0.1:${await freePort()}`], /No gateway answers/],
  ];
  await Promise.all(cases.map(async ([args, text]) => t.match(await audit(...args), { code: 2, text })));
});
