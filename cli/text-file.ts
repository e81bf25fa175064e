import { readFileSync } from 'node:fs';
import { InvalidArgumentError } from 'commander';

/** Drops a byte order mark, and refuses any other encoding. */
export function readText(file: string): string {
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(readFileSync(file));
  } catch (error) {
    throw new InvalidArgumentError(`Cannot read ${file} as UTF-8 text: ${(error as Error).message}`);
  }
}

/** For a flag that names a certificate or a key. OpenSSL would take one that it cannot read for an empty list. */
export function pemFile(file: string): string {
  if (file === '' || readText(file).includes('-----BEGIN ')) return file;
  throw new InvalidArgumentError('Expected a PEM file.');
}
