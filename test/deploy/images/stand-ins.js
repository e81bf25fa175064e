/** Builds images with buildah on base images made by debootstrap, so that neither a registry nor a daemon is needed. */
import { execFileSync, spawnSync } from 'node:child_process';
import { existsSync, mkdirSync, realpathSync, rmSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { startProcess } from '../../support/processes.js';
import { findProgram } from '../../support/programs.js';

const ROOT = fileURLToPath(new URL('../../../', import.meta.url));
const CACHE = join(ROOT, '.cache/images');
const STORAGE = ['--storage-driver', 'vfs', '--root', join(CACHE, 'storage'), '--runroot', join(CACHE, 'run')];
const CERTIFICATES = '/etc/ssl/certs/ca-certificates.crt';
process.env.BUILDAH_ISOLATION = 'chroot';

/** Returns what it printed. Its progress goes to standard error. */
export function buildah(...args) {
  return execFileSync('buildah', [...STORAGE, ...args], { encoding: 'utf8', stdio: ['ignore', 'pipe', 2] }).trim();
}

const exists = (image) => spawnSync('buildah', [...STORAGE, 'inspect', '--type', 'image', image]).status === 0;

/** Makes the image, unless an earlier run has. */
function derive(name, base, change) {
  const image = `localhost/stand-in-${name}`;
  if (exists(image)) return image;
  const container = buildah('from', '--pull-never', base());
  change(container);
  buildah('commit', '--quiet', '--rm', container, image);
  return image;
}

const debian = () =>
  derive(
    'debian',
    () => 'scratch',
    (container) => {
      const files = join(CACHE, 'debian');
      if (existsSync(files)) rmSync(files, { recursive: true });
      mkdirSync(files, { recursive: true });
      execFileSync('debootstrap', ['--variant=minbase', 'bookworm', files], { stdio: ['ignore', 2, 2] });
      buildah('copy', '--quiet', container, files, '/');
      rmSync(files, { recursive: true });
      // A network with a proxy may have its own authority.
      buildah('copy', '--quiet', container, CERTIFICATES, '/usr/local/share/host.crt');
      const trusting = ['NODE_EXTRA_CA_CERTS', 'PIP_CERT'].map((name) => `--env=${name}=/usr/local/share/host.crt`);
      buildah('config', ...trusting, '--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin', container);
    },
  );

/** As Docker's own: Node and npm in /usr/local, and the user `node`. They are the ones that run this. */
const node = () =>
  derive('node', debian, (container) => {
    const npm = dirname(dirname(realpathSync(findProgram('npm'))));
    buildah('copy', '--quiet', container, realpathSync(process.execPath), '/usr/local/bin/node');
    buildah('copy', '--quiet', container, npm, '/usr/local/lib/node_modules/npm');
    const finish = 'ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm && useradd -m -u 1000 node';
    buildah('run', container, 'sh', '-c', finish);
  });

const python = () =>
  derive('python', debian, (container) => {
    buildah('run', container, 'sh', '-c', 'apt-get update && apt-get install -y --no-install-recommends python3-pip');
  });

/** Builds a target of the Dockerfile, and returns the image's name. */
export function build(target) {
  const image = `localhost/tokenwire-${target}`;
  const bases = [`--build-arg=NODE_IMAGE=${node()}`, `--build-arg=PYTHON_IMAGE=${python()}`];
  const args = [
    'build',
    '--layers',
    '--pull-never',
    ...bases,
    '-f',
    'deploy/Dockerfile',
    '--target',
    target,
    '-t',
    image,
  ];
  execFileSync('buildah', [...STORAGE, ...args, '.'], { cwd: ROOT, stdio: ['ignore', 2, 2] });
  return image;
}

/** A command outlives a buildah that is killed. Under chroot isolation, the process ID that it logs is this machine's. */
function end({ child, exited, output, stop }) {
  const pid = /"pid":(\d+)/.exec(output())?.[1];
  if (!pid || child.exitCode !== null) return stop();
  process.kill(Number(pid), 'SIGINT');
  return exited;
}

/** A container on this machine's network. `start` runs the image's entry point, and `run` any command, as its user. */
export function container(t, image) {
  const name = buildah('from', '--pull-never', image);
  const { config } = JSON.parse(buildah('inspect', name)).OCIv1;
  const started = [];
  t.teardown(async () => {
    await Promise.all(started.map(end));
    buildah('rm', name);
  });
  return {
    config,
    run: (...command) => buildah('run', name, ...command),
    start(args, options = []) {
      started.push(startProcess('buildah', [...STORAGE, 'run', ...options, name, ...config.Entrypoint, ...args]));
      return started.at(-1);
    },
  };
}
