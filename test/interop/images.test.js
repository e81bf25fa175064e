// Prompts with images against transformers' processors, on generated folders with the families' real chat templates.
import { copyFileSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import t from 'tap';
import { readTextFiles } from '#worker/ground/hub/model-files.js';
import { CHAT, user } from '../support/http-client.js';
import { scriptedGateway } from '../support/scripted-gateway.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';
import { picture, VISION_CONFIG, visionModel } from '../support/vision-model.js';
import { environmentFolder, pythonModule, templateFile } from './python.js';

process.env.PYTHONPATH = environmentFolder('vision');
const python = pythonModule(t, 'reference_processor');

const range = (length) => Array.from({ length }, (_, at) => at + 1);
const processorFiles = (name, own, processor) => ({
  'preprocessor_config.json': { processor_class: `${name}Processor`, ...own },
  ...(processor && { 'processor_config.json': { processor_class: `${name}Processor`, ...processor } }),
});
const qwen = (modelType, name, template, own) => ({
  modelType,
  template,
  files: processorFiles(name, { image_processor_type: 'Qwen2VLImageProcessor', ...own }),
});
const qwen3 = { patch_size: 16, size: { shortest_edge: 64 * 64, longest_edge: 320 * 320 } };
const idefics = (modelType, name, template, own, tokens = []) => ({
  modelType,
  template,
  tokens: ['<fake_token_around_image>', '<image>', '<end_of_utterance>', ...tokens],
  files: processorFiles(
    name,
    {
      image_processor_type: `${name}ImageProcessor`,
      size: { longest_edge: 128 },
      max_image_size: { longest_edge: 32 },
      ...own,
    },
    { image_seq_len: 4 },
  ),
});
const tiles = ['<global-img>', ...range(4).flatMap((row) => range(4).map((column) => `<row_${row}_col_${column}>`))];
const gemmaTokens = { boi_token: '<start_of_image>', eoi_token: '<end_of_image>', image_token: '<image_soft_token>' };

const FAMILIES = {
  'Qwen2-VL': qwen('qwen2_vl', 'Qwen2VL', 'qwen2_5_vl', { min_pixels: 3136, max_pixels: 50_000 }),
  'Qwen2.5-VL': qwen('qwen2_5_vl', 'Qwen2_5_VL', 'qwen2_5_vl'),
  'Qwen3-VL': qwen('qwen3_vl', 'Qwen3VL', 'qwen3_vl', qwen3),
  'Qwen3.5': qwen('qwen3_5', 'Qwen3VL', 'qwen3_5_think', qwen3),
  // Its tokenizer has no tokens for the tiles' names.
  Idefics3: idefics('idefics3', 'Idefics3', 'idefics3'),
  'Idefics3 without tiles': idefics('idefics3', 'Idefics3', 'smolvlm', { do_image_splitting: false }, tiles),
  SmolVLM2: idefics('smolvlm', 'SmolVLM', 'smolvlm_v2', {}, tiles),
  'Gemma 3': {
    modelType: 'gemma3',
    template: 'gemma3',
    tokens: ['<start_of_turn>', '<end_of_turn>', ...Object.values(gemmaTokens)],
    plainTokens: range(31).map((length) => '\n'.repeat(length)),
    tokenizer: { style: 'sentencepiece', addBos: false },
    files: {
      ...processorFiles(
        'Gemma3',
        { image_processor_type: 'Gemma3ImageProcessor', size: { width: 16, height: 16 } },
        { image_seq_length: 9 },
      ),
      'tokenizer_config.json': { extra_special_tokens: gemmaTokens },
    },
  },
};

// Halves of a square's side, which Python rounds to even, sizes below the least, and a rotation by EXIF.
const side = fc.oneof(
  fc.integer({ min: 5, max: 400 }),
  fc.integer({ min: 1, max: 14 }).chain((n) => fc.constantFrom(14 * n, 16 * n)),
);
const images = await Promise.all([
  picture(120, 50, 'blue', { format: 'jpeg', orientation: 6 }),
  ...fc.sample(fc.tuple(side, side), { numRuns: 24, seed: 1 }).map(([width, height]) => picture(width, height)),
]);
const [turned, second, third] = images;
const assistant = (text) => ({ role: 'assistant', content: [text] });
const CONVERSATIONS = [
  ...images.map((image) => [user([image, 'What is it?'])]),
  [{ role: 'system', content: ['Be good.'] }, user([turned, second, 'or\n', third])],
  [user(['No image']), assistant('Good'), user(['Hello', second, 'and', 'more']), assistant('A cat'), user([second])],
];

const spelled = (messages, imagePart) =>
  messages.map(({ role, content }) => ({
    role,
    content: content.map((part) => (part.url ? imagePart(part) : { type: 'text', text: part })),
  }));
const ours = (messages) => spelled(messages, ({ part }) => part);
const theirs = (messages) => spelled(messages, ({ url }) => ({ type: 'image', url }));

for (const [name, { template, ...family }] of Object.entries(FAMILIES)) {
  t.test(name, async (t) => {
    const chatTemplate = readFileSync(templateFile(template), 'utf8');
    const { folder, ids } = visionModel({ ...family, chatTemplate, shards: 0 });
    const serve = (from) => {
      const describe = {
        files: readTextFiles(from),
        modelType: family.modelType,
        vocabSize: VISION_CONFIG.vocab_size,
        maxModelLen: 4096,
      };
      return scriptedGateway(t, { describe });
    };
    const promptsOf = ({ ok }) =>
      Promise.all(CONVERSATIONS.map(async (messages) => (await ok('/tokenize', { messages: ours(messages) })).tokens));
    const gateway = await serve(folder);
    const wanted = await python('prompts', { folder, conversations: CONVERSATIONS.map(theirs) });
    t.same(await promptsOf(gateway), wanted, 'the IDs are those of the processor');

    const saved = temporaryFolder();
    await python('resave', { folder, to: saved });
    copyFileSync(join(folder, 'config.json'), join(saved, 'config.json'));
    t.same(await promptsOf(await serve(saved)), wanted, 'and of the folder that it saves');

    // An engine is given the template's own text, with a placeholder for each image.
    const messages = CONVERSATIONS.at(-2);
    const chat = (session, messages) =>
      gateway.ok(`/sessions/${session}${CHAT}`, { messages: ours(messages), max_tokens: 3, return_token_ids: true });
    const filler = ids['<|image_pad|>'] ?? ids['<image>'] ?? ids['<image_soft_token>'];
    gateway.say([70, filler, 71]);
    await chat('0', [user([third])]);
    gateway.say([70, 71, 72]);
    await chat('1', [user(['No image'])]);
    await chat('2', messages);
    t.same(gateway.lastSubmission().compactPromptIds, await python('compact', { folder, messages: theirs(messages) }));

    const history = [...messages, assistant('CDE'), user([second, 'Hello'])];
    const { session, sglext } = await chat('3', messages).then(() => chat('3', history));
    const [whole] = await python('prompts', { folder, conversations: [theirs(history)] });
    t.equal(session.match, 'continued');
    t.same(sglext.prompt_token_ids.slice(0, wanted.at(-2).length), wanted.at(-2));
    t.same(sglext.prompt_token_ids.slice(-20), whole.slice(-20), "a later turn ends as the processor's prompt does");

    const exports = await Promise.all([0, 1, 2].map((session) => gateway.ok(`/sessions/${session}/trajectories`)));
    const batch = await python('batch_inputs', { folder, exports, messages: theirs(messages) });
    t.same(
      Object.keys(batch.equal).filter((name) => !batch.equal[name]),
      [],
      `a batch has its ${Object.keys(batch.equal)}`,
    );
    t.ok(batch.names.includes('pixel_values'));
    const [{ stray_image_token: stray }] = exports[0].trajectories;
    t.same([batch.lengths[0], batch.losses], [stray, [1, 3, 3]], 'a row ends before a sampled image token');
    t.same(batch.padding, [[-1], [-1]], 'and no turn or version reaches into its padding');
    t.notOk(batch.input_ids[0].slice(stray).includes(filler));
  });
}
