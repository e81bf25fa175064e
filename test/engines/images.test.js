// SmolVLM on a real vLLM, against transformers in float32.
import { cpSync, readFileSync, writeFileSync } from 'node:fs';
import { delimiter, join, resolve } from 'node:path';
import t from 'tap';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { environmentFolder, pythonModule, TRL_FOLDER } from '../interop/python.js';
import { CHAT, httpClient, idsThrough, user } from '../support/http-client.js';
import { startServe } from '../support/processes.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { imageOf, picture } from '../support/vision-model.js';
import { largestGap } from './setup.js';
import { vllmVariables } from './vllm.js';

const TOLERANCE = 5e-4;
const IMAGE_TOKEN = 49190;

// The published size makes up to 17 tiles of an image, each of which takes a core seconds. This makes 3 of a wide one.
const model = temporaryFolder();
cpSync(await resolveModel('HuggingFaceTB/SmolVLM-256M-Instruct'), model, { recursive: true, dereference: true });
const settings = join(model, 'preprocessor_config.json');
writeFileSync(settings, JSON.stringify({ ...JSON.parse(readFileSync(settings)), size: { longest_edge: 1024 } }));

const root = temporaryFolder();
const flags = '--engine vllm --device cpu --dtype float32 --enforce-eager --max-model-len 1024 --skip-mm-profiling';
const server = await startServe([model, ...flags.split(' '), '--weights-root', root], {
  env: vllmVariables({ threads: 1 }),
});
t.teardown(async () => {
  await server.stop('SIGTERM');
  if (!t.passing()) console.error(server.output().slice(-20_000));
});
const { ok, call } = httpClient(server.url);
process.env.PYTHONPATH = [environmentFolder('vision'), TRL_FOLDER, resolve('test/engines')].join(delimiter);
const trainer = pythonModule(t, 'vision_trainer');
await trainer('connect', { url: server.url, weights_root: root, model });

const red = await picture(96, 40);
const blue = await picture(96, 40, 'blue');
const turned = await picture(96, 40, 'green', { format: 'jpeg', orientation: 6 });
const question = { type: 'text', text: 'What colour is this?' };
const chat = (session, messages, fields) =>
  ok(`/sessions/${session}${CHAT}`, { messages, max_tokens: 12, seed: 1, return_token_ids: true, ...fields });

async function agrees(t, prefix) {
  const { rollout, trainer: own } = await trainer('logprobs', { prefix });
  const gap = largestGap(rollout, own);
  t.ok(gap < TOLERANCE, `${rollout.length} logprobs are those of transformers (largest gap ${gap})`);
  return rollout;
}

t.test('an episode of two turns', async (t) => {
  const messages = [user([red.part, question])];
  const first = await chat('episode', messages);
  const processed = await trainer('prompt_ids', { messages: [user([{ type: 'image', url: red.url }, question])] });
  t.same(first.sglext.prompt_token_ids, processed);
  messages.push(first.choices[0].message, user([{ type: 'text', text: 'And this?' }, turned.part]));
  const second = await chat('episode', messages, { temperature: 0.7 });
  t.same(second.sglext.prompt_token_ids.slice(0, idsThrough(first).length), idsThrough(first));
  t.comment([first, second].map(({ choices }) => choices[0].message.content));
  await agrees(t, 'episode');
});

t.test('an image of the same size shares no prefix', async (t) => {
  await chat('other', [user([blue.part, question])]);
  await agrees(t, 'other');
});

t.test('an image token in the output is read as a token', async (t) => {
  const fields = { forced_token_ids: [IMAGE_TOKEN], logprobs_mode: 'raw', max_tokens: 2 };
  const { sglext } = await chat('stray', [user([red.part, question])], fields);
  t.match(sglext.completion_token_ids, [[IMAGE_TOKEN, Number]]);
});

t.test('an image that ends early is a 400', async (t) => {
  const { status, text } = await call(CHAT, { messages: [user([imageOf(red.bytes.subarray(0, -40)).part])] });
  t.equal(status, 400, text);
});

t.test('after an update, an image that the engine has seen is read by the new weights', async (t) => {
  await trainer('push_other_vision', { version: '1' });
  await chat('updated', [user([red.part, question])]);
  await agrees(t, 'updated');
});

t.test("TRL's GRPOTrainer is on policy with an image", async (t) => {
  const gap = await trainer('grpo_step', {});
  t.ok(gap < TOLERANCE, `its largest gap to the sampler's logprobs is ${gap}`);
});
