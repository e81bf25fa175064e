// No grammar may hold up a cheaper one, or keep memory for good. These check order and bounds, never elapsed time.
import { once } from 'node:events';
import t from 'tap';
import { FairQueue } from '#worker/model/constraints/grammar/fair-queue.js';
import { Matchers } from '#worker/model/constraints/grammar/matchers.js';
import { byteIds, constraintsRig, grammar } from '../../../support/grammar-walks.js';
import { callText, fourFields, requiredCall } from '../../../support/many-tools.js';

const rig = await constraintsRig(t);
const regex = (source) => grammar('REGEX', source);
const [a, b] = byteIds('ab');

/** Tells whether a promise has settled so far. */
function watch(promise) {
  let settled = false;
  const settle = () => {
    settled = true;
  };
  promise.then(settle, settle);
  return () => settled;
}

t.test('512 tools work, and a small grammar does not wait for them', async (t) => {
  // Both threads for small grammars start first, so that the order does not depend on a start.
  for (const letter of 'ab') await rig.accepts(regex(letter), letter);
  const schemas = Array.from({ length: 512 }, (_, index) => fourFields(index < 448 ? 0 : index));
  const source = requiredCall(schemas, 'hermes');
  const compiling = rig.prepare({ grammar: source });
  const compiled = watch(compiling);
  t.ok(await rig.accepts(regex('ab'), 'ab'));
  t.notOk(compiled(), 'a small grammar went first');
  const [running] = await compiling;
  t.ok(await rig.accepts(source, `${callText(511, 'hermes')}\n${callText(0, 'hermes')}`));
  t.notOk(await rig.accepts(source, callText(511, 'hermes', { query_510: '', limit_510: 1 })), "another tool's fields");
  t.notOk(await rig.accepts(source, callText(512, 'hermes')));
  running.dispose();
});

t.test('a grammar with too many rules is refused by the limit', async (t) => {
  const rules = Array.from({ length: 15_000 }, (_, index) => `r${index} ::= "a"`);
  const source = grammar('EBNF', ['root ::= r0', ...rules].join('\n'));
  await t.rejects(rig.prepare({ grammar: source }), { message: /the limit of 15000 rules/, param: 'grammar' });
});

t.test('tools share rules, but each has its own references', async (t) => {
  const tool = (type) => ({ properties: { x: { $ref: '#/$defs/List' } }, $defs: { List: list, Item: { type } } });
  const list = { type: 'array', items: { $ref: '#/$defs/Item' } };
  const source = requiredCall([tool('integer'), tool('boolean')], 'llama3_json');
  const accepts = (index, item) => rig.accepts(source, callText(index, 'llama3_json', { x: [item] }));
  t.same(
    [await accepts(0, 1), await accepts(0, true), await accepts(1, 1), await accepts(1, true)],
    [true, false, false, true],
  );
});

t.test('other grammars go on beside one with slow masks', async (t) => {
  // A run of letters has a parse for every binary tree, so the work grows with its cube.
  const source = grammar('EBNF', 'root ::= tree "b"\ntree ::= "a" | "a" tree tree | "a" tree');
  const [[endless], [other]] = await Promise.all([source, regex('a*b')].map((each) => rig.prepare({ grammar: each })));
  const mask = endless.next(Array(50_000).fill(a));
  const answered = watch(mask);
  const output = [];
  while (output.length < 200) output.push(rig.allowed(await other.next(output))[0]);
  t.same(rig.allowed(await other.next([...output, b])), [rig.eos]);
  t.ok(await rig.accepts(regex('ba'), 'ba'));
  t.notOk(answered());
  endless.dispose();
  await t.rejects(mask, /has ended|no longer in use/, 'the rest of its work is dropped');
});

t.test('a thread shares its time among grammars, and compiles last', async (t) => {
  const queue = new FairQueue();
  const costs = { 1: 20, 2: 5, 3: 0 };
  for (const id of [3, 1, 1, 1, 2, 2, 2, 2, 2, 2]) queue.add({ grammar: id });
  const order = Array.from({ length: 10 }, () => {
    const { grammar: id } = queue.take((call) => call.grammar === 3);
    queue.charge(id, costs[id]);
    return id;
  });
  t.same(order, [1, 2, 2, 2, 2, 1, 2, 2, 1, 3]);
  t.notOk(queue.isSlow(1));
  queue.charge(1, 290);
  t.ok(queue.isSlow(1));
});

t.test('a small schema takes little memory with a vocabulary of many words', async (t) => {
  const words = Array.from({ length: 20_000 }, (_, index) => Buffer.from(` w${index.toString(36)}`));
  const matchers = new Matchers({ size: words.length, bytes: words, special: new Set() });
  await matchers.start();
  for (let id = 0; id < 16; id++) await matchers.compile(id, grammar('JSON_SCHEMA', fourFields(id)));
  // Two instances start with 16 MiB each. A list of the words at each position of an indent would add 39 MiB.
  t.ok(matchers.heapBytes <= 48 * 2 ** 20, `${matchers.heapBytes} bytes`);
});

t.test('threads above their bound are replaced under a running sequence, and unused ones end', async (t) => {
  const { prepare, accepts, allowed, eos } = await constraintsRig(t, { grammarHeapBytes: 0, grammarTidyMs: 200 });
  const [running] = await prepare({ grammar: regex('a{300}b') });
  const exits = [];
  const record = (worker) => exits.push(once(worker, 'exit'));
  process.on('worker', record);
  // The tidying timer does not keep a process alive.
  const alive = setInterval(() => {}, 1000);
  t.teardown(() => {
    process.off('worker', record);
    clearInterval(alive);
  });

  t.ok(await accepts(regex('b'), 'b'));
  await exits[0];
  const output = Array(300).fill(a);
  t.same(allowed(await running.next(output)), [b], 'the whole output is replayed on the new thread');
  t.same(allowed(await running.next([...output, b])), [eos]);

  const long = grammar('JSON_SCHEMA', { const: 1, description: ' '.repeat(20_000) });
  t.ok(await accepts(long, '1'));
  await exits.at(-1);
  t.ok(await accepts(long, '1'), 'a lane starts again');
});
