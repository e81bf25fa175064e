import t from 'tap';
import { v1 } from '#proto/contract.js';
import { Refusal } from '#worker/ground/refusal.js';
import { ABORTED } from '../../../support/engine-client.js';
import { inProcessEngine } from '../../../support/simulated-engine.js';

const { FINISH_REASON_ABORT, FINISH_REASON_STOP } = v1.FinishReason;
const constrained = { promptIds: [1, 2, 0], grammar: {} };

/** An engine that gives every sequence with a grammar the constraint `next`, once `ready` resolves. */
function engineWith(next, ready) {
  const prepare = ({ grammar, sequences }) => {
    const constraint = { next, dispose: () => client.disposed++ };
    return grammar ? Promise.resolve(ready).then(() => sequences.map(() => constraint)) : undefined;
  };
  const client = Object.assign(inProcessEngine({ prepare }), { disposed: 0 });
  return client;
}

for (const [kind, answer] of Object.entries({ 'at once': (value) => value, later: async (value) => value })) {
  t.test(`a constraint that answers ${kind} restricts each token and can end the sequence`, async (t) => {
    const client = engineWith(({ length }) => answer({ bias: new Map([[length, 1]]), complete: length === 4 }));
    const record = await client.generate({ ...constrained, outputIds: [1] });
    t.match(record, { finishReason: FINISH_REASON_STOP, tokenIds: { length: 4 } });
    const biased = client.runner.runs.flatMap(([{ row }]) => [...(row?.restriction.bias.keys() ?? [])]);
    t.same(biased, [1, 2, 3]);
    t.equal(client.disposed, 1);
  });
}

t.test('a sequence whose constraint is slow sits steps out, and gets the same tokens', async (t) => {
  let release;
  const slow = new Promise((resolve) => {
    release = resolve;
  });
  const client = engineWith(({ length }) => (length === 2 ? slow : {}));
  const waiting = client.submit(constrained);
  await client.until(() => waiting.tokenIds.length === 2);
  const free = await client.generate({ promptIds: constrained.promptIds });
  t.equal(waiting.tokenIds.length, 2);
  release({});
  t.same((await waiting.done).logprobs, free.logprobs);
});

t.test('a constraint that throws or rejects fails its own sequence only', async (t) => {
  const thrown = () => {
    throw new Error('broken');
  };
  for (const fail of [thrown, async () => thrown()]) {
    const client = engineWith(({ length }) => (length === 3 ? fail() : {}));
    const [failed, other] = await Promise.all([client.generate(constrained), client.generate({ promptIds: [1] })]);
    t.match(failed, { tokenIds: { length: 3 }, error: { code: v1.ErrorCode.ERROR_CODE_INTERNAL, message: 'broken' } });
    t.equal(other.tokenIds.length, 16);
  }
});

t.test('a submission is accepted only once its constraints are ready', async (t) => {
  const refused = await engineWith(null, Promise.reject(new Refusal('Bad schema.', 'grammar'))).generate(constrained);
  t.match(refused, { accepted: undefined, error: { code: v1.ErrorCode.ERROR_CODE_INVALID, param: 'grammar' } });

  const client = engineWith(() => ({}));
  const [cancelled, aborted, kept] = client.submit({ ...constrained, choices: 3 });
  client.target.cancel([cancelled.attempt]);
  client.target.end([aborted.attempt], ABORTED);
  await kept.done;
  t.match([cancelled, aborted], [{ accepted: undefined }, { finishReason: FINISH_REASON_ABORT }]);
  t.equal(client.disposed, 3);
});
