import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterExit } from './after-exit.js';

/** A `--checkpoint-dir` that goes with this process. Undefined where none can be made, since generation needs none. */
export function temporaryCheckpointDir(): string | undefined {
  try {
    const folder = mkdtempSync(join(tmpdir(), 'tokenwire-checkpoints-'));
    process.on('exit', () => rmSync(folder, { recursive: true, force: true }));
    afterExit('rm -rf -- "$0"', folder);
    return folder;
  } catch {
    return undefined;
  }
}
