/** The names that a program can rely on: routes and their fields, metrics, flags, variables and exports. */
import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';

/** Every route, and under it the path of every field and choice of value that its requests and replies have. */
function fieldsOf(node, path = []) {
  if (typeof node !== 'object' || node === null) return [];
  const values = (node.enum ?? []).map((value) => [...path, `=${value}`].join(' '));
  return Object.entries(node).flatMap(([key, child]) => {
    const named =
      path.length < 2 || path.at(-1) === 'properties' || ['properties', 'requestBody', 'responses'].includes(key);
    const own = named ? [...path, key] : key === 'name' ? [...path, child] : path;
    return [...values.splice(0), own.join(' '), ...fieldsOf(child, own)];
  });
}

async function flagsOf(folder, command) {
  const { stdout } = await promisify(execFile)(process.execPath, [join(folder, 'dist/cli/main.js'), command, '--help']);
  return stdout.match(/(?<=^ {2})--[\w-]+|TOKENWIRE_\w+/gm).map((word) => `${command} ${word}`);
}

function exportsOf(folder) {
  const { exports, bin } = JSON.parse(readFileSync(join(folder, 'package.json')));
  const declared = ({ types }) => readFileSync(join(folder, types), 'utf8').match(/^export \w+ \w+|^ +\w+\??:/gm);
  return [...Object.keys(bin), ...Object.entries(exports).flatMap(([name, files]) => [name, ...declared(files)])];
}

/** Lists of names by kind, for the build in `folder` and a client of its gateway. */
export async function surfaceOf(folder, { ok, send }) {
  const commands = ['serve', 'worker', 'gateway', 'doctor', 'audit'];
  return {
    routes: [...new Set(fieldsOf((await ok('/openapi.json')).paths))],
    metrics: (await (await send('/metrics')).text()).match(/^# TYPE tokenwire.*/gm),
    flags: (await Promise.all(commands.map((command) => flagsOf(folder, command)))).flat(),
    exports: exportsOf(folder),
  };
}
