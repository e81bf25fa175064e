// Runs the GPU tests that are named, or all of them. --install-only stops before them, and --bench runs the benchmark.
import { spawnSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { installAdapter, installStandIns } from './install.js';

const given = process.argv.slice(2);
const environments = given.includes('--bench') ? [installStandIns()] : [installStandIns(), installAdapter()];
if (given.includes('--install-only')) process.exit(0);
const LD_LIBRARY_PATH = environments.map((each) => each.LD_LIBRARY_PATH).join(':');
Object.assign(process.env, ...environments, { LD_LIBRARY_PATH });

const all = readdirSync('test/gpu').flatMap((file) => (file.endsWith('.test.js') ? `test/gpu/${file}` : []));
const command = given.includes('--bench')
  ? ['test/bench/stand-ins.js', ...given.filter((word) => word !== '--bench')]
  : ['scripts/test.js', '--timeout=300', ...given, ...(given.some((word) => word.endsWith('.js')) ? [] : all)];
process.exit(spawnSync(process.execPath, command, { stdio: 'inherit' }).status ?? 1);
