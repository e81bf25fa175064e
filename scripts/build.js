// Generates the gRPC codecs and compiles the source into dist/.
import { execFileSync } from 'node:child_process';
import { chmodSync, cpSync, mkdirSync, rmSync, statSync } from 'node:fs';

const run = (script, ...args) => execFileSync(process.execPath, [script, ...args], { stdio: 'inherit' });
const modified = (path) => statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;

// The declarations are written last, and take a third of the build's time.
const contract = 'proto/tokenwire/v1/worker.proto';
const inputs = [contract, 'scripts/build.js', 'package-lock.json'];
if (inputs.some((path) => modified(path) >= modified('proto/generated/worker.d.ts'))) {
  mkdirSync('proto/generated', { recursive: true });
  run(
    'node_modules/protobufjs-cli/bin/pbjs',
    ...'--target static-module --wrap esm --dts --force-long --null-semantics --root tokenwire'.split(' '),
    ...['--no-verify', '--no-convert', '--no-delimited', '--no-service', '--no-typeurl', '--no-create'],
    ...['--out', 'proto/generated/worker.js', contract],
  );
}
rmSync('dist', { recursive: true, force: true });
cpSync('proto/generated', 'dist/proto/generated', { recursive: true });
run('node_modules/typescript/bin/tsc');
// The page at /ui runs in a browser, so it has its own compiler settings.
const page = 'gateway/routes/page/browser';
run('node_modules/typescript/bin/tsc', '--project', page);
cpSync(page, `dist/${page}`, { recursive: true, filter: (path) => !/\.(ts|json)$/.test(path) });
cpSync('gateway/resources/text/tools.jinja', 'dist/gateway/resources/text/tools.jinja');
// A worker compiles the CPU's operators for its own processor.
cpSync('worker/devices/cpu/c', 'dist/worker/devices/cpu/c', { recursive: true });
chmodSync('dist/cli/main.js', 0o755);
