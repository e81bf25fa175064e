import Long from 'long';
import t from 'tap';
import { compareFleetStates, v1, workerService } from '#proto/contract.js';

const roundTrip = (request) =>
  workerService.generate.requestDeserialize(workerService.generate.requestSerialize(request));

t.test('zero is told from unset, and seeds keep 64 bits', async (t) => {
  const seed = Long.fromString('-9223372036854775807');
  const { submissions } = roundTrip({ submissions: [{ sampling: { seed, logprobs: 0 } }, { sampling: {} }] });
  t.equal(submissions[0].sampling.seed.toString(), '-9223372036854775807');
  t.equal(submissions[0].sampling.logprobs, 0);
  t.equal(submissions[1].sampling.logprobs, null);
});

t.test('fleet states are ordered by epoch, then nonce', async (t) => {
  const state = (epoch, nonce) => new v1.FleetState({ epoch, nonce });
  t.ok(compareFleetStates(state(2, 'a'), state(1, 'b')) > 0);
  t.ok(compareFleetStates(state(2, 'a'), state(2, 'b')) < 0);
  t.equal(compareFleetStates(state(2, 'a'), state(2, 'a')), 0);
});
