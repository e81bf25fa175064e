/** The last release, built from the git history over today's packages. */
import { execFileSync, spawnSync } from 'node:child_process';
import { mkdirSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { needsAll } from '../support/programs.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

export const RELEASE = 'ea7c286';
export const ROOT = fileURLToPath(new URL('../..', import.meta.url));

const inHistory = spawnSync('git', ['cat-file', '-e', RELEASE], { cwd: ROOT }).status === 0;
export const needsRelease = needsAll(inHistory ? undefined : `commit ${RELEASE} is not in the git history`);

/** Returns its `folder`, and its `main` for the functions that start a command. */
export function buildRelease() {
  const folder = join(temporaryFolder(), 'release');
  mkdirSync(folder);
  const archive = execFileSync('git', ['archive', RELEASE], { cwd: ROOT, maxBuffer: 2 ** 30 });
  execFileSync('tar', ['-x', '-C', folder], { input: archive });
  symlinkSync(join(ROOT, 'node_modules'), join(folder, 'node_modules'));
  execFileSync(process.execPath, ['scripts/build.js'], { cwd: folder });
  return { folder, main: join(folder, 'dist/cli/main.js') };
}

/** The model that the fixtures belong to. It is as small as can be, since one of its checkpoints is kept. */
export function fixtureModel(seed) {
  const config = { hidden_size: 16, intermediate_size: 16, num_hidden_layers: 1 };
  const heads = { num_attention_heads: 1, num_key_value_heads: 1 };
  return tinyCheckpoint({ seed, dtype: 'BF16', tied: true, config: { ...config, ...heads } });
}
