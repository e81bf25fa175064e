// Checks all Python with ruff, and the package's types against the installed TRL and verl. `--fix` lets ruff write.
import { spawnSync } from 'node:child_process';
import { delimiter, join } from 'node:path';
import { environmentFolder } from '../test/interop/python.js';

const fix = process.argv.includes('--fix');
const env = { ...process.env, PYTHONPATH: ['trl', 'verl'].map(environmentFolder).join(delimiter) };

for (const [tool, ...args] of [
  ['ruff', 'format', ...(fix ? [] : ['--diff'])],
  ['ruff', 'check', fix ? '--fix' : '--no-fix'],
  ['mypy', '--config-file=python/pyproject.toml', '--cache-dir=.cache/mypy', 'python/tokenwire'],
]) {
  const { status } = spawnSync(join(environmentFolder('main'), 'bin', tool), args, { env, stdio: 'inherit' });
  if (status !== 0) process.exitCode = 1;
}
