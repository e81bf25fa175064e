// Runs clang-format and clang-tidy on all C, the tests' too. Needs a build, and both programs on the PATH.
import { execFileSync } from 'node:child_process';
import { builds, commonFlags } from '#worker/devices/cpu/build.js';

const run = (program, ...args) => execFileSync(program, args, { stdio: 'inherit' });
const listed = execFileSync('git', ['ls-files', '--cached', '--others', '--exclude-standard', '*.[ch]']);
const files = listed.toString().trim().split('\n');

run('clang-format', '--dry-run', '--Werror', ...files);
const tidy = (flags, ...args) =>
  run('clang-tidy', '--quiet', ...args, '--', ...commonFlags, ...flags, '-I', 'worker/devices/cpu/c');
const [widest, ...others] = Object.values(builds);
tidy(widest, ...files.filter((file) => file.endsWith('.c')));
// The other builds differ in vector.h, which any one file includes. The analyzer is too slow to repeat.
for (const flags of others) tidy(flags, '--checks=-clang-analyzer-*', 'worker/devices/cpu/c/band.c');
