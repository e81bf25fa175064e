// Which settings reach the worker: a request's own, the model's defaults, or a trainer's pin.
import t from 'tap';
import { CHAT, ROUTES, user } from '../../support/http-client.js';
import { scriptedGateway } from '../../support/scripted-gateway.js';

const checkpoint = { generationConfig: { temperature: 0.6, top_k: 1, repetition_penalty: 1.5 } };
const FILE = { temperature: 0.6, topK: 1, repetitionPenalty: 1.5 };
const NEUTRAL = { temperature: 1, topK: 0, repetitionPenalty: 1 };
const messages = [user('Hi')];
const dialects = [...ROUTES.map(({ path, input }) => [path, input]), ['/v1/messages', { messages }]];
const inSession = dialects.filter(([, input]) => !input.prompt);
const tokenLevel = [
  ['/generate', { text: 'Hi' }],
  ['/inference/v1/generate', { token_ids: [5] }],
];

const [usual, auto, none] = await Promise.all(
  [undefined, 'auto', 'none'].map((generationConfig) => scriptedGateway(t, { checkpoint, generationConfig })),
);

async function sent(gateway, ...call) {
  await gateway.ok(...call);
  return gateway.lastSubmission().sampling;
}
const pin = (gateway, id, sampling) => gateway.ok(`/sessions/${id}`, { sampling }, { method: 'PATCH' });

t.test('generation_config.json applies to all but rollouts, unless the flag says otherwise', async (t) => {
  const flags = ['token_ids', 'prompt_token_ids', 'input_ids_in_sglext', 'output_ids_in_sglext', 'tokens_as_token_ids'];
  const rollouts = [
    ...dialects.flatMap(([path, input]) => flags.map((flag) => [path, { ...input, [`return_${flag}`]: true }])),
    ...inSession.map(([path, input]) => [`/sessions/plain${path}`, input]),
    ...tokenLevel,
    [CHAT, { messages, return_meta_info: true }],
    [CHAT, { messages }, { headers: { 'x-sglext-return-output-ids': '1' } }],
    ['/v1/responses', { input: 'Hi', enable_response_messages: true }],
  ];
  const others = dialects.map(([path, input]) => [path, { ...input, return_token_ids: false }]);
  for (const [gateway, forRollouts, forOthers] of [
    [usual, NEUTRAL, FILE],
    [auto, FILE, FILE],
    [none, NEUTRAL, NEUTRAL],
  ]) {
    for (const call of rollouts) t.match(await sent(gateway, ...call), forRollouts, JSON.stringify(call));
    for (const call of others) t.match(await sent(gateway, ...call), forOthers, call[0]);
  }
});

t.test('a pin is the whole policy, and leaves the stops, the length and the format', async (t) => {
  const policy = { temperature: 0, top_p: 0.1, top_k: 2, min_p: 0.5, seed: 42, logit_bias: { 5: 9 } };
  const penalties = { presence_penalty: 1, frequency_penalty: 1, repetition_penalty: 2 };
  const steering = { allowed_token_ids: [5], forced_token_ids: [5], logits_processors: ['a'], extra_args: { a: 1 } };
  const kept = { max_tokens: 9, stop_token_ids: [7], regex: 'a+', thinking_token_budget: 3 };
  for (const gateway of [usual, auto]) {
    await pin(gateway, 'whole', { temperature: 0.9 });
    const seeds = new Set();
    for (const [path, input] of inSession) {
      const sampling = await sent(gateway, `/sessions/whole${path}`, {
        ...input,
        ...policy,
        ...penalties,
        ...steering,
        ...kept,
      });
      t.match(sampling, { ...NEUTRAL, temperature: 0.9, topP: 1, minP: 0, presencePenalty: 0, frequencyPenalty: 0 });
      const { logitsProcessors, arguments: given, grammar } = gateway.lastSubmission();
      const lists = [sampling.logitBias, sampling.allowedTokenIds, sampling.forcedTokenIds, logitsProcessors];
      t.strictSame([...lists.flat(), ...Object.keys(given)], []);
      t.match(sampling, { maxTokens: 9, thinkingBudget: 3 });
      t.ok(sampling.stopTokenIds.includes(7) && grammar);
      seeds.add(String(sampling.seed));
    }
    t.equal(seeds.size, inSession.length);
  }
  await pin(usual, 'whole', { custom_params: { thinking_budget: 1 } });
  t.equal((await sent(usual, `/sessions/whole${CHAT}`, { messages, ...kept })).thinkingBudget, 1);
  await pin(usual, 'whole', {});
  t.equal((await sent(usual, `/sessions/whole${CHAT}`, { messages, ...policy })).topK, 2);
});

t.test("a pin's seed reproduces an episode, and no two of its requests share one", async (t) => {
  const episode = async (id, seed) => {
    await pin(usual, id, { seed });
    const seeds = [];
    for (const own of [1, 1, 2])
      seeds.push(String((await sent(usual, `/sessions/${id}${CHAT}`, { messages, seed: own })).seed));
    return seeds;
  };
  const [first, again, sibling] = [await episode('a', 7), await episode('b', 7), await episode('c', 8)];
  t.strictSame([first[0], sibling[0], again], ['7', '8', first]);
  t.equal(new Set([...first, ...sibling]).size, 6);

  await pin(usual, 'crowd', { seed: 7 });
  await Promise.all(first.map(() => usual.ok(`/sessions/crowd${CHAT}`, { messages })));
  const seeds = usual.worker.submissions.slice(-3).map(({ sampling }) => String(sampling.seed));
  t.strictSame(seeds.sort(), first.sort(), 'also when they come at once');
});

t.test('a thinking budget reaches the worker in every spelling', async (t) => {
  const budget = { thinking_token_budget: 4 };
  for (const call of [
    ...dialects.map(([path, input]) => [path, { ...input, ...budget }]),
    ...tokenLevel.map(([path, input]) => [path, { ...input, sampling_params: budget }]),
    ['/v1/messages', { messages, thinking: { type: 'enabled', budget_tokens: 4 } }],
    [CHAT, { messages, thinking: { type: 'enabled', budget_tokens: 4 } }],
    [CHAT, { messages, custom_params: { thinking_budget: 4 } }],
    ['/v1/responses', { input: 'Hi', reasoning: { max_tokens: 4 } }],
    ['/generate', { text: 'Hi', max_thinking_tokens: 4 }],
  ]) {
    t.equal((await sent(usual, ...call)).thinkingBudget, 4, JSON.stringify(call));
  }
  for (const [thinking_token_budget, expected] of [
    [0, 0],
    [-1, null],
    [9, null],
    [2 ** 40, null],
  ]) {
    t.equal((await sent(usual, CHAT, { messages, max_tokens: 9, thinking_token_budget })).thinkingBudget, expected);
  }
  t.match(await usual.call(CHAT, { messages, ...budget, allowed_token_ids: [5] }), {
    status: 400,
    body: { error: { param: 'thinking_token_budget' } },
  });
});
