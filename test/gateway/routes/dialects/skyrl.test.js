import t from 'tap';
import { CHAT, user } from '../../../support/http-client.js';
import { scriptedGateway } from '../../../support/scripted-gateway.js';

const RENDER = `${CHAT}/render`;
const { ok, call, lastSubmission } = await scriptedGateway(t, {
  checkpoint: { generationConfig: { temperature: 0.5, top_k: 9 } },
});
const messages = [user('Name a fruit.')];

t.test('a rendered chat asks of the worker what the chat itself does', async (t) => {
  const settings = {
    seed: 7,
    top_p: 0.9,
    logit_bias: { 5: 2 },
    logprobs: true,
    top_logprobs: 2,
    cache_salt: 's',
    n: 2,
  };
  const asked = () => {
    const { promptIds, sampling, cacheSalt, sequences } = lastSubmission();
    return { promptIds, sampling, cacheSalt, choices: sequences.length };
  };
  await ok(CHAT, { messages, ...settings, return_token_ids: true });
  const direct = asked();
  t.match(direct.sampling, { temperature: 1, topK: 0 }, 'as a rollout');
  await ok('/inference/v1/generate', await ok(RENDER, { messages, ...settings }));
  t.strictSame(asked(), direct);
});

t.test('rendering fixes no seed, and drops no constraint', async (t) => {
  t.equal((await ok(RENDER, { messages })).sampling_params.seed, undefined);
  t.equal((await call(RENDER, { messages, response_format: { type: 'json_object' } })).status, 400);
});

t.test("finishing an episode leaves a session's record alone", async (t) => {
  await ok(`/sessions/one${CHAT}`, { messages });
  await ok('/finish_session?session_id=one', '');
  t.equal((await ok('/sessions/one/trajectories')).trajectories.length, 1);
});
