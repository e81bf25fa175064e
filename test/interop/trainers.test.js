// Unmodified RL clients get complete token traces, and a trainer can close the loop.
import t from 'tap';
import { freePort, until } from '../support/processes.js';
import { pythonModule, startPython } from './python.js';
import { SMOLLM2 as model, sameLogprobs, serve } from './server.js';

const { url, client } = await serve(t, model);
const messages = [{ role: 'user', content: 'Name a fruit.' }];
const sampling = { seed: 5, temperature: 1, max_tokens: 24 };

// models.test.js holds this route to transformers, so a client's trace is complete if it has the same content.
const direct = await client.chat.completions.create({ messages, ...sampling, logprobs: true, return_token_ids: true });
const [choice] = direct.choices;
const logprobs = choice.logprobs.content.map((entry) => entry.logprob);

t.test("verifiers' training client", async (t) => {
  const verifiers = pythonModule(t, 'verifiers_client', 'verifiers');
  const turn = await verifiers('turn', { url, model, messages, sampling });
  t.strictSame(turn.prompt_ids, direct.prompt_token_ids, 'prompt IDs');
  t.strictSame(turn.completion_ids, choice.token_ids, 'output IDs');
  sameLogprobs(t, turn.logprobs, logprobs, 'logprobs');
  t.equal(turn.content, choice.message.content);
  t.equal(turn.finish_reason, choice.finish_reason);
});

t.test('rllm-model-gateway', async (t) => {
  const port = await freePort();
  const baseURL = `http://127.0.0.1:${port}`;
  const flags = ['--host', '127.0.0.1', '--port', port, '--store', 'memory', '--worker', `${url}/v1`];
  startPython(t, ['-m', 'rllm_model_gateway', ...flags]);
  await until(async () => (await fetch(`${baseURL}/health`)).ok);

  for (const stream of [false, true]) {
    const session = `${baseURL}/sessions/${stream ? 'streamed' : 'whole'}`;
    const agent = client.withOptions({ baseURL: `${session}/v1` });
    await (await agent.chat.completions.create({ model, messages, ...sampling, stream }).asResponse()).text();
    const trace = await until(async () => (await (await fetch(`${session}/traces`)).json())[0]);
    t.strictSame(trace.prompt_token_ids, direct.prompt_token_ids, 'prompt IDs');
    t.strictSame(trace.completion_token_ids, choice.token_ids, 'output IDs');
    sameLogprobs(t, trace.logprobs, logprobs, 'logprobs');
    t.equal(trace.response_message.content, choice.message.content);
  }
});
