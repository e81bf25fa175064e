// Runs clang-format and clang-tidy on all C, the tests' too. Needs a build, and both programs on the PATH.
import { execFileSync } from 'node:child_process';
import { builds, commonFlags } from '#worker/operators/build.js';

const run = (program, ...args) => execFileSync(program, args, { stdio: 'inherit' });
const listed = execFileSync('git', ['ls-files', '--cached', '--others', '--exclude-standard', '*.[ch]']);
const files = listed.toString().trim().split('\n');

run('clang-format', '--dry-run', '--Werror', ...files);
for (const flags of Object.values(builds)) {
  const sources = files.filter((file) => file.endsWith('.c'));
  run('clang-tidy', '--quiet', ...sources, '--', ...commonFlags, ...flags, '-I', 'worker/operators/c');
}
