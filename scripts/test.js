// Runs the test files that are named, or the quick ones, in a clone that is set up. Each is a plain Node process: tap's
// runner would put a module loader into every process and thread, and Node 20's loses some of a long file's results.
import { execFile } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { parseArgs, promisify } from 'node:util';
import './setup.js';

const JOBS = 3;
const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { timeout: { type: 'string', default: '180' }, verbose: { type: 'boolean' } },
});
const quick = readdirSync('test', { recursive: true })
  .filter((name) => name.endsWith('.test.js') && !/^(interop|chaos|deploy|gpu|package)\b/.test(name))
  .map((name) => `test/${name}`);
const files = positionals.length > 0 ? positionals : quick.sort();
const options = {
  env: { ...process.env, TAP_TIMEOUT: values.timeout },
  maxBuffer: Infinity,
  // tap ends a test that takes too long. This limit is for a process that stays after its tests.
  timeout: 2000 * Number(values.timeout),
  killSignal: 'SIGKILL',
};

const counts = { total: 0, pass: 0, fail: 0, skip: 0 };
const failed = [];
let done = 0;

async function runFile(file) {
  const start = Date.now();
  const result = await promisify(execFile)(process.execPath, [file], options).catch((error) => error);
  const totals = /^# \{ (total: .*) \}$/m.exec(result.stdout)?.[1] ?? '';
  for (const [, kind, count] of totals.matchAll(/(\w+): (\d+)/g)) counts[kind] += Number(count);
  const passed = totals !== '' && !(result instanceof Error);
  if (!passed) failed.push(file);
  const shown = values.verbose || !passed ? `${result.stdout}${result.stderr}` : '';
  const skips = shown ? [] : (result.stdout.match(/^.* # SKIP.*\n/gm) ?? []);
  console.log(
    `${shown}${skips.join('')}${passed ? 'ok' : 'not ok'} ${++done} - ${file} # time=${Date.now() - start}ms`,
  );
}

const queue = files.values();
await Promise.all(
  Array.from({ length: JOBS }, async () => {
    for (const file of queue) await runFile(file);
  }),
);
console.log(`1..${files.length}\n#`, counts);
for (const file of failed) console.log(`# FAILED: ${file}`);
process.exitCode = failed.length > 0 ? 1 : 0;
