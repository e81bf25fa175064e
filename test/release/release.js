/** What each release stored and offered, as record.js had it write down. */
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { tinyCheckpoint } from '../support/tiny-checkpoint.js';

export const ROOT = fileURLToPath(new URL('../..', import.meta.url));
export const FIXTURES = join(ROOT, 'test/release/fixtures');

/** The model that the fixtures belong to. It is as small as can be, since one of its checkpoints is kept. */
export function fixtureModel(seed) {
  const config = { hidden_size: 16, intermediate_size: 16, num_hidden_layers: 1 };
  const heads = { num_attention_heads: 1, num_key_value_heads: 1 };
  return tinyCheckpoint({ seed, dtype: 'BF16', tied: true, config: { ...config, ...heads } });
}
