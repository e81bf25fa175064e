import fc from 'fast-check';
import t from 'tap';
import { CHAT, idsThrough, user } from '../../../support/http-client.js';
import { byteIds, EOS, scriptedGateway } from '../../../support/scripted-gateway.js';
import { HERMES_TEMPLATE, hermesCall } from '../../../support/templates.js';

const gateway = await scriptedGateway(t, { chatTemplate: HERMES_TEMPLATE, describe: { maxModelLen: 4096 } });
const { encode } = gateway;
const assistant = (content, fields) => ({ role: 'assistant', content, ...fields });
const next = (text) => `\n<|im_start|>user\n${text}<|im_end|>\n<|im_start|>assistant\n`;
const sample = (text) => [...byteIds(text), EOS];
const parameters = { type: 'object', properties: { path: { type: 'string' }, all: { default: false }, by: {} } };
const tools = [{ type: 'function', function: { name: 'ls', parameters } }];
const call = (json, id = 'mine') => ({ id, type: 'function', function: { name: 'ls', arguments: json } });

let count = 0;
function session(settings) {
  const base = `/sessions/s${count++}`;
  const turn = async (messages, output = sample('z'), fields = {}) => {
    gateway.say(output);
    const reply = await gateway.ok(base + CHAT, { messages, return_token_ids: true, ...settings, ...fields });
    const [{ message, token_ids }] = reply.choices;
    return { ...reply, message, through: [...reply.prompt_token_ids, ...token_ids] };
  };
  return { turn, trajectories: async () => (await gateway.ok(`${base}/trajectories`)).trajectories };
}

const stop = { stop: ['</code>', 'Observation:'] };
const thought = '<think>\nhm\n</think>\n\nYes';
const listing = `Look.\n${hermesCall('ls', '{"path": "."}')}`;

// What the policy wrote, the request's settings, the messages that come back, and what the prompt has before their close.
const habits = {
  'a stop string put back': ['<code>1</code>', stop, [assistant('<code>1</code>')], '<|im_end|>'],
  'one put back on a line of its own': ['<code>1</code>', stop, [assistant('<code>1\n</code>\n')], '<|im_end|>'],
  'one that was kept, taken off': [
    'a</code>',
    { ...stop, include_stop_str_in_output: true },
    [assistant('a')],
    '<|im_end|>',
  ],
  'one added after the end of the turn': ['<code>1', stop, [assistant('<code>1</code>')]],
  "smolagents' note of its calls": [
    ' <code>1</code>',
    stop,
    [assistant([{ type: 'text', text: '<code>1</code>\nCalling tools:\n[1]' }])],
    '\nCalling tools:\n[1]<|im_end|>',
  ],
  "OpenHands' closing tag": [
    '<function=a>\n</function>',
    { stop: '</function' },
    [assistant('<function=a>\n\n</function>')],
    '><|im_end|>',
  ],
  'trimmed text': ['\n a b \n', {}, [assistant('a b')]],
  "Windows' line ends": ['a\nb', {}, [assistant('a\r\nb')]],
  'text in parts': ['one two', {}, [assistant(['one ', 'two'].map((text) => ({ type: 'text', text })))]],
  'text in two messages': ['one two', {}, [assistant('one '), assistant('two')]],
  'reasoning dropped': [thought, {}, [assistant('Yes')]],
  'reasoning in the content': [thought, {}, [assistant('<think>hm</think>\nYes')]],
  "reasoning in Inspect's tag": [thought, {}, [assistant('<think signature="x">\nhm\n</think>\nYes')]],
  'reasoning in another tag': [thought, {}, [assistant('<thinking>hm</thinking> Yes')]],
  'reasoning without its opening tag': [thought, {}, [assistant('hm\n</think>\n\nYes')]],
  'reasoning without tags': [thought, {}, [assistant('hm\n\nYes')]],
  'reasoning emptied': [thought, {}, [assistant('<think>\n\n</think>\n\nYes')]],
  'reasoning as a message of its own': [thought, {}, [assistant(null, { reasoning: 'hm' }), assistant('Yes')]],
  'reasoning that the agent cuts out': [thought, { separate_reasoning: false }, [assistant('Yes')]],
  'reasoning that the agent separates': [
    thought,
    { separate_reasoning: false },
    [assistant('Yes', { reasoning: 'hm' })],
  ],
  'reasoning and a stop string': [`${thought}</code>`, stop, [assistant(`${thought}</code>`)], '<|im_end|>'],
  'a placeholder for no content': ['', {}, [assistant('(no content)')]],
  'calls without their text': [listing, { tools }, [assistant(null, { tool_calls: [call('{"path":"."}')] })]],
  'calls apart from their text': [
    listing,
    { tools },
    [assistant('Look.'), assistant('', { tool_calls: [call('{"path":"."}')] })],
  ],
  'defaults and nulls written out': [
    listing,
    { tools },
    [assistant('Look.', { tool_calls: [call('{"all":false,"by":null,"path":"."}')] })],
  ],
  'arguments serialized twice': [
    listing,
    { tools },
    [assistant('Look.', { tool_calls: [call(JSON.stringify('{"path":"."}'))] })],
  ],
};

for (const [name, [output, settings, back, added = '']] of Object.entries(habits)) {
  t.test(`an episode goes on through ${name}`, async (t) => {
    const { turn, trajectories } = session(settings);
    const history = [user('Hi')];
    let last = await turn(history, sample(output));
    for (const text of ['Two', 'Three']) {
      history.push(...back, user(text));
      const reply = await turn(history, sample(output));
      t.strictSame(reply.prompt_token_ids, [...last.through, ...(await encode(added + next(text)))]);
      last = reply;
    }
    const loose = { match: 'continued', loose: true, ambiguous: false };
    const all = await trajectories();
    t.hasStrict(all, [{ token_ids: last.through, turns: [{ match: 'new', loose: false }, loose, loose] }]);
    t.equal(all.length, 1);
    const sampled = last.choices[0].token_ids.length;
    t.equal(all[0].loss_mask.filter(Boolean).length, 3 * sampled, "the agent's text has no loss");
  });
}

t.test('a reply that comes back as it was is not loose', async (t) => {
  const { turn } = session({ tools });
  const { message } = await turn([user('Hi')], sample(`<think>hm</think>${listing}`));
  t.hasStrict((await turn([user('Hi'), message, user('On')])).session, { match: 'continued', loose: false });
});

t.test('an edit starts a branch', async (t) => {
  const edits = [
    ['if a:\n    b', {}, assistant('if a:\n  b')],
    ['a b', {}, assistant('ab')],
    ['Yes', {}, assistant('Yes, but no')],
    ['Yes, but no', {}, assistant('Yes')],
    ['Yes', {}, assistant('')],
    ['Yes', {}, assistant('Yes</code>')],
    ['Yes', {}, assistant('<think>made up</think>Yes')],
    ['Yes', stop, assistant('Yes</code> and more')],
    ['1</code>', stop, assistant('12</code>')],
    [thought, {}, assistant('<think>ha</think>Yes')],
    [thought, {}, assistant('<think>hm</think>No')],
    [thought, {}, assistant('Yes\n', { reasoning: 'ha' })],
    [listing, { tools }, assistant('Look.')],
    [listing, { tools }, assistant('See.', { tool_calls: [call('{"path":"."}')] })],
    [listing, { tools }, assistant('Look.', { tool_calls: [call('{"path":".","all":true}')] })],
  ];
  for (const [output, settings, back] of edits) {
    const { turn } = session(settings);
    await turn([user('Hi')], sample(output));
    const { session: place } = await turn([user('Hi'), back, user('On')]);
    t.hasStrict(place, { match: 'unknown', loose: false }, JSON.stringify(back));
  }
});

t.test("a turn is not reused after other words of the agent's", async (t) => {
  const { turn } = session(stop);
  const shot = (text) => [user('Example'), assistant(text), user('Hi')];
  const first = await turn(shot('A'), sample('1</code>'));
  t.equal((await turn([...shot('B'), assistant('1</code>'), user('On')])).session.match, 'unknown');
  const noted = (note) => [...shot('A'), assistant(`1</code>${note}`), user('On')];
  await turn(noted(' ok'), sample('2'));
  const other = await turn([...noted(' failed'), assistant('2'), user('On')]);
  t.hasStrict(other.session, { match: 'partial', parent: first.session.turns[0] });
  t.match(await gateway.decode(other.prompt_token_ids), '1</code> failed<|im_end|>');
});

t.test('a history may change its habits', async (t) => {
  const { turn } = session();
  await turn([user('Hi')], sample(thought));
  const second = await turn([user('Hi'), assistant(thought), user('On')], sample(thought));
  const third = await turn([user('Hi'), assistant('Yes'), user('On'), assistant(thought), user('On')]);
  t.strictSame(third.prompt_token_ids, [...second.through, ...(await encode(next('On')))]);
});

t.test('calls that come back one by one, each with its result', async (t) => {
  const { turn } = session({ tools });
  const first = await turn([user('Hi')], sample(`${listing}\n${hermesCall('ls')}`));
  const history = first.message.tool_calls.flatMap((each, at) => [
    assistant('Look.', { tool_calls: [each] }),
    { role: 'tool', content: `r${at}` },
  ]);
  const second = await turn([user('Hi'), ...history]);
  const results = '\n<|im_start|>tool\nr0<|im_end|>\n<|im_start|>tool\nr1<|im_end|>\n<|im_start|>assistant\n';
  t.strictSame(second.prompt_token_ids, [...first.through, ...(await encode(results))]);
  t.hasStrict(second.session, { match: 'continued', loose: true });
});

t.test('so they do under other IDs, as some agents and some formats give them', async (t) => {
  const results = '\n<|im_start|>tool\nr<|im_end|>';
  const calls = (paths) => sample([...paths].map((path) => hermesCall('ls', `{"path":"${path}"}`)).join('\n'));
  const apart = (paths) =>
    [...paths].flatMap((path) => [
      assistant(null, { tool_calls: [call(`{"path":"${path}"}`, path)] }),
      { role: 'tool', content: 'r' },
    ]);
  const { turn, trajectories } = session({ tools });
  const history = [user('Hi')];
  let last = await turn(history, calls('abc'));
  for (const [made, wanted] of [
    ['abc', 'd'],
    ['d', 'ab'],
    ['ab', 'e'],
  ]) {
    history.push(...apart(made));
    const reply = await turn(history, calls(wanted));
    const added = await encode(`${results.repeat(made.length)}\n<|im_start|>assistant\n`);
    t.strictSame(reply.prompt_token_ids, [...last.through, ...added]);
    t.hasStrict(reply.session, { match: 'continued', loose: true });
    last = reply;
  }
  t.equal((await trajectories()).length, 1);

  const group = session({ tools });
  const first = await group.turn([user('Hi')], (choice) => calls(['a', 'ab'][choice]), { n: 2 });
  const { session: place } = await group.turn([user('Hi'), ...apart('ab')]);
  t.hasStrict(place, { match: 'partial', parent: first.session.turns[0] }, 'a reply that ended there comes first');
});

t.test('results are headed by the IDs that the model wrote, whatever the agent has made of them', async (t) => {
  const chatTemplate = HERMES_TEMPLATE.replace(
    'message.content }}',
    "(message.tool_call_id or '') + message.content }}",
  );
  const kimi = await scriptedGateway(t, { chatTemplate, toolCallParser: 'kimi_k2', describe: { maxModelLen: 4096 } });
  const written = (at) => `<|tool_call_begin|>functions.ls:${at}<|tool_call_argument_begin|>{}<|tool_call_end|>`;
  kimi.say(sample(written(0) + written(1)));
  const ask = (messages) => kimi.ok(`/sessions/a${CHAT}`, { messages, tools, return_token_ids: true });
  const first = await ask([user('Hi')]);
  const ids = first.choices[0].message.tool_calls.map(({ id }) => id.replace(/\W/g, '_'));
  const results = ids.map((id) => ({ role: 'tool', content: '!', tool_call_id: id })).reverse();
  const second = await ask([user('Hi'), assistant(null, { tool_calls: ids.map((id) => call('{}', id)) }), ...results]);
  const shown = [1, 0].map((at) => `\n<|im_start|>tool\nfunctions.ls:${at}!<|im_end|>`).join('');
  t.strictSame(second.prompt_token_ids, [...idsThrough(first), ...(await encode(`${shown}\n<|im_start|>assistant\n`))]);
});

t.test('one message that grows by observations is one trajectory', async (t) => {
  const { turn, trajectories } = session(stop);
  let last = await turn([user('Hi')], sample('Act 0\nObservation:'));
  let text = last.message.content;
  for (const step of [1, 2, 3]) {
    text += `Observation: ${step}\n`;
    const reply = await turn([user('Hi'), assistant(text)], sample('Act\nObservation:'), {
      continue_final_message: true,
    });
    t.strictSame(reply.prompt_token_ids, [...last.through, ...(await encode(` ${step}\n`))]);
    text += reply.message.content;
    last = reply;
  }
  t.equal((await trajectories()).length, 1);
  const bare = await turn([user('Hi'), assistant('Act 0\n')], sample('z'), { continue_final_message: true });
  t.equal(bare.session.match, 'unknown', 'without the stop string, its tokens are not this text');
});

t.test('text that the last token had beyond the stop string is not repeated', async (t) => {
  const { turn } = session({ stop: ' th' });
  const ids = await encode(' the');
  t.equal(ids.length, 1);
  const first = await turn([user('Hi')], [...byteIds('a'), ...ids]);
  const second = await turn([user('Hi'), assistant('a the end'), user('On')]);
  t.strictSame(second.prompt_token_ids, [...first.through, ...(await encode(` end<|im_end|>${next('On')}`))]);
});

t.test('siblings are told apart, or not guessed at', async (t) => {
  const place = async (outputs, back, settings) => {
    const { turn } = session(settings);
    const group = await turn([user('Hi')], (choice) => sample(outputs[choice]), { n: outputs.length });
    const { session: found } = await turn([user('Hi'), back(group.choices), user('On')]);
    return group.session.turns.indexOf(found.parent);
  };
  t.equal(await place(['a\n', ' a'], () => assistant('a')), -1, 'either could have been trimmed');
  t.equal(await place(['a', 'a\n'], () => assistant('a')), 0, 'the very text comes first');
  const thoughts = ['<think>1</think>a', '<think>2</think>a'];
  t.equal(await place(thoughts, () => assistant(thoughts[0])), 0, 'by reasoning');
  const callsOnly = ([{ message }]) => assistant(null, { tool_calls: message.tool_calls });
  t.equal(await place([listing, hermesCall('ls', '{"path": "."}')], callsOnly, { tools }), 0, 'by call IDs');
});

t.test("whatever comes back, the prompt has the agent's words", async (t) => {
  const text = fc
    .array(fc.constantFrom('a', 'b', ' ', '\n', '</code>', 'é'), { maxLength: 4 })
    .map((all) => all.join(''));
  const words = (all) => all.replace(/\s|<\/code>/g, '');
  const check = async (output, before, after) => {
    const { turn } = session(stop);
    const first = await turn([user('Hi')], sample(output));
    const back = before + first.message.content + after;
    const { prompt_token_ids: ids } = await turn([user('Hi'), assistant(back), user('On')]);
    const expected = `${await gateway.decode(first.prompt_token_ids)}${back}<|im_end|>${next('On')}`;
    return words(await gateway.decode(ids)) === words(expected);
  };
  await t.resolves(
    fc.assert(fc.asyncProperty(text, fc.constantFrom('', ' ', 'a'), text, check), { seed: 1, numRuns: 40 }),
  );
});
