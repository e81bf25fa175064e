/** Finds the programs that some tests need and that npm does not install. */
import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';

/** The program's full path, or undefined if it is not on the PATH. */
export function findProgram(name) {
  return process.env.PATH.split(delimiter)
    .map((folder) => join(folder, name))
    .find(existsSync);
}

/** tap options that skip a test if there is a reason to. CI allows no skip. */
export function needsAll(reason) {
  if (reason && process.env.CI === 'true') throw new Error(`CI allows no skipped test, and ${reason}`);
  return reason ? { skip: reason } : {};
}

/** tap options that skip a test unless all the programs are there. */
export function needs(...names) {
  const missing = names.filter((name) => !findProgram(name));
  return needsAll(missing.length > 0 && `the PATH lacks ${missing.join(', ')}`);
}
