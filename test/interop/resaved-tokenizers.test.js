// A trainer saves its tokenizer with each step. That alone must not make an update fail.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { pino } from 'pino';
import t from 'tap';
import { textDifference } from '#gateway/resources/text/text-difference.js';
import { readModelFacts } from '#worker/ground/hub/model-facts.js';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { environmentFolder, pythonModule } from './python.js';
import { SMOLLM2 } from './server.js';

const models = [
  await resolveModel(SMOLLM2, { logger: pino({ enabled: false }) }),
  ...[{ addBos: true }, { style: 'sentencepiece' }].map((tokenizer) =>
    tinyCheckpoint({ tokenizer, generationConfig: {} }),
  ),
];

for (const major of [4, 5]) {
  t.test(`saved again by transformers ${major}`, async (t) => {
    const save = pythonModule(t, 'save_folders');
    if (major === 4) await save('use_packages', { folder: environmentFolder('transformers4') });
    for (const model of models) {
      const folder = temporaryFolder();
      t.match(await save('with_auto_tokenizer', { model, folder }), new RegExp(`^${major}\\.`));
      const [served, { files }] = await Promise.all([model, folder].map(readModelFacts));
      const updated = { ...files, 'config.json': readFileSync(join(folder, 'config.json'), 'utf8') };
      t.equal(await textDifference({ served, updated, template: true }), undefined, model);
    }
  });
}
