import { execFile } from 'node:child_process';
import { cpSync, symlinkSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { fileURLToPath, pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import OpenAI from 'openai';
import t from 'tap';
import { freePort, startProcess, until } from '../support/processes.js';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';

const ROOT = fileURLToPath(new URL('../..', import.meta.url));
const INSTALL = ['install', '--prefer-offline', '--no-audit', '--no-fund', '--loglevel=error'];

/** Runs with the variable that the README sets. */
const run = (cwd, ...command) => promisify(execFile)('env', ['ONNXRUNTIME_NODE_INSTALL=skip', ...command], { cwd });

/** A new repository that holds the working tree, so that changes count before they are committed. */
async function snapshot() {
  const folder = temporaryFolder();
  const filter = (path) => !['node_modules', 'dist', '.git', '.cache'].includes(basename(path));
  cpSync(ROOT, folder, { recursive: true, filter });
  await run(folder, 'git', 'init');
  await run(folder, 'git', 'add', '.');
  await run(
    folder,
    'git',
    '-c',
    'user.name=test',
    '-c',
    'user.email=test@example.com',
    'commit',
    '--no-gpg-sign',
    '-qm',
    'Snapshot',
  );
  return folder;
}

async function serves(t, tokenwire) {
  const port = await freePort();
  const args = ['serve', '--model', tinyCheckpoint(), '--port', port, '--chat-template', 'tools'];
  const server = startProcess(tokenwire, args, { cwd: temporaryFolder() });
  t.teardown(() => server.stop());
  const url = `http://127.0.0.1:${port}`;
  await until(async () => server.child.exitCode !== null || (await fetch(`${url}/health`)).ok);
  if (server.child.exitCode !== null) throw new Error(server.output());

  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: 'none' });
  const request = { model: 'default', messages: [{ role: 'user', content: 'Hi' }], return_token_ids: true };
  const plain = await client.chat.completions.create({ ...request, max_tokens: 5, ignore_eos: true });
  t.equal(plain.choices[0].token_ids.length, 5);
  const constrained = await client.chat.completions.create({ ...request, structured_outputs: { choice: ['yes'] } });
  t.equal(constrained.choices[0].message.content, 'yes', 'the grammar library loads');
  t.match(await (await fetch(`${url}/ui`)).text(), '<title>Tokenwire</title>');
  t.equal(await server.stop('SIGTERM'), 0);
}

t.setTimeout(600_000);
t.jobs = 2;

t.test('installed globally from npm pack', { timeout: 600_000 }, async (t) => {
  const [source, prefix] = [await snapshot(), temporaryFolder()];
  symlinkSync(join(ROOT, 'node_modules'), join(source, 'node_modules'));
  const tarball = (await run(source, 'npm', 'pack', '--silent')).stdout.trim();
  await run(source, 'npm', ...INSTALL, '--global', '--prefix', prefix, `./${tarball}`);
  await serves(t, join(prefix, 'bin/tokenwire'));
});

t.test('installed into a project from a git URL', { timeout: 600_000 }, async (t) => {
  const project = temporaryFolder();
  writeFileSync(join(project, 'package.json'), '{}');
  await run(project, 'npm', ...INSTALL, `git+${pathToFileURL(await snapshot())}`);
  await serves(t, join(project, 'node_modules/.bin/tokenwire'));
});
