/** What a grammar costs to compile, and what each of its masks costs along an output that it allows. */
import { resolveModel } from '#worker/hub/resolve-model.js';
import { grammar, openConstraints } from '../support/grammar-walks.js';

const SENTENCE = 'The cat sat on a mat, and said good morning to one more dog in that city.';
const REPLY = JSON.stringify({ name: SENTENCE, age: 41, tags: ['tabby', 'indoor'] });

function record(name) {
  const properties = { name, age: { type: 'integer', minimum: 0, maximum: 120 }, tags: { items: { type: 'string' } } };
  return grammar('JSON_SCHEMA', { type: 'object', properties, required: Object.keys(properties) });
}

const CASES = {
  'an object with a string, a bounded integer and a list': [record({ type: 'string' }), REPLY],
  'the same with maxLength 500': [record({ type: 'string', maxLength: 500 }), REPLY],
  'an enum of 3,000 strings': [
    grammar('JSON_SCHEMA', { enum: Array.from({ length: 3000 }, (_, index) => `item number ${index}`) }),
    '"item number 1234"',
  ],
  'an ambiguous regular expression': [grammar('REGEX', String.raw`(\w+[ ,.]*)+`), SENTENCE],
};

export async function grammarCost({ model, rounds }, results) {
  const folder = await resolveModel(model);
  for (let round = 0; round < rounds; round++) {
    const { tokenizer, prepare, close } = await openConstraints(folder);
    // Each of the first two grammars starts a thread.
    for (const letter of 'ab') (await prepare({ grammar: grammar('REGEX', letter) }))[0].dispose();
    for (const [name, [source, text]] of Object.entries(CASES)) {
      const ids = (await tokenizer.encode(text, null, { addSpecialTokens: false })).getIds();
      const start = performance.now();
      const [constraint] = await prepare({ grammar: source });
      const compiled = performance.now();
      for (const position of ids.keys()) await constraint.next(ids.slice(0, position));
      const perToken = (performance.now() - compiled) / ids.length;
      // The other thread would compile a grammar that is still in use along with the next.
      constraint.dispose();
      results.add(name, 'tokenwire', { 'Compile, ms': compiled - start, 'Mask per token, ms': perToken });
    }
    await close();
  }
}
