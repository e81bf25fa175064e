// `npm run test:engines`: installs vLLM and the trainer, then runs the tests that are named, or all in this folder.
import { spawnSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { installEnvironment, installOverlay, installPackage, TRL, VISION } from '../interop/install.js';
import { installVllm } from './vllm.js';

installVllm();
installEnvironment('test/interop/environments/main.txt');
installPackage();
installOverlay('trl', TRL);
installOverlay('vision', VISION);

const all = readdirSync('test/engines').filter((file) => file.endsWith('.test.js'));
const files = process.argv.length > 2 ? process.argv.slice(2) : all.map((file) => `test/engines/${file}`);
// One at a time, since each engine takes several GB. The assertions hold the figures, so they are shown.
for (const file of files) {
  const args = ['scripts/test.js', '--timeout=1800', '--verbose', file];
  if (spawnSync(process.execPath, args, { stdio: 'inherit' }).status !== 0) process.exitCode = 1;
}
