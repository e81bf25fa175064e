// Each sampling parameter does the same on chat, completions and responses, with a real worker.
import t from 'tap';
import { CHAT, COMPLETIONS, httpClient, RESPONSES, user } from '../support/http-client.js';
import { startGateway, startWorker } from '../support/processes.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';

const EOS = 2;
const folder = tinyCheckpoint({ generationConfig: { top_k: 1, repetition_penalty: 1.3, eos_token_id: [EOS, 9] } });
const worker = await startWorker(['--model', folder, '--threads', 1, '--logits-processor', 'thinking-budget']);
const gateways = await Promise.all(
  [['--generation-config', 'none'], []].map((flags) => startGateway(['--worker', worker.address, ...flags])),
);
const [neutral, configured] = gateways.map(({ url }) => httpClient(url));
t.teardown(() => Promise.all([worker, ...gateways].map((process) => process.stop())));

const messages = [user('Good day')];
const { tokens: prompt } = await neutral.ok('/tokenize', { messages });
const idOf = async (text) => (await neutral.ok('/tokenize', { prompt: text })).tokens[0];
const [cat, think, thought] = await Promise.all([' cat', '<think>', '</think>'].map(idOf));

const routes = {
  [CHAT]: [
    { messages, logprobs: true, separate_reasoning: false },
    ({ choices: [choice], prompt_logprobs }) => [
      choice.message.content,
      choice.logprobs.content.map((entry) => entry.logprob),
      prompt_logprobs,
    ],
  ],
  [COMPLETIONS]: [
    { prompt, logprobs: 0 },
    ({ choices: [choice] }) => [choice.text, choice.logprobs.token_logprobs, choice.prompt_logprobs],
  ],
  [RESPONSES]: [
    { input: messages, include: ['message.output_text.logprobs'], separate_reasoning: false },
    ({
      output: [
        {
          content: [part],
        },
      ],
      prompt_logprobs,
    }) => [part.text, part.logprobs.map((entry) => entry.logprob), prompt_logprobs],
  ],
};

/** What all three routes answer, after checking that they agree. */
async function sample(t, fields, client = neutral) {
  const results = [];
  for (const [path, [input, read]] of Object.entries(routes)) {
    const reply = await client.ok(path, { ...input, seed: 11, max_tokens: 24, return_token_ids: true, ...fields });
    const [text, logprobs, scores] = read(reply);
    const {
      completion_token_ids: [ids],
      prompt_token_ids: promptIds,
      sampling,
    } = reply.sglext;
    results.push({ ids, text, promptIds, sampling, scored: scores?.length, logprobs });
  }
  const [{ logprobs, ...first }, ...others] = results;
  for (const { logprobs: theirs, ...other } of others) {
    t.strictSame(other, first);
    t.ok(logprobs.length === first.ids.length && logprobs.every((value, at) => Math.abs(value - theirs[at]) < 1e-4));
  }
  return results[0];
}

const plain = { ignore_eos: true };
const cats = { logit_bias: { [cat]: 100 }, max_tokens: 3 };
const ends = { logit_bias: { [EOS]: 100 }, max_tokens: 3 };
const likesCats = { ...plain, logit_bias: { [cat]: 8 } };
const thinks = { ...plain, logit_bias: { [cat]: 100 }, forced_token_ids: [think], max_tokens: 8 };
const differs = (after, before) => String(after.ids) !== String(before.ids);
const countOf = ({ ids }) => ids.filter((id) => id === cat).length;
const fewerCats = (after, before) => countOf(after) < countOf(before);
const certain = ({ logprobs }) => logprobs.every((logprob) => Math.abs(logprob) < 1e-6);

/** The parameter, the request that it is added to, and what it must change. */
const table = [
  [{ temperature: 0.2 }, plain, differs],
  [{ top_p: 0.001 }, plain, certain],
  [{ top_k: 1 }, plain, certain],
  [{ min_p: 1 }, plain, certain],
  [{ seed: 12 }, plain, differs],
  [{ stop: 't c' }, cats, ({ text, ids }) => text === ' ca' && ids.length === 2],
  [{ stop: ['zzz', 'at'] }, cats, ({ text }) => text === ' c'],
  [{ stop_token_ids: [cat] }, cats, ({ text, ids }) => text === '' && ids.length === 1],
  [{ ignore_eos: true }, ends, (after, before) => before.ids.length === 1 && after.ids.length === 3],
  [{ min_tokens: 2 }, ends, ({ ids }) => ids.indexOf(EOS) === 2],
  [{ presence_penalty: 2 }, likesCats, fewerCats],
  [{ frequency_penalty: 2 }, likesCats, fewerCats],
  [{ repetition_penalty: 5 }, likesCats, fewerCats],
  [{ logit_bias: { [cat]: 100 } }, plain, (after) => countOf(after) === 24],
  [{ allowed_token_ids: [70, 71] }, plain, ({ text }) => /^[CD]{24}$/.test(text)],
  [{ forced_token_ids: [70, 71] }, plain, ({ text }) => text.startsWith('CD')],
  [{ prompt_logprobs: 1 }, plain, ({ scored }) => scored === prompt.length],
  [{ truncate_prompt_tokens: 4 }, plain, ({ promptIds }) => String(promptIds) === String(prompt.slice(-4))],
  [{ include_stop_str_in_output: true }, { ...cats, stop: 'at' }, ({ text }) => text === ' cat'],
  [{ no_stop_trim: true }, { ...cats, stop: 'at' }, ({ text }) => text === ' cat'],
  [
    { skip_special_tokens: false },
    { ...ends, ...plain },
    (after, before) => before.text === '' && after.text === '<|im_end|>'.repeat(3),
  ],
  [{ logprobs_mode: 'raw' }, cats, (after, before) => certain(before) && after.logprobs[0] < -0.1],
  [
    { logits_processors: ['thinking-budget'], vllm_xargs: { thinking_budget: 2 } },
    thinks,
    (after, before) => after.ids.includes(thought) && !before.ids.includes(thought),
  ],
  [{ structured_outputs: { choice: ['yes "é"', 'no'] } }, {}, ({ text }) => ['yes "é"', 'no'].includes(text)],
  [{ regex: '\\d{3}' }, {}, ({ text }) => /^\d{3}$/.test(text)],
  // These three only place a request, or have nothing to change in a tokenizer.json.
  [
    { priority: -1, cache_salt: 'a', spaces_between_special_tokens: false },
    plain,
    (after, before) => !differs(after, before),
  ],
];

for (const [parameter, base, changed] of table) {
  t.test(JSON.stringify(parameter), async (t) => {
    const before = await sample(t, base);
    const after = await sample(t, { ...base, ...parameter });
    t.ok(changed(after, before), 'has its effect', { before, after });
  });
}

t.test('generation_config.json gives defaults, and its EOS IDs hold without them', async (t) => {
  const implied = await sample(t, plain, configured);
  t.hasStrict(implied.sampling, { top_k: 1, repetition_penalty: 1.3 });
  t.strictSame(implied.ids, (await sample(t, { ...plain, top_k: 1, repetition_penalty: 1.3 })).ids);
  t.strictSame(
    (await sample(t, { ...plain, top_k: -1, repetition_penalty: 1 }, configured)).ids,
    (await sample(t, plain)).ids,
  );
  t.strictSame((await sample(t, { logit_bias: { 9: 100 } })).ids, [9]);
});

t.test('sglext.sampling reproduces a sample whose seed was drawn', async (t) => {
  const { sglext } = await configured.ok(COMPLETIONS, { prompt, top_k: 40, temperature: 0.9, return_token_ids: true });
  t.strictSame((await sample(t, sglext.sampling)).ids, sglext.completion_token_ids[0]);
});

t.test('a processed logprob is of the distribution that was drawn from', async (t) => {
  const top = async (fields) => {
    const { choices } = await neutral.ok(CHAT, { messages, max_tokens: 1, logprobs: true, top_logprobs: 5, ...fields });
    return choices[0].logprobs.content[0].top_logprobs.map((entry) => entry.logprob);
  };
  const close = (a, b) => t.ok(Math.abs(a - b) < 1e-4, `${a} is ${b}`);
  const [first, second] = await top({ temperature: 1 });
  const cooled = await top({ temperature: 0.5 });
  close(cooled[0] - cooled[1], 2 * (first - second));
  const two = await top({ temperature: 0.5, top_k: 2 });
  t.equal(two.length, 2, 'masked tokens are left out');
  close(two[0], -Math.log(1 + Math.exp(2 * (second - first))));
  close((await top({ temperature: 0.5, top_k: 2, logprobs_mode: 'raw' }))[0], first);
  close((await top({ temperature: 0, top_k: 2 }))[0], first);
});

t.test('given tokens are scored at each position, as the whole distribution has them', async (t) => {
  const gateway = await startGateway(['--worker', worker.address, '--generation-config', 'none', '--max-logprobs', -1]);
  t.teardown(() => gateway.stop());
  const given = [cat, 7, EOS];
  const settings = { seed: 3, max_tokens: 5, ignore_eos: true, temperature: 0.7, return_tokens_as_token_ids: true };
  const { choices } = await httpClient(gateway.url).ok(COMPLETIONS, {
    prompt,
    ...settings,
    echo: true,
    logprobs: 1024,
  });
  const all = choices[0].logprobs.top_logprobs.map((top) => top && given.map((id) => top[`token_id:${id}`]));
  const output = all.slice(prompt.length);

  const { meta_info } = await neutral.ok('/generate', {
    input_ids: prompt,
    sampling_params: settings,
    return_logprob: true,
    logprob_start_len: 0,
    token_ids_logprob: given,
  });
  const tuples = all.map((values) => values?.map((value, at) => [value, given[at], null]) ?? null);
  t.same([...meta_info.input_token_ids_logprobs, ...meta_info.output_token_ids_logprobs], tuples);

  const listed = (content) => content.map(({ top_logprobs }) => top_logprobs.map(({ logprob }) => logprob));
  const asked = { ...settings, logprob_token_ids: given };
  const chat = await neutral.ok(CHAT, { messages, ...asked, logprobs: true, top_logprobs: 2 });
  t.same(listed(chat.choices[0].logprobs.content), output);
  const tokenLevel = await neutral.ok('/inference/v1/generate', { token_ids: prompt, sampling_params: asked });
  t.same(listed(tokenLevel.choices[0].logprobs.content), output);
  const banned = await neutral.ok(COMPLETIONS, { prompt, ...asked, logprobs: 0, allowed_token_ids: [cat] });
  t.same(banned.choices[0].logprobs.top_logprobs[0], {
    [`token_id:${cat}`]: 0,
    'token_id:7': -9999,
    'token_id:2': -9999,
  });

  t.equal(
    Object.keys((await neutral.ok(COMPLETIONS, { prompt, logprobs: 128 })).choices[0].logprobs.top_logprobs[0])
      .length >> 1,
    64,
  );
  t.match(await neutral.call(COMPLETIONS, { prompt, prompt_logprobs: 129 }), {
    status: 400,
    text: /128 \(--max-logprobs/,
  });
  t.match(await neutral.call(COMPLETIONS, { prompt, logprob_token_ids: [1e6] }), {
    status: 400,
    text: /not a token ID/,
  });
});
