// The pip package installs from a wheel and from a git URL, and its core then runs without torch.
import { execFileSync } from 'node:child_process';
import { cpSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import t from 'tap';
import { temporaryFolder, tinyCheckpoint } from '../support/tiny-checkpoint.js';
import { environmentFolder } from './python.js';
import { serve } from './server.js';

const run = (cwd, command, ...args) => execFileSync(command, args, { cwd, encoding: 'utf8', stdio: 'pipe' });
const uv = (cwd, ...args) => run(cwd, join(environmentFolder('uv'), 'bin/uv'), ...args);

// A new repository that holds the working tree's package, so that changes count before they are committed.
const repository = temporaryFolder();
cpSync('python', join(repository, 'python'), { recursive: true });
run(repository, 'git', 'init');
run(repository, 'git', 'add', '.');
const author = ['-c', 'user.name=test', '-c', 'user.email=test@example.com'];
run(repository, 'git', ...author, 'commit', '--no-gpg-sign', '-m', 'Snapshot');

const wheels = temporaryFolder();
uv(repository, 'build', '--wheel', '--out-dir', wheels, 'python');
const wheel = readdirSync(wheels).find((file) => file.endsWith('.whl'));

const { url, client } = await serve(t, tinyCheckpoint());
const request = { seed: 1, max_tokens: 4 };
const { choices } = await client.completions.create({ prompt: [20, 21], ...request, return_token_ids: true });

const USE = `
import importlib.metadata, importlib.resources, importlib.util, json, sys, tokenwire
[sample] = tokenwire.Client(sys.argv[1]).generate([[20, 21]], **json.loads(sys.argv[2]))
print(json.dumps({
    "ids": sample.token_ids,
    "torch": importlib.util.find_spec("torch") is not None,
    "typed": (importlib.resources.files("tokenwire") / "py.typed").is_file(),
    "version": importlib.metadata.version("tokenwire"),
}))`;

for (const [name, source] of Object.entries({
  'a wheel': join(wheels, wheel),
  'a git URL': `tokenwire @ git+${pathToFileURL(repository)}#subdirectory=python`,
})) {
  t.test(`from ${name}`, async (t) => {
    const folder = temporaryFolder();
    uv(folder, 'venv', '--python', environmentFolder('main'), 'venv');
    uv(folder, 'pip', 'install', '--python', 'venv', source);
    const report = JSON.parse(run(folder, 'venv/bin/python', '-I', '-c', USE, url, JSON.stringify(request)));
    const { version } = JSON.parse(readFileSync('package.json'));
    t.strictSame(report, { ids: choices[0].token_ids, torch: false, typed: true, version });
  });
}
