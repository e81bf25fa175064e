// Each sampling parameter does the same on chat, completions and responses, with a real worker.
import t from 'tap';
import { largestGap } from '../support/engine-client.js';
import { CHAT, COMPLETIONS, httpClient, RESPONSES, user } from '../support/http-client.js';
import { startGateway, startWorker } from '../support/processes.js';
import { logSoftmax } from '../support/reference-sampler.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';

const EOS = 2;
const folder = tinyCheckpoint({ generationConfig: { top_k: 1, repetition_penalty: 1.3, eos_token_id: [EOS, 9] } });
const worker = await startWorker(['--model', folder, '--threads', 1, '--logits-processor', 'thinking-budget']);
const gateways = await Promise.all(
  [
    ['--generation-config', 'none'],
    ['--generation-config', 'auto'],
    ['--max-logprobs', -1],
  ].map((flags) => startGateway(['--worker', worker.address, ...flags])),
);
const [neutral, configured, unlimited] = gateways.map(({ url }) => httpClient(url));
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
  [
    { thinking_token_budget: 2 },
    thinks,
    ({ ids }) => String(ids.slice(0, 5)) === String([think, cat, cat, thought, cat]),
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

t.test('a spent thinking budget hands over to a grammar, and its close has no loss', async (t) => {
  const fields = { messages: [...messages, { role: 'assistant', content: '<think>' }], continue_final_message: true };
  const settings = { thinking_token_budget: 3, logit_bias: { [cat]: 100 }, regex: '\\d', return_loss_mask: true };
  t.match((await neutral.ok(CHAT, { ...fields, ...settings })).choices[0], {
    message: { reasoning: /^ cat cat cat$/, content: /^\d$/ },
    loss_mask: [1, 1, 1, 0, 1],
  });
});

t.test('an output that begins inside its reasoning owes its grammar an answer', async (t) => {
  const fields = { messages: [...messages, { role: 'assistant', content: '<think>' }], continue_final_message: true };
  const answer = async (settings) =>
    (await neutral.ok(CHAT, { ...fields, regex: '\\d', max_tokens: 16, ...settings })).choices[0];
  const answered = { finish_reason: 'stop', message: { content: /^\d$/ } };
  t.match(await answer({ logit_bias: { [EOS]: 100, [thought]: 50 } }), answered, 'however much it wants to end');
  const inBytes = [...Buffer.from('a</think>')].map((byte) => 3 + byte);
  t.match(await answer({ forced_token_ids: inBytes }), answered, 'however it spells the close');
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

t.test('tempered logprobs are those of the logits over the temperature, whatever else shaped the draw', async (t) => {
  const shapes = [
    { temperature: 0.7 },
    { temperature: 0.7, top_k: 3 },
    { temperature: 1.5, regex: '[a-c]{9}', presence_penalty: 2 },
    { temperature: 1, top_p: 0.5 },
    { temperature: 0, logit_bias: { [cat]: 100 } },
    { temperature: 0.7, top_k: 3, logprobs_mode: 'raw' },
    { temperature: 0.7, top_k: 3, logprobs_mode: 'tempered' },
  ];
  for (const [index, shape] of shapes.entries()) {
    const fields = { ...shape, seed: 1, max_tokens: 4, ignore_eos: true };
    await neutral.ok(`/sessions/tempered${index}${CHAT}`, { messages, ...fields });
    const [{ token_ids, tempered_logprobs, raw_logprobs }] = (
      await neutral.ok(`/sessions/tempered${index}/trajectories`)
    ).trajectories;
    const scoring = { prompt: token_ids, echo: true, logprobs: 1024, max_tokens: 0, return_tokens_as_token_ids: true };
    const rows = (await unlimited.ok(COMPLETIONS, scoring)).choices[0].logprobs.top_logprobs.slice(-4);
    const at = (temperature) =>
      rows.map((row, position) => {
        const own = row[`token_id:${token_ids[prompt.length + position]}`];
        const logits = Object.values(row);
        return logSoftmax(logits.map((logit) => logit / temperature))[logits.indexOf(own)];
      });
    t.ok(largestGap(tempered_logprobs.slice(-4), at(shape.temperature || 1)) < 1e-5, JSON.stringify(shape));
    t.ok(largestGap(raw_logprobs.slice(-4), at(1)) < 1e-5);
    if (shape.logprobs_mode) continue;
    const { meta_info } = await neutral.ok('/generate', {
      input_ids: prompt,
      sampling_params: fields,
      return_logprob: true,
    });
    t.same(
      meta_info.output_token_logprobs.map(([logprob]) => logprob),
      tempered_logprobs.slice(-4),
      'as on /generate',
    );
    const listed = ({ choices }) => choices[0].logprobs.content.map(({ logprob }) => logprob);
    const byTokens = await neutral.ok(COMPLETIONS, {
      prompt,
      ...fields,
      logprobs: 0,
      return_tokens_as_token_ids: true,
    });
    const found = [
      byTokens.choices[0].logprobs.token_logprobs,
      listed(
        await neutral.ok('/inference/v1/generate', { token_ids: prompt, sampling_params: { ...fields, logprobs: 0 } }),
      ),
      listed(await neutral.ok(CHAT, { messages, ...fields, logprobs: true, return_meta_info: true })),
    ];
    t.same(found, Array(3).fill(tempered_logprobs.slice(-4)), 'and as other trainers ask');
  }
});

t.test('the loss mask is 0 where the policy had no choice, in exports and on every route', async (t) => {
  const budget = { logits_processors: ['thinking-budget'], vllm_xargs: { thinking_budget: 2 } };
  const cases = [
    [{ ...thinks, ...budget, max_tokens: 5 }, [0, 1, 1, 0, 1]],
    [{ ...plain, regex: '[!#]~[!#]{2}', max_tokens: 3 }, [1, 0, 1]],
    [{ allowed_token_ids: [cat, EOS], logit_bias: { [EOS]: 100 }, min_tokens: 2 }, [0, 0, 1]],
    [{ ...plain, top_k: 1, max_tokens: 2 }, [1, 1]],
  ];
  for (const [index, [settings, mask]] of cases.entries()) {
    await neutral.ok(`/sessions/mask${index}${CHAT}`, { messages, ...settings });
    const { trajectories } = await neutral.ok(`/sessions/mask${index}/trajectories`);
    const fields = { ...settings, return_loss_mask: true };
    const found = [
      trajectories[0].loss_mask.slice(prompt.length),
      (await neutral.ok(CHAT, { messages, ...fields })).choices[0].loss_mask,
      (await neutral.stream(COMPLETIONS, { prompt, ...fields })).flatMap(({ choices }) => choices[0].loss_mask),
      (await neutral.ok(RESPONSES, { input: messages, ...fields })).sglext.completion_loss_mask[0],
      (await neutral.ok('/generate', { input_ids: prompt, sampling_params: fields })).meta_info.loss_mask,
      (await neutral.ok('/inference/v1/generate', { token_ids: prompt, sampling_params: fields })).choices[0].loss_mask,
    ];
    t.same(found, Array(found.length).fill(mask), JSON.stringify(settings));
  }
});

t.test('given tokens are scored at each position, as the whole distribution has them', async (t) => {
  const given = [cat, 7, EOS];
  const settings = { seed: 3, max_tokens: 5, ignore_eos: true, temperature: 0.7, return_tokens_as_token_ids: true };
  const { choices } = await unlimited.ok(COMPLETIONS, {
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
  const banned = await neutral.ok(COMPLETIONS, {
    prompt,
    ...asked,
    logprobs_mode: 'processed',
    logprobs: 0,
    allowed_token_ids: [cat],
  });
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
