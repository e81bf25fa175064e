// Microsoft's CUDA build of onnxruntime, from its Python wheel.
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync, readFileSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

const root = fileURLToPath(new URL('..', import.meta.url));
const version = JSON.parse(readFileSync(join(root, 'package.json'))).dependencies['onnxruntime-node'];

/** Downloads it once, with pip. `files` are the three libraries, which must stay in one folder. */
export function fetchCudaBuild() {
  const folder = join(root, `.cache/gpu/onnxruntime-${version}`);
  if (!existsSync(folder)) {
    const scratch = `${folder}.part`;
    const python = (...args) => execFileSync('python3', ['-m', ...args], { stdio: 'inherit' });
    rmSync(scratch, { recursive: true, force: true });
    mkdirSync(scratch, { recursive: true });
    const wheel = ['--python-version=3.11', '--platform=manylinux_2_28_x86_64', `onnxruntime-gpu==${version}`];
    python('pip', 'download', '--quiet', '--no-deps', '--dest', scratch, ...wheel);
    python('zipfile', '--extract', join(scratch, readdirSync(scratch)[0]), scratch);
    renameSync(join(scratch, 'onnxruntime/capi'), folder);
    rmSync(scratch, { recursive: true });
  }
  const names = [`.so.${version}`, '_providers_cuda.so', '_providers_shared.so'];
  const files = names.map((name) => join(folder, `libonnxruntime${name}`));
  return { library: files[0], provider: files[1], files };
}
