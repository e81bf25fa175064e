/** Drives constraints without a model. The tiny tokenizers give byte b the ID 3 + b. */
import { Ajv2020 } from 'ajv/dist/2020.js';
import addFormats from 'ajv-formats';
import { Tokenizer } from 'tokenizers';
import { v1 } from '#proto/contract.js';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { createConstraints } from '#worker/model/constraints/constraints.js';
import { tinyCheckpoint } from './tiny-checkpoint.js';
import { submission } from './worker-client.js';

export const byteIds = (text) => [...Buffer.from(text)].map((byte) => 3 + byte);
export const allows = ({ mask }, id) => !mask || ((mask[id >> 5] >>> (id % 32)) & 1) === 1;
export const validator = (schema) => addFormats(new Ajv2020({ strict: false, strictNumbers: true })).compile(schema);

/** A Grammar message. A source that is not a string is sent as JSON. */
export function grammar(kind, source, fields) {
  const text = typeof source === 'string' ? source : JSON.stringify(source);
  return { kind: v1.GrammarKind[`GRAMMAR_KIND_${kind}`], source: text, ...fields };
}

/** The constraints of the model in `folder`. `prepare` takes the fields of a submission. */
export async function openConstraints(folder, options) {
  const { vocabSize, eosTokenIds } = await readModelFacts(folder);
  const [eos] = eosTokenIds;
  const tokenizer = Tokenizer.fromFile(`${folder}/tokenizer.json`);
  const constraints = await createConstraints({ folder, vocabSize, logitsProcessors: [], ...options });
  const prepare = (fields) => {
    const plain = submission({ ...fields, sampling: { stopTokenIds: [eos], ...fields.sampling } });
    return constraints.prepare(v1.Submission.decode(v1.Submission.encode(plain).finish()));
  };
  return { vocabSize, eos, tokenizer, prepare, close: () => constraints.close() };
}

export async function constraintsRig(t, { tokenizer: style, ...options } = {}) {
  const folder = tinyCheckpoint({ tokenizer: style });
  const { vocabSize, eos, tokenizer, prepare, close } = await openConstraints(folder, options);
  t.teardown(close);

  const allowed = (restriction) =>
    Array.from({ length: vocabSize }, (_, id) => id).filter((id) => allows(restriction, id));

  /** Whether the grammar lets an output be exactly this text. */
  async function accepts(source, text) {
    const [constraint] = await prepare({ grammar: source });
    const ids = [...byteIds(text), eos];
    let position = 0;
    while (position < ids.length && allows(await constraint.next(ids.slice(0, position)), ids[position])) position++;
    constraint.dispose();
    return position === ids.length;
  }

  /** A random output that the grammar allows, or undefined if it runs long. It leans towards closing what is open. */
  async function walk(source, random) {
    const [constraint] = await prepare({ grammar: source });
    const closers = [...byteIds('"]},'), eos];
    const ids = [];
    while (ids.at(-1) !== eos && ids.length < 600) {
      const all = allowed(await constraint.next(ids));
      const closing = all.filter((id) => closers.includes(id));
      const choices = closing.length > 0 && random() < 0.15 ? closing : all;
      ids.push(choices[Math.floor(random() * choices.length)]);
    }
    constraint.dispose();
    return ids.at(-1) === eos ? tokenizer.decode(ids.slice(0, -1), false) : undefined;
  }

  return { vocabSize, eos, idOf: (token) => tokenizer.tokenToId(token), allowed, prepare, accepts, walk };
}

/** Seeded numbers from 0 up to 1. */
export function randomNumbers(seed) {
  let state = seed;
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return state / 2 ** 32;
  };
}
