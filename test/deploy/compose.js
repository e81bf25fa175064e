import { execFileSync } from 'node:child_process';
import { DEPLOY } from './chart.js';

/** The services of some Compose files, as Compose resolves them under these variables. */
export function composeServices(files, env) {
  const args = [...files.flatMap((file) => ['-f', DEPLOY + file]), 'config', '--format', 'json'];
  return JSON.parse(execFileSync('docker-compose', args, { env: { PATH: process.env.PATH, ...env } })).services;
}
