// Runs the test files that are named, or the quick ones, in a clone that is set up. Node's runner starts them, because
// tap's would put a module loader into every process and thread, and that takes a fifth of the suite's time.
import { readdirSync } from 'node:fs';
import { run } from 'node:test';
import { dot, spec } from 'node:test/reporters';
import { parseArgs } from 'node:util';
import './setup.js';

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { timeout: { type: 'string', default: '180' }, verbose: { type: 'boolean' } },
});
const quick = readdirSync('test', { recursive: true })
  .filter((name) => name.endsWith('.test.js') && !/^(interop|chaos|deploy|gpu|package)\b/.test(name))
  .map((name) => `test/${name}`);

/** Dots and then the failures, and besides those what the files printed, their skips and the closing counts. */
async function* briefly(events) {
  const notes = [];
  async function* noted() {
    for await (const event of events) {
      const { message, file, name, skip } = event.data;
      if (event.type === 'test:stderr' || (event.type === 'test:diagnostic' && !file)) notes.push(message.trimEnd());
      if (skip) notes.push(`Skipped "${name}": ${skip}`);
      yield event;
    }
  }
  yield* dot(noted());
  yield `${notes.join('\n')}\n`;
}

process.env.TAP_TIMEOUT = values.timeout;
// tap ends a test that takes too long. This limit is for a process that stays after its tests.
const timeout = 2000 * Number(values.timeout);
run({ files: positionals.length > 0 ? positionals : quick.sort(), concurrency: 3, timeout })
  .on('test:fail', () => {
    process.exitCode = 1;
  })
  .compose(values.verbose ? new spec() : briefly)
  .pipe(process.stdout);
