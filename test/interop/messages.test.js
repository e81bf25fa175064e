// Anthropic's Python SDK, its stream helper and its tool runner.
import t from 'tap';
import { assistant, MESSAGE_TOOLS, resultsOf } from '../support/anthropic.js';
import { idsThrough, user } from '../support/http-client.js';
import { byteIds, EOS, saying, scriptedGateway } from '../support/scripted-gateway.js';
import { HERMES_TEMPLATE, hermesCall } from '../support/templates.js';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { pythonModule } from './python.js';
import { serve } from './server.js';

const sdk = pythonModule(t, 'anthropic_sdk', 'anthropic');
const common = { model: 'default', max_tokens: 200, messages: [user('Hi')] };

t.test('a scripted model', async (t) => {
  const gateway = await scriptedGateway(t, { chatTemplate: HERMES_TEMPLATE, describe: { maxModelLen: 2048 } });
  const { url } = gateway;
  const texts = [`<think>é</think>So:\n${hermesCall('weather', '{"city":"Oslo"}')}`, 'It rains.'];
  const outputs = texts.map((text) => [...byteIds(text), EOS]);
  gateway.say(outputs[0]);
  const inputTokens = await sdk('count', { url, model: 'default', messages: common.messages, tools: MESSAGE_TOOLS });
  for (const reply of await sdk('message', { url, ...common, tools: MESSAGE_TOOLS })) {
    t.hasStrict(reply, {
      content: [{ thinking: 'é' }, { text: 'So:' }, { name: 'weather', input: { city: 'Oslo' } }],
      stop_reason: 'tool_use',
      usage: { input_tokens: inputTokens, output_tokens: outputs[0].length },
    });
    t.strictSame(idsThrough(reply), [...gateway.lastSubmission().promptIds, ...outputs[0]]);
  }

  for (const stream of [false, true]) {
    const queue = [...outputs];
    gateway.play((call) => saying(queue.shift())(call));
    const session = `/sessions/run-${stream}`;
    const run = await sdk('run_tools', { url: url + session, ...common, stream });
    t.strictSame(run, { cities: ['Oslo'], text: 'It rains.' });
    const { trajectories } = await gateway.ok(`${session}/trajectories`);
    t.strictSame(
      trajectories.map(({ token_ids, loss_mask }) => token_ids.filter((_, position) => loss_mask[position])),
      [outputs.flat()],
    );
  }

  t.hasStrict(await sdk('refusal', { url, ...common, model: 'other' }), {
    exception: 'NotFoundError',
    body: { type: 'error', error: { type: 'not_found_error' } },
  });
});

t.test('a real worker, under the tool template', async (t) => {
  const model = tinyCheckpoint({ config: { max_position_embeddings: 2048 } });
  const server = await serve(t, model, '--chat-template', 'tools');
  const url = `${server.url}/sessions/real`;
  const request = { url, ...common, tools: MESSAGE_TOOLS, extra: { seed: 1 } };
  const [reply, streamed] = await sdk('message', { ...request, tool_choice: { type: 'tool', name: 'weather' } });
  t.match(reply, { stop_reason: 'tool_use', content: [{ name: 'weather', input: { city: /^(Oslo|Lima)$/ } }] });
  t.strictSame(idsThrough(streamed), idsThrough(reply));

  const messages = [user('Hi'), assistant(reply.content), resultsOf(reply)];
  const [next] = await sdk('message', { ...request, messages, max_tokens: 4 });
  t.strictSame(next.sglext.prompt_token_ids.slice(0, idsThrough(reply).length), idsThrough(reply));
  t.match(await sdk('parse', { url, ...common, extra_body: { seed: 1 } }), /^(apple|pear)$/);
});
