// Makes a clone runnable: installs the locked dependencies and builds, each if its input has changed since.
import { execSync } from 'node:child_process';
import { readdirSync, statSync } from 'node:fs';

const modified = (path) => statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;

if (modified('node_modules/.package-lock.json') < modified('package-lock.json')) {
  // No dependency needs its install script, and onnxruntime-node's would download CUDA libraries.
  execSync('npm ci --include=dev --ignore-scripts', { stdio: 'inherit' });
}

const sources = [
  'cli',
  'gateway',
  'jinja',
  'json',
  'proto/deltas',
  'proto/tokenwire',
  'proto/torch',
  'scripts',
  'tokenizer',
  'worker',
].flatMap((folder) => ['', ...readdirSync(folder, { recursive: true })].map((name) => `${folder}/${name}`));
const inputs = [...sources, 'proto/contract.ts', 'tsconfig.json', 'node_modules/.package-lock.json'];
// A build that succeeds copies the operators last.
if (inputs.some((path) => modified(path) >= modified('dist/worker/devices/cpu/c'))) await import('./build.js');
