// Runs the test files that are named, or the quick ones, in a clone that is set up. Each is a plain Node process: tap's
// runner would put a module loader into every process and thread, and Node 20's loses some of a long file's results.
import { execFile } from 'node:child_process';
import { readdirSync, statSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { parseArgs, promisify } from 'node:util';
import './setup.js';

/** More than there are cores, since a file spends part of its time waiting. */
const JOBS = Math.min(availableParallelism() + 2, 8);

/** These start first, so that no core is idle at the end. The others follow by their size. */
const LONGEST =
  /\/(interop\/(models|folders|pip-package|clients|jinja)|e2e\/.*|release\/.*|worker\/(backends\/engine|devices)\/.*|page)\.test\.js$/;

/**
 * Most processes of a test live for seconds, and Node 20 spends a fifth of that optimizing its own module loader. With
 * this only code that stays hot is optimized. Later versions lack the flag.
 */
const NODE_FLAGS = process.versions.node.startsWith('20.') ? ['--interrupt-budget=1000000'] : [];

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { timeout: { type: 'string', default: '180' }, verbose: { type: 'boolean' } },
});
const quick = readdirSync('test', { recursive: true })
  .filter((name) => name.endsWith('.test.js') && !/^(apart|interop|chaos|deploy|engines|gpu|package)\b/.test(name))
  .map((name) => `test/${name}`);
const files = (positionals.length > 0 ? positionals : quick).toSorted(
  (a, b) => LONGEST.test(b) - LONGEST.test(a) || statSync(b).size - statSync(a).size,
);

function optionsFor(file) {
  const env = { ...process.env, TAP_TIMEOUT: values.timeout };
  // This variable doubles the time that Node takes to start, and only the suites that download have a use for it.
  if (!/\b(interop|engines|package)\//.test(file)) delete env.NODE_EXTRA_CA_CERTS;
  // tap ends a test that takes too long. This limit is for a process that stays after its tests.
  return { env, maxBuffer: Infinity, timeout: 2000 * Number(values.timeout), killSignal: 'SIGKILL' };
}

const counts = { pass: 0, fail: 0, skip: 0 };
const failed = [];
let done = 0;

async function runFile(file) {
  const start = Date.now();
  const running = promisify(execFile)(process.execPath, [...NODE_FLAGS, file], optionsFor(file));
  const result = await running.catch((error) => error);
  const totals = /^# \{ (total: .*) \}$/m.exec(result.stdout)?.[1] ?? '';
  const countOf = (kind) => Number(new RegExp(`${kind}: (\\d+)`).exec(totals)?.[1] ?? 0);
  const passed = totals !== '' && !(result instanceof Error);
  counts.pass += countOf('pass');
  counts.skip += countOf('skip');
  if (!passed) {
    counts.fail += Math.max(countOf('fail'), 1);
    failed.push(file);
  }
  const shown = values.verbose || !passed ? `${result.stdout}${result.stderr}` : '';
  const skips = shown ? [] : (result.stdout.match(/^.* # SKIP.*\n/gm) ?? []);
  console.log(
    `${shown}${skips.join('')}${passed ? 'ok' : 'not ok'} ${++done} - ${file} # time=${Date.now() - start}ms`,
  );
}

// On a new machine each of the first workers would otherwise compile the operators for itself.
const { buildKernels, CompilerFailure, usableBuilds } = await import('#worker/devices/cpu/build.js');
try {
  buildKernels(usableBuilds({})[0], {});
} catch (error) {
  if (!(error instanceof CompilerFailure)) throw error;
}

const queue = files.values();
await Promise.all(
  Array.from({ length: JOBS }, async () => {
    for (const file of queue) await runFile(file);
  }),
);
console.log(`1..${files.length}`);
for (const file of failed) console.log(`# FAILED: ${file}`);
console.log(`${counts.pass} passed, ${counts.fail} failed${counts.skip > 0 ? `, ${counts.skip} skipped` : ''}`);
process.exitCode = failed.length > 0 ? 1 : 0;
