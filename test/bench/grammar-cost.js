/** What a grammar costs to compile and for each mask, what it costs a small grammar beside it, and memory. */
import { setTimeout as sleep } from 'node:timers/promises';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { grammar, openConstraints } from '../support/grammar-walks.js';
import { callText, fourFields, manyTools } from '../support/many-tools.js';

const SENTENCE = 'The cat sat on a mat, and said good morning to one more dog in that city.';
const REPLY = JSON.stringify({ name: SENTENCE, age: 41, tags: ['tabby', 'indoor'] });

function record(name) {
  const properties = { name, age: { type: 'integer', minimum: 0, maximum: 120 }, tags: { items: { type: 'string' } } };
  return grammar('JSON_SCHEMA', { type: 'object', properties, required: Object.keys(properties) });
}

const tools = (count, parser) => [manyTools(count, parser), callText(count - 1, parser)];

const CASES = {
  'an object with a string, a bounded integer and a list': [record({ type: 'string' }), REPLY],
  'the same with maxLength 500': [record({ type: 'string', maxLength: 500 }), REPLY],
  'an enum of 3,000 strings': [
    grammar('JSON_SCHEMA', { enum: Array.from({ length: 3000 }, (_, index) => `item number ${index}`) }),
    '"item number 1234"',
  ],
  '100 tools': tools(100, 'hermes'),
  '200 tools': tools(200, 'hermes'),
  '512 tools': tools(512, 'hermes'),
  '512 tools, llama3_json': tools(512, 'llama3_json'),
  'an ambiguous regular expression': [grammar('REGEX', String.raw`(\w+[ ,.]*)+`), SENTENCE],
  'the same with a bound, which has too many states': [
    grammar('REGEX', String.raw`(\w+[ ,.]*){1,30}`),
    'The cat sat on a mat',
  ],
};

let schemas = 0;
const newSchema = () => grammar('JSON_SCHEMA', fourFields(schemas++));

/** The result of `task`, with the milliseconds that it took on the clock and on all of the process's threads. */
async function timed(task) {
  const [start, before] = [performance.now(), process.cpuUsage()];
  const result = await task();
  const { user, system } = process.cpuUsage(before);
  return { result, ms: performance.now() - start, cpuMs: (user + system) / 1000 };
}

async function open(folder) {
  const { tokenizer, prepare, close } = await openConstraints(folder);
  const start = async (source) => (await prepare({ grammar: source }))[0];
  // The first two grammars start the threads that stay, and the rest warm them up.
  for (let count = 0; count < 6; count++) (await start(newSchema())).dispose();
  const encode = async (text) => (await tokenizer.encode(text, null, { addSpecialTokens: false })).getIds();
  return { start, encode, close };
}

async function follow(constraint, ids) {
  for (const position of ids.keys()) await constraint.next(ids.slice(0, position));
  constraint.dispose();
}

async function alone({ start, encode }, [source, text]) {
  const ids = await encode(text);
  const compile = await timed(() => start(source));
  const masks = await timed(() => follow(compile.result, ids));
  return { 'Compile, CPU ms': compile.cpuMs, 'Mask per token, CPU ms': masks.cpuMs / ids.length };
}

/** While the case compiles and runs, one client asks for a mask every 20 ms and another for a new schema every 200. */
async function bystanders({ start, encode }, [source, text]) {
  const running = await start(grammar('JSON_SCHEMA', { type: 'string' }));
  const [ids, quote] = [await encode(text), await encode('"')];
  let done = false;
  const longest = async (pauseMs, task) => {
    let most = 0;
    do {
      most = Math.max(most, (await timed(task)).ms);
      await sleep(pauseMs);
    } while (!done);
    return most;
  };
  const heavy = async () => {
    await follow(await start(source), ids);
    done = true;
  };
  const [, mask, compile] = await Promise.all([
    heavy(),
    longest(20, () => running.next(quote)),
    longest(200, async () => (await start(newSchema())).dispose()),
  ]);
  return { "A bystander's longest mask, ms": mask, "A bystander's longest compile, ms": compile };
}

/** Run first, since a process keeps some of the memory that its threads have freed. */
async function memory(folder, results) {
  const resident = () => process.memoryUsage.rss() / 2 ** 20;
  const { start, close } = await open(folder);
  const before = resident();
  let done = 0;
  for (const count of [320, 1000]) {
    for (; done < count; done++) (await start(newSchema())).dispose();
    results.add(`${count} small schemas`, 'tokenwire', { 'Growth of resident memory, MiB': resident() - before });
  }
  await close();
}

export async function grammarCost({ model, rounds }, results) {
  const folder = await resolveModel(model);
  await memory(folder, results);
  for (let round = 0; round < rounds; round++) {
    for (const [name, sample] of Object.entries(CASES)) {
      for (const measure of [alone, bystanders]) {
        const constraints = await open(folder);
        results.add(name, 'tokenwire', await measure(constraints, sample));
        await constraints.close();
      }
    }
  }
}
