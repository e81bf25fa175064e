import { cpSync, readFileSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { temporaryFolder } from '../support/tiny-checkpoint.js';

/** A copy of a model in one file, with a head of its own. vLLM's CPU build cannot update one that is tied. */
export function untiedModel(model) {
  const config = JSON.parse(readFileSync(join(model, 'config.json'), 'utf8'));
  if (!config.tie_word_embeddings) return model;
  const folder = temporaryFolder();
  cpSync(model, folder, {
    recursive: true,
    dereference: true,
    filter: (path) => basename(path) !== 'model.safetensors',
  });
  writeFileSync(join(folder, 'config.json'), JSON.stringify({ ...config, tie_word_embeddings: false }));

  const file = readFileSync(join(model, 'model.safetensors'));
  const start = 8 + Number(file.readBigUInt64LE());
  const header = JSON.parse(file.toString('utf8', 8, start));
  const data = file.subarray(start);
  const embedding = header['model.embed_tokens.weight'];
  const head = data.subarray(...embedding.data_offsets);
  header['lm_head.weight'] = { ...embedding, data_offsets: [data.length, data.length + head.length] };
  const json = JSON.stringify(header);
  const padded = Buffer.from(json.padEnd(8 * Math.ceil(json.length / 8)));
  const length = Buffer.from(BigUint64Array.of(BigInt(padded.length)).buffer);
  writeFileSync(join(folder, 'model.safetensors'), Buffer.concat([length, padded, data, head]));
  return folder;
}
