// `npm run bundle:gpu -- FOLDER` packs all that a GPU machine without Node or a network needs to check and measure
// CUDA. docs/gpu.md says how to run it.
import { execFileSync } from 'node:child_process';
import { chmodSync, cpSync, mkdirSync, mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { basename, join, relative, resolve } from 'node:path';
import { fetchCudaBuild } from './cuda-build.js';
import './setup.js';

if (process.platform !== 'linux' || process.arch !== 'x64') throw new Error('The bundle is built on Linux x64.');
const out = resolve(process.argv[2] ?? '.cache/gpu-bundle');
const tree = mkdtempSync(join(tmpdir(), 'tokenwire-bundle-'));
process.on('exit', () => rmSync(tree, { recursive: true, force: true }));
const run = (command, args, options) => execFileSync(command, args, { encoding: 'utf8', ...options });

const [, ...packages] = run('npm', ['ls', '--omit=dev', '--all', '--parseable']).trim().split('\n');
const paths = ['package.json', 'dist', 'test/bench', 'test/support', ...packages.map((path) => relative('.', path))];
// The CUDA build of onnxruntime serves the CPU too.
const filter = (path) => !path.endsWith('onnxruntime-node/bin');
for (const path of paths) cpSync(path, join(tree, path), { recursive: true, filter });
for (const file of fetchCudaBuild().files) cpSync(file, join(tree, 'onnxruntime', basename(file)));
cpSync(process.execPath, join(tree, 'node'), { dereference: true });
run(process.execPath, ['dist/worker/devices/cpu/build-all.js', join(tree, 'operators')]);

mkdirSync(out, { recursive: true });
const parts = () => readdirSync(out).filter((name) => name.startsWith('bundle.tar.xz.'));
for (const name of parts()) rmSync(join(out, name));
const pack = 'tar -C "$1" -c . | xz -T0 -1 | split -d -b 59M - bundle.tar.xz. && sha256sum bundle.tar.xz.* >SHA256SUMS';
run('bash', ['-o', 'pipefail', '-c', pack, 'bash', tree], { cwd: out });
cpSync('scripts/gpu-check.sh', join(out, 'check.sh'));
chmodSync(join(out, 'check.sh'), 0o755);
console.log(`Copy these from ${out} into one folder of the GPU machine, and run check.sh there:`);
console.log([...parts(), 'SHA256SUMS', 'check.sh'].join('\n'));
