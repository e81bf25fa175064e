/** Installs Python environments under .cache/, with uv. Each call is quick if it has nothing to do. */
import { execFileSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { basename, join } from 'node:path';
import { environmentFolder } from './python.js';

export const TRL = ['trl==1.20.0'];
/** What transformers' image processors import. */
export const VISION = ['pillow==13.0.0', 'torchvision==0.28.0', 'num2words==0.5.14'];

const run = (command, ...args) => execFileSync(command, args, { stdio: 'inherit' });

function uv(...args) {
  const program = join(environmentFolder('uv'), 'bin/uv');
  if (!existsSync(program))
    run('python3', '-m', 'pip', 'install', '--quiet', '--target', environmentFolder('uv'), 'uv==0.13.15');
  run(program, '--quiet', ...args);
}

/** The environment is named after the file of its pinned packages. */
export function installEnvironment(file) {
  const name = basename(file, '.txt');
  console.error(`Preparing the Python environment "${name}"`);
  uv('venv', '--allow-existing', '--python', '>=3.11,<3.14', environmentFolder(name));
  uv('pip', 'sync', '--python', environmentFolder(name), file);
}

const installForMain = (...args) => uv('pip', 'install', '--python', environmentFolder('main'), ...args);

/** Editable, so that the tests run the source as it is. verl finds its plug-in by the installed entry point. */
export const installPackage = () => installForMain('-e', 'python');

export const installOverlay = (name, packages) =>
  installForMain('--no-deps', '--target', environmentFolder(name), ...packages);
