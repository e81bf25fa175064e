/** The bytes and seconds of a push after real optimizer steps, by delta and whole. It needs test:interop's Python. */
import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { resolveModel } from '#worker/ground/hub/resolve-model.js';
import { environmentFolder } from '../interop/python.js';
import { startServe } from '../support/processes.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';

/** One for each step. */
const TEXTS = [
  'A train covers 150 km in two hours and 90 km in one more. That is 240 km in three hours, so its mean speed is 80 km/h.',
  'def is_even(number):\n    """Whether two divides the number."""\n    return number % 2 == 0\n\nassert is_even(10)\n',
  'Ice floats because water expands as it freezes: its molecules settle into an open lattice, which is less dense.',
];

export async function deltaCost({ model, rounds }, results) {
  const root = temporaryFolder();
  const flags = ['--weights-root', root, '--checkpoint-dir', temporaryFolder(), '--max-model-len', 64];
  const server = await startServe(['--model', model, '--device', 'cpu', ...flags]);
  const args = ['test/bench/delta_steps.py', server.url, root, await resolveModel(model), rounds, ...TEXTS];
  const run = promisify(execFile)(join(environmentFolder('main'), 'bin/python'), args);
  const { stdout } = await run.finally(() => server.stop());
  for (const line of stdout.trim().split('\n')) results.add('push', ...JSON.parse(line));
}
