import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { v1 } from '#proto/contract.js';
import { loadPlugins } from '#worker/model/constraints/plugins.js';
import { byteIds, constraintsRig, grammar } from '../../../support/grammar-walks.js';
import { temporaryFolder, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

function pluginFile(name, source) {
  const file = join(temporaryFolder(), `${name}.mjs`);
  writeFileSync(file, source);
  return file;
}

/** Steers as its argument of the same name says, in JSON. */
const told = (name, prefix = '') =>
  pluginFile(name, `export default () => (request) => ${prefix} () => JSON.parse(request.arguments.${name})`);
const telling = (steerings) => ({
  logitsProcessors: Object.keys(steerings),
  arguments: Object.fromEntries(
    Object.entries(steerings).map(([name, each]) => [name, { text: JSON.stringify(each) }]),
  ),
});
const echo = pluginFile('echo', 'export default () => async (request) => { throw JSON.stringify(request) }');
const rig = await constraintsRig(t, { logitsProcessors: [told('now'), told('later', 'async'), echo] });
const first = async (fields) => (await rig.prepare(fields))[0].next([]);

t.test('masks intersect and biases add', async (t) => {
  const now = { allow: [31, 32, 100, 101], ban: [32], bias: [[100, 1]] };
  const later = {
    ban: [101],
    bias: [
      [100, 0.5],
      [7, -2],
    ],
  };
  const both = await first(telling({ now, later }));
  t.same(rig.allowed(both), [31, 100]);
  t.same(
    both.bias,
    new Map([
      [100, 1.5],
      [7, -2],
    ]),
  );
  t.same(rig.allowed(await first({ ...telling({ now }), grammar: grammar('REGEX', 'a|z') })), byteIds('a'));
});

t.test('a ban allows nothing beyond the vocabulary', async (t) => {
  const start = await loadPlugins([told('now')], tinyCheckpoint(), 45);
  const [[ban]] = await start(new v1.Submission({ ...telling({ now: { ban: [0] } }), sequences: [{}] }));
  t.same([...ban.next([]).mask], [2 ** 32 - 2, 2 ** 13 - 1]);
});

t.test('a plug-in gets the prompt and typed arguments, and may refuse them', async (t) => {
  const values = {
    text: { text: '' },
    zero: { number: 0 },
    list: { list: { items: [{ flag: false }, { number: 1.5 }] } },
  };
  const reasoning = { open: '<think>', close: '</think>' };
  const seen = JSON.stringify({
    reasoning,
    promptIds: [10, 11, 12],
    arguments: { text: '', zero: 0, list: [false, 1.5] },
  });
  await t.rejects(rig.prepare({ logitsProcessors: ['echo'], arguments: values }), {
    message: seen,
    param: 'vllm_xargs',
  });
  await t.rejects(rig.prepare({ logitsProcessors: ['other'] }), { message: '"other"', param: 'logits_processors' });
});

t.test('an exception or a bad result fails that sequence', async (t) => {
  for (const name of ['now', 'later']) {
    await t.rejects(first({ logitsProcessors: [name] }), new RegExp(`"${name}" failed: .*JSON`));
    await t.rejects(first(telling({ [name]: { allow: [rig.vocabSize] } })), /is not a token ID/);
    await t.rejects(first(telling({ [name]: { bias: [[1, 1e39]] } })), /not finite/);
  }
  await t.rejects(first({ logitsProcessors: ['later', 'now'] }), /failed/);
});

t.test("a plug-in cannot change the sequence's own tokens", async (t) => {
  const careless = pluginFile('careless', 'export default () => () => (ids) => ({ ban: ids.reverse() })');
  const { prepare } = await constraintsRig(t, { logitsProcessors: [careless] });
  const output = [5, 6];
  (await prepare({ logitsProcessors: ['careless'] }))[0].next(output);
  t.same(output, [5, 6]);
});

t.test('a module that is no plug-in stops the start', async (t) => {
  const start = (...logitsProcessors) => constraintsRig(t, { logitsProcessors });
  await t.rejects(start('missing.js'), /Cannot load the logits processor missing.js/);
  await t.rejects(start(pluginFile('empty', '')), /default export/);
  await t.rejects(start(told('twin'), told('twin')), /Two logits processors have the name "twin"/);
});

for (const markers of [true, false]) {
  t.test(`the thinking budget, with markers of ${markers ? 'one token' : 'several tokens'}`, async (t) => {
    const { prepare, idOf, allowed, eos } = await constraintsRig(t, {
      tokenizer: { markers },
      logitsProcessors: ['thinking-budget'],
    });
    const open = markers ? [idOf('<think>')] : byteIds('<think>');
    const close = markers ? [idOf('</think>')] : [...byteIds('</'), idOf('th'), idOf('in'), ...byteIds('k>')];
    const turn = idOf('<|im_start|>');
    /** The tokens that are forced after an output. */
    async function forced(budget, promptIds, output) {
      const plugin = { logitsProcessors: ['thinking-budget'], arguments: { thinking_budget: { number: budget } } };
      const byPlugin = await onlyTokens({ promptIds, ...plugin }, output);
      t.same(await onlyTokens({ promptIds, sampling: { thinkingBudget: budget } }, output), byPlugin);
      return byPlugin;
    }

    /** A fresh constraint meets the whole output at once, as after a failover. */
    async function onlyTokens(fields, output) {
      const [constraint] = await prepare(fields);
      const ids = [...output];
      const next = async () => (ids.at(-1) === eos ? [] : allowed(await constraint.next(ids)));
      for (let choices = await next(); choices.length === 1; choices = await next()) ids.push(...choices);
      constraint.dispose();
      return ids.slice(output.length);
    }

    t.same(await forced(3, [turn], [...open, ...byteIds('ab')]), []);
    t.same(await forced(3, [turn], [...open, ...byteIds('abc')]), close);
    t.same(await forced(3, [turn, ...open, ...byteIds('\n')], byteIds('abc')), close, 'opened by the prompt');
    t.same(await forced(0, [turn, ...open], []), close);
    t.same(await forced(3, [turn], [...open, ...byteIds('a</thin')]), byteIds('k>'), 'a close that has begun');
    t.same(await forced(3, [turn], [...open, ...byteIds('</think>abcd')]), [], 'closed by the model');
    t.same(await forced(3, [turn, ...open, turn], byteIds('abcd')), [], 'mentioned in an earlier turn');
    t.same(await forced(1, [turn], [...byteIds('a '), ...open, ...byteIds('bc')]), [], 'mentioned in the answer');
    t.same(await forced(1, [turn, ...open], [...close, ...open, ...byteIds('bc')]), [], 'or after the reasoning');

    const sampling = { thinkingBudget: 2 };
    const afterTokenIds = markers ? close : byteIds('</think>');
    t.same(
      await onlyTokens(
        { promptIds: [turn, ...open], sampling, grammar: grammar('REGEX', '7', { afterTokenIds }) },
        [70, 71],
      ),
      [...afterTokenIds, ...byteIds('7'), eos],
      'the close is the one that a grammar waits for',
    );
    const span = { type: 'tag', begin: '<think>', content: { type: 'any_text' }, end: '</think>' };
    const format = { type: 'sequence', elements: [span, { type: 'const_string', value: '7' }] };
    const tagged = {
      promptIds: [turn],
      sampling,
      grammar: grammar('STRUCTURAL_TAG', { type: 'structural_tag', format }),
    };
    t.same(await onlyTokens(tagged, [...open, 70, 71]), [...close, ...byteIds('7'), eos], 'inside a grammar');
    const digits = { promptIds: [turn, ...open], sampling, grammar: grammar('REGEX', '\\d+') };
    t.same(await onlyTokens(digits, byteIds('123')), [], 'a grammar that has no room for the close goes on');
    await t.rejects(forced(-1, [turn], []), /thinking_budget must be an integer/);
  });
}
