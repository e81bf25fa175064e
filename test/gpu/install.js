/** Installs what the GPU tests run on, under .cache/gpu. It needs no npm package. */
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { fetchCudaBuild } from '../../scripts/cuda-build.js';

const root = fileURLToPath(new URL('../../.cache/gpu', import.meta.url));
const [vulkan, standIns] = [join(root, 'vulkan'), join(root, 'stand-ins')];
const run = (command, ...args) => execFileSync(command, args, { encoding: 'latin1', maxBuffer: 2 ** 30 });

/** Mesa's software adapter. Debian 12's is too old for onnxruntime. */
export function installAdapter() {
  const drivers = join(vulkan, 'share/vulkan/icd.d');
  if (!existsSync(drivers))
    run('micromamba', 'create', '-qy', '-p', vulkan, '-c', 'conda-forge', 'mesa-lavapipe>=26', 'libvulkan-loader');
  return { VK_ICD_FILENAMES: join(drivers, readdirSync(drivers)[0]), LD_LIBRARY_PATH: join(vulkan, 'lib') };
}

/** Microsoft's CUDA provider, and one library that goes by the names of all that it links to. */
export function installStandIns() {
  const { library, provider } = fetchCudaBuild();
  rmSync(standIns, { recursive: true, force: true });
  mkdirSync(standIns, { recursive: true });

  // It links to some functions, each with its library as a version, and looks cuDNN's up by name.
  const linked = [...run('nm', '--dynamic', '--undefined-only', provider).matchAll(/ (_{0,2}cu\w+)@?(\S*)/g)];
  const lookedUp = readFileSync(provider, 'latin1').match(/(?<=\0)cudnn[A-Z]\w+(?=\0)/g);
  const stubs = [...new Set([...linked.map(([, name]) => name), ...lookedUp])].map(
    (name) => `__attribute__((weak)) long ${name}(void *first) { return ${bodyOf(name)}; }`,
  );
  const versions = [...new Set(linked.map(([, , version]) => version))].filter(Boolean).map((version) => {
    const names = linked.flatMap(([, name, own]) => (own === version ? `${name};` : []));
    return `${version} { ${names.join(' ')} };`;
  });
  const [stubFile, versionFile] = [join(standIns, 'stubs.c'), join(standIns, 'versions')];
  writeFileSync(stubFile, ['int stand_in_handle(void *), stand_in_launch(void);', ...stubs].join('\n'));
  writeFileSync(versionFile, versions.join('\n'));
  const sources = [fileURLToPath(new URL('stand-in.c', import.meta.url)), stubFile];
  run(
    'cc',
    '-O1',
    '-shared',
    '-fPIC',
    `-Wl,--version-script=${versionFile}`,
    ...sources,
    '-o',
    join(standIns, 'libcudart.so.13'),
  );
  for (const name of ['cublas.so.13', 'cublasLt.so.13', 'curand.so.10', 'cuda.so.1', 'cudnn.so.9']) {
    symlinkSync('libcudart.so.13', join(standIns, `lib${name}`));
  }
  return { CUDA_ORT_LIBRARY: library, LD_LIBRARY_PATH: standIns };
}

function bodyOf(name) {
  if (/Create|Instantiate/.test(name)) return 'stand_in_handle(first)';
  return /gemm|geam|Matmul$|Execute|ReduceTensor$|Forward$|CooperativeKernel/i.test(name) ? 'stand_in_launch()' : '0';
}
