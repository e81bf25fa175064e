// Makes a clone runnable: installs the locked dependencies if the lock file has changed since, then builds.
import { execSync } from 'node:child_process';
import { statSync } from 'node:fs';

const modified = (path) => statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;

if (modified('node_modules/.package-lock.json') < modified('package-lock.json')) {
  // No dependency needs its install script, and onnxruntime-node's would download CUDA libraries.
  execSync('npm ci --include=dev --ignore-scripts', { stdio: 'inherit' });
}
await import('./build.js');
