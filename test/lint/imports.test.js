// The linter holds the architecture. Each example is a file that it must refuse, in a tree that is otherwise empty.
import { spawnSync } from 'node:child_process';
import { cpSync, mkdirSync, realpathSync, writeFileSync } from 'node:fs';
import { dirname, join, relative, resolve } from 'node:path';
import t from 'tap';
import { temporaryFolder } from '../support/tiny-checkpoint.js';

const RESTRICTED = {
  'gateway/ground/a.ts': '../resources/store/b.js',
  'gateway/resources/pool/a.ts': '../text/b.js',
  'gateway/resources/store/a.ts': '../pool/b.js',
  'gateway/resources/text/a.ts': '../../generation/b.js',
  'gateway/generation/settings/a.ts': '../../conversations/b.js',
  'gateway/generation/a.ts': 'fastify',
  'gateway/conversations/sessions/a.ts': '../../routes/http/b.js',
  'gateway/fleet/a.ts': '../gateway-options.js',
  'gateway/routes/a.ts': 'ioredis',
  'gateway/routes/dialects/a.ts': '../../../worker/b.js',
  'worker/a.ts': '../gateway/b.js',
  'worker/ground/onnx/a.ts': '../../devices/b.js',
  'worker/devices/cpu/a.ts': '../../architectures/b.js',
  'worker/architectures/a.ts': '../model/b.js',
  'worker/architectures/blocks/a.ts': '../../devices/device.js',
  'worker/model/a.ts': '../backends/b.js',
  'worker/model/decoder/a.ts': '../../devices/cuda/b.js',
  'worker/backends/a.ts': './engine/b.js',
  'worker/backends/engine/a.ts': '../remote/b.js',
  'worker/backends/remote/a.ts': '../engine/b.js',
  'worker/service/a.ts': '../backends/engine/b.js',
  'jinja/a.ts': '../gateway/b.js',
  'tokenizer/a.ts': '../worker/b.js',
  'proto/a.ts': '../tokenizer/b.js',
};
const CIRCLES = { 'worker/c.ts': './d.js', 'worker/d.ts': './c.js', 'cli/c.ts': './d.js', 'cli/d.ts': './c.js' };
const ALLOWED = {
  'worker/architectures/e.ts': '../devices/operators.js',
  'worker/service/e.ts': '../backends/f.js',
  'gateway/routes/e.ts': '../ground/f.js',
  'gateway/fleet/e.ts': '../resources/pool/f.js',
};

t.test('an import from a higher floor and an import circle fail, even for a type', async (t) => {
  const folder = realpathSync(temporaryFolder());
  for (const name of ['biome.json', 'package.json', 'scripts/private-members.grit']) cpSync(name, join(folder, name));
  for (const [file, target] of Object.entries({ ...RESTRICTED, ...CIRCLES, ...ALLOWED })) {
    mkdirSync(dirname(join(folder, file)), { recursive: true });
    writeFileSync(join(folder, file), `import type { T } from '${target}';\nexport type U = T[];\n`);
  }
  writeFileSync(join(folder, 'worker/g.ts'), 'export class G {\n  #g = 1;\n  g = () => this.#g;\n}\n');
  const lint = ['lint', '--vcs-enabled=false', '--reporter=github', '--max-diagnostics=none'];
  const { status, stdout } = spawnSync(resolve('node_modules/.bin/biome'), lint, { cwd: folder, encoding: 'utf8' });
  const refused = (rule) =>
    [...stdout.matchAll(new RegExp(`${rule},file=([^,]*)`, 'g'))].map(([, file]) => relative(folder, file)).sort();
  t.equal(status, 1);
  t.same(refused('noRestrictedImports'), Object.keys(RESTRICTED).sort());
  t.same(refused('plugin'), ['worker/g.ts'], 'and so does a second spelling of private members');
  t.same(refused('noImportCycles'), Object.keys(CIRCLES).sort());
});
