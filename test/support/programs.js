/** Finds the programs that some tests need and that npm does not install. */
import { existsSync } from 'node:fs';
import { delimiter, join } from 'node:path';

/** The program's full path, or undefined if it is not on the PATH. */
export function findProgram(name) {
  return process.env.PATH.split(delimiter)
    .map((folder) => join(folder, name))
    .find(existsSync);
}

/** tap options that skip a test, saying why, unless all the programs are there. CI allows no skip. */
export function needs(...names) {
  const missing = names.filter((name) => !findProgram(name));
  if (missing.length === 0) return {};
  const reason = `not on the PATH: ${missing.join(', ')}`;
  if (process.env.CI === 'true') throw new Error(`CI allows no skipped test, and this is ${reason}`);
  return { skip: reason };
}
