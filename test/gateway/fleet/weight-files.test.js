import { mkdirSync, realpathSync, symlinkSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import t from 'tap';
import { inOneFormat } from '#gateway/fleet/one-format.js';
import { findAdapterFiles, findWeightFiles } from '#gateway/fleet/weight-files.js';
import { temporaryFolder } from '../../support/tiny-checkpoint.js';

const top = realpathSync(temporaryFolder());
const at = (path) => join(top, path);
const tree = {
  'root/step/model-2.safetensors': null,
  'root/step/model-1.safetensors': null,
  'root/step/config.json': null,
  'root/step/optimizer.pt': null,
  'root/step/.model-3.safetensors': null,
  'root/tuned/model.safetensors': null,
  'root/tuned/adapter_model.safetensors': null,
  'root/pickled/training_args.bin': null,
  'root/nested/model.safetensors/file': null,
  'root-2/model.safetensors': null,
  'root/latest': 'step',
  'root/away': '../root-2',
  'root/leaky/model.safetensors': '../../root-2/model.safetensors',
  'root/broken/model.safetensors': 'nothing',
  link: 'root',
  'hub/blobs/abc': null,
  'hub/snapshots/main/model.safetensors': '../../blobs/abc',
};
for (const [path, target] of Object.entries(tree)) {
  mkdirSync(dirname(at(path)), { recursive: true });
  if (target) symlinkSync(target, at(path));
  else writeFileSync(at(path), '');
}
const find = (folder, root = 'root') => findWeightFiles(`${top}/${folder}`, [at('elsewhere'), at(root)]);

t.test('finds the shards and their companions, however the folder is spelled', async (t) => {
  const files = ['config.json', 'model-1.safetensors', 'model-2.safetensors'].map((name) => [
    name,
    at(`root/step/${name}`),
  ]);
  for (const args of [['root/step'], ['root//step/'], ['root/latest'], ['link/step'], ['root/step', 'link']]) {
    t.same([...(await find(...args)).files], files);
  }
  t.same([...(await find('hub/snapshots/main', 'hub/snapshots')).files.values()], [at('hub/blobs/abc')]);
});

t.test('nothing outside the roots is read, or shown to exist', async (t) => {
  for (const folder of ['root-2', 'root/../root-2', 'root/away', 'root/leaky', 'missing']) {
    await t.rejects(find(folder), { status: 403, message: /is not under --weights-root/ }, folder);
  }
});

t.test('says what is wrong with a folder', async (t) => {
  const problems = {
    'root/missing': /does not exist/,
    'root/a\0b': /does not exist/,
    'root/step/config.json': /not a folder/,
    'root/pickled': /no .safetensors file/,
    'root/broken': /broken link/,
    'root/nested': /not a file/,
  };
  for (const [folder, message] of Object.entries(problems)) await t.rejects(find(folder), { status: 400, message });
});

t.test('an adapter beside the weights is refused, with its route', async (t) => {
  await t.rejects(findWeightFiles(at('root/tuned'), [at('root')]), {
    kind: 'invalid',
    message: /adapter_model.safetensors.*load_lora_adapter/,
  });
});

t.test("an update with both formats is refused, unless it is a commit in the Hub's cache", async (t) => {
  const update = (finder, folder, ...names) => {
    mkdirSync(at(folder), { recursive: true });
    for (const name of names) writeFileSync(at(`${folder}/${name}`), '');
    return inOneFormat(finder)(at(folder), [top]);
  };
  const both = ['model.safetensors', 'pytorch_model-00001-of-00002.bin'];
  const refusal = { status: 400, message: /holds two checkpoints/ };
  await t.rejects(update(findWeightFiles, 'snapshots/both', ...both), refusal);
  const adapter = ['adapter_config.json', 'adapter_model.safetensors', 'adapter_model.bin'];
  await t.rejects(update(findAdapterFiles, 'lora', ...adapter), refusal);
  for (const [folder, ...names] of [
    [`models--a--b/snapshots/${'a'.repeat(40)}`, ...both],
    ['trainer', 'model.safetensors', 'training_args.bin', 'pytorch_model_fsdp.bin'],
    ['torch', 'pytorch_model.bin'],
  ]) {
    t.same([...(await update(findWeightFiles, folder, ...names)).files.keys()], [names[0]]);
  }
});
