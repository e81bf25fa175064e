// Installs the pinned Python environments under .cache/, then runs the interop tests that are named, or all of them.
// With --install-only it stops in between, and needs no npm package.
import { execFileSync } from 'node:child_process';
import { existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { installEnvironment, installOverlay, installPackage, TRL, VISION } from './install.js';
import { environmentFolder } from './python.js';

const fresh = !existsSync(environmentFolder('main'));
const pinned = readdirSync('test/interop/environments').filter((file) => file.endsWith('.txt'));
for (const file of pinned) installEnvironment(`test/interop/environments/${file}`);
installPackage();

/** Packages that a test may put before the main environment's. */
const overlays = {
  trl: TRL,
  transformers4: ['transformers==4.57.6', 'huggingface-hub==0.36.2', 'tokenizers==0.22.2'],
  vision: VISION,
  // Only their clients run, which need no newer Python.
  broadcasters: ['--python-version=3.12', 'skyrl==0.5.0', 'areal==1.0.4', 'miles-rl==0.0.2'],
  // What SkyRL and Miles read sampling masks and routed experts with.
  decoders: ['orjson==3.13.0', 'pybase64==1.5.4'],
  // With only what its rollout and worker modules import.
  verl: [
    ...['verl==0.9.1', 'ray==2.61.0', 'msgpack==1.2.4', 'protobuf==7.37.1', 'codetiming==1.4.0', 'cachetools==8.0.5'],
    ...['hydra-core==1.3.8', 'omegaconf==2.3.1', 'antlr4-python3-runtime==4.9.3', 'pillow==13.0.0'],
    ...['tensordict==0.10.0', 'pyvers==0.1.0', 'orjson==3.13.0', 'importlib-metadata==10.2.0', 'zipp==4.1.2'],
  ],
};
for (const [name, packages] of Object.entries(overlays)) installOverlay(name, packages);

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
