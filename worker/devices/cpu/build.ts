// Compiles the kernels in c/ for this processor, once: the library is kept under a digest of all that went into it.
import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, renameSync, rmSync } from 'node:fs';
import { homedir, tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { loadLibrary } from '../../ground/onnx/c-api.js';

export const sourceFolder = fileURLToPath(new URL('c', import.meta.url));
export const kernelSources = [
  'amx.c',
  'amx-check.c',
  'attention.c',
  'band.c',
  'best.c',
  'experts.c',
  'gated-delta.c',
  'linear.c',
  'masses.c',
  'matrix.c',
  'quantize.c',
];

/** The compiler may not fuse or reorder sums, or a result would depend on which loop computed it. */
export const commonFlags = ['-std=gnu11', '-O3', '-ffp-contract=off', '-fno-math-errno', '-Wall', '-Wextra'];
const libraryFlags = ['-shared', '-fPIC', '-fvisibility=hidden'];

const avx2 = ['-mavx2', '-mfma', '-mf16c', '-mprfchw'];
const avx512 = [...avx2, '-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl'];
const vnni = [...avx512, '-mavx512vnni'];

/** Each build's flags, fastest first. A processor that runs one of them runs those after it. */
export const builds: Record<string, string[]> =
  process.arch === 'arm64'
    ? { neon: [] }
    : { amx: [...vnni, '-DAMX'], 'avx512-vnni': vnni, avx512, avx2, portable: [] };

export interface BuildOptions {
  /** Where built libraries are kept. */
  operatorCache?: string;
}

export class CompilerFailure extends Error {}

/** The builds that this processor can run, fastest first. It also asks Linux for AMX, which no thread may use before. */
export function usableBuilds(options: BuildOptions): string[] {
  const best: string = loadLibrary(compile('processor', ['processor.c'], [], options)).func('str best_build()')();
  const names = Object.keys(builds);
  return names.slice(names.indexOf(best));
}

/** Returns the library's path. */
export function buildKernels(build: string, options: BuildOptions): string {
  return compile(build, kernelSources, builds[build] as string[], options);
}

function compile(name: string, sources: string[], ownFlags: string[], { operatorCache }: BuildOptions): string {
  const flags = [...commonFlags, ...libraryFlags, ...ownFlags];
  const hash = createHash('sha256').update(JSON.stringify([flags, process.platform, process.arch]));
  for (const file of readdirSync(sourceFolder).sort()) hash.update(readFileSync(join(sourceFolder, file)));
  const file = `${name}-${hash.digest('hex').slice(0, 16)}.so`;
  const cache = operatorCache ?? join(process.env.XDG_CACHE_HOME || join(homedir(), '.cache'), 'tokenwire');
  if (existsSync(join(cache, file))) return join(cache, file);

  // Workers may start together, so a library appears by a rename, whole.
  const { scratch, kept } = scratchFolder(cache);
  const [compiler = 'cc', ...prefix] = process.env.CC?.match(/\S+/g) ?? [];
  try {
    const paths = sources.map((source) => join(sourceFolder, source));
    execFileSync(compiler, [...prefix, ...flags, ...paths, '-o', join(scratch, file)], { stdio: 'pipe' });
    if (!kept) return join(scratch, file);
    renameSync(join(scratch, file), join(cache, file));
    return join(cache, file);
  } catch (error) {
    const { code, stderr } = error as { code?: string; stderr?: Buffer };
    const reason =
      code === 'ENOENT'
        ? 'was not found'
        : `failed: ${String(stderr || error)
            .trim()
            .slice(0, 1000)}`;
    throw new CompilerFailure(`The C compiler "${compiler}" ${reason}`);
  } finally {
    const remove = () => rmSync(scratch, { recursive: true, force: true });
    if (kept) remove();
    else process.once('exit', remove);
  }
}

/** A read-only cache only means that every start compiles. */
function scratchFolder(cache: string): { scratch: string; kept: boolean } {
  try {
    mkdirSync(cache, { recursive: true });
    return { scratch: mkdtempSync(join(cache, 'building-')), kept: true };
  } catch {
    return { scratch: mkdtempSync(join(tmpdir(), 'tokenwire-')), kept: false };
  }
}
