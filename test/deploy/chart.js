/** Renders the Helm chart. */
import { execFileSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { parseAllDocuments } from 'yaml';

export const DEPLOY = fileURLToPath(new URL('../../deploy/', import.meta.url));
export const CHART = `${DEPLOY}helm/tokenwire`;
export const IMAGES = ['--set', 'gateway.image.repository=example/gateway,worker.image.repository=example/worker'];

/** Runs helm with these values on top of the two that are required. Throws with helm's message. */
export function helm(args, values = {}, env = {}) {
  const options = { input: JSON.stringify(values), encoding: 'utf8', stdio: 'pipe', env: { ...process.env, ...env } };
  return execFileSync('helm', [...args, ...IMAGES, '--values', '-'], options);
}

/** The objects of the release `pool` in the namespace `rl`, by `Kind/name`. */
export function render(values) {
  const manifest = helm(['template', 'pool', CHART, '--namespace', 'rl'], values);
  const objects = parseAllDocuments(manifest).flatMap((document) => document.toJS() ?? []);
  return Object.fromEntries(objects.map((object) => [`${object.kind}/${object.metadata.name}`, object]));
}
