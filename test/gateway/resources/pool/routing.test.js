import fc from 'fast-check';
import t from 'tap';
import { Router, routingKeys } from '#gateway/resources/pool/routing.js';

const [START, END, NEWLINE, SYSTEM, USER, ASSISTANT] = [1, 2, 3, 4, 5, 6];
const turn = (role, ...text) => [START, role, NEWLINE, ...text, END, NEWLINE];
const chat = (...turns) => [...turns.flat(), START, ASSISTANT, NEWLINE];
const system = turn(SYSTEM, ...new Array(2000).fill(9));

const pool = (names = ['a', 'b', 'c'], slots = 32) =>
  names.map((instance) => ({ status: { instance, slots }, connection: { load: 0 } }));
const route = (workers, ids, affinity, router = new Router()) =>
  router.choose(workers, routingKeys(ids, [END], affinity));
const home = (ids, affinity) => route(pool(), ids, affinity).status.instance;
const check = (t, ...args) => t.doesNotThrow(() => fc.assert(fc.property(...args), { seed: 1 }));
const text = fc.array(fc.integer({ min: 10, max: 50_000 }), { minLength: 1 });

t.test('gateways agree, and a worker that leaves moves only its own prompts', async (t) => {
  check(t, text, (ids) => route(pool(['c', 'a', 'b']), ids).status.instance === home(ids));
  check(t, text, (ids) => home(ids) === 'c' || route(pool(['a', 'b']), ids).status.instance === home(ids));
});

t.test('conversations with one system prompt spread evenly', async (t) => {
  const counts = { a: 0, b: 0, c: 0 };
  for (let id = 10; id < 910; id++) counts[home(chat(system, turn(USER, id)))]++;
  // 300 each, with a standard deviation of 14.
  for (const count of Object.values(counts)) t.ok(Math.abs(count - 300) < 50, `${count}`);
});

t.test('a conversation stays on its worker', async (t) => {
  check(t, fc.boolean(), text, text, text, (withSystem, question, answer, next) => {
    const opening = [withSystem ? system : [], turn(USER, ...question)];
    const later = chat(...opening, turn(ASSISTANT, ...answer), turn(USER, ...next));
    const resumed = [...chat(...opening), ...answer];
    return [later, resumed].every((ids) => home(ids) === home(chat(...opening)));
  });
});

t.test('an affinity hint outranks the prompt', async (t) => {
  check(t, text, text, fc.string({ minLength: 1 }), (first, second, hint) => home(first, hint) === home(second, hint));
  t.equal(new Set(['a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i'].map((hint) => home([7], hint))).size, 3);
});

t.test('one popular opening yields to load, and its groups stay together', async (t) => {
  const [workers, router] = [pool(), new Router()];
  for (let id = 10; id < 110; id++) {
    const fewShot = chat(system, turn(USER, 7), turn(ASSISTANT, 8), turn(USER, id));
    const chosen = new Set();
    for (let sample = 0; sample < 8; sample++) {
      const worker = route(workers, fewShot, undefined, router);
      worker.connection.load++;
      chosen.add(worker);
    }
    if (chosen.size > 1) t.fail(`group ${id} was split`);
  }
  const loads = workers.map(({ connection }) => connection.load);
  t.ok(Math.max(...loads) <= 1.5 * Math.min(...loads) + 40, `${loads}`);
});

t.test('one prompt sent without end fills every worker, by its size', async (t) => {
  const [workers, router] = [[...pool(['a'], 8), ...pool(['b'], 64)], new Router()];
  for (let sample = 0; sample < 2000; sample++) route(workers, [7], undefined, router).connection.load++;
  const [small, large] = workers.map(({ connection }) => connection.load);
  t.ok(large / small > 4 && large / small < 16, `${small} and ${large}`);
});
