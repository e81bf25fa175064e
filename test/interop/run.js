// Installs the pinned Python environments under .cache/, then runs the interop tests that are named, or all of them.
// With --install-only it stops in between, and needs no npm package.
import { execFileSync } from 'node:child_process';
import { existsSync, readdirSync } from 'node:fs';
import { basename, join } from 'node:path';
import { environmentFolder } from './python.js';

const run = (command, ...args) => execFileSync(command, args, { stdio: 'inherit' });

const uv = join(environmentFolder('uv'), 'bin/uv');
if (!existsSync(uv))
  run('python3', '-m', 'pip', 'install', '--quiet', '--target', environmentFolder('uv'), 'uv==0.13.15');

const fresh = !existsSync(environmentFolder('main'));
const pinned = readdirSync('test/interop/environments').filter((file) => file.endsWith('.txt'));
for (const name of pinned.map((file) => basename(file, '.txt'))) {
  console.log(`Preparing the Python environment "${name}"`);
  const folder = environmentFolder(name);
  run(uv, 'venv', '--quiet', '--allow-existing', '--python', '>=3.11,<3.14', folder);
  run(uv, 'pip', 'sync', '--quiet', '--python', folder, `test/interop/environments/${name}.txt`);
}
// Editable, so that the tests run the source as it is. verl finds its plug-in by the installed entry point.
run(uv, 'pip', 'install', '--quiet', '--python', environmentFolder('main'), '-e', 'python');

/** Packages that a test may put before the main environment's. */
const overlays = {
  trl: ['trl==1.20.0'],
  transformers4: ['transformers==4.57.6', 'huggingface-hub==0.36.2', 'tokenizers==0.22.2'],
  // With only what its rollout and worker modules import.
  verl: [
    ...['verl==0.9.1', 'ray==2.61.0', 'msgpack==1.2.4', 'protobuf==7.37.1', 'codetiming==1.4.0', 'cachetools==8.0.5'],
    ...['hydra-core==1.3.8', 'omegaconf==2.3.1', 'antlr4-python3-runtime==4.9.3', 'pillow==13.0.0'],
    ...['tensordict==0.10.0', 'pyvers==0.1.0', 'orjson==3.13.0', 'importlib-metadata==10.2.0', 'zipp==4.1.2'],
  ],
};
for (const [name, packages] of Object.entries(overlays)) {
  const target = ['--python', environmentFolder('main'), '--no-deps', '--target', environmentFolder(name)];
  run(uv, 'pip', 'install', '--quiet', ...target, ...packages);
}

// The first tests would each compile the same thousands of modules, at the same time.
if (fresh) {
  const env = { ...process.env, PYTHONDONTWRITEBYTECODE: '' };
  execFileSync(join(environmentFolder('main'), 'bin/python'), ['-c', 'import peft'], { env, stdio: 'inherit' });
}

if (process.argv.includes('--install-only')) process.exit(0);

const all = readdirSync('test/interop').filter((file) => file.endsWith('.test.js'));
const files = process.argv.length > 2 ? process.argv.slice(2) : all.map((file) => `test/interop/${file}`);
process.argv.splice(2, Infinity, '--timeout=900', ...files);
await import('../../scripts/test.js');
