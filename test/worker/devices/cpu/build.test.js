import { readdirSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { largestGap, localEngine, tokens } from '../../../support/engine-client.js';
import { temporaryFolder, tinyCheckpoint } from '../../../support/tiny-checkpoint.js';

const folder = tinyCheckpoint({ dtype: 'BF16' });

/** The real compiler, with little optimization: that takes most of a build's time, and kernels.test.js checks it. */
const quickCompiler = join(temporaryFolder(), 'quick-cc');
writeFileSync(quickCompiler, '#!/bin/sh\nexec cc "$@" -Og\n', { mode: 0o755 });

/** Starts an engine with this compiler, and returns what it logged and scored. */
async function start(compiler, options) {
  process.env.CC = compiler;
  const logged = { warnings: [] };
  const logger = {
    info: ({ operators }) => Object.assign(logged, { operators }),
    warn: (text) => logged.warnings.push(text),
  };
  const client = await localEngine(folder, { ...options, logger });
  const { scores } = await client.generate({ promptIds: tokens(1, 80), scoreFrom: 1, maxTokens: 0 });
  await client.target.close();
  return { ...logged, scores };
}

t.test('workers that start together build the operators, and later ones need no compiler', async (t) => {
  const operatorCache = join(temporaryFolder(), 'new folder');
  const [first] = await Promise.all([1, 2].map(() => start(quickCompiler, { operatorCache })));
  t.match(first, { operators: /^(amx|avx|neon|portable)/, warnings: { length: 0 } });
  const files = () => readdirSync(operatorCache).map((name) => [name, statSync(join(operatorCache, name)).mtimeMs]);
  const built = files();
  t.equal(built.length, 2);
  t.same(await start('absent-cc', { operatorCache }), first);
  t.same(files(), built);
});

t.test(
  'without a working compiler the TypeScript operators serve, and the log says how to get the fast ones',
  async (t) => {
    const { scores } = await start('cc');
    for (const [compiler, reason] of [
      ['absent-cc', /"absent-cc" was not found/],
      ['cc --no-such-flag', /"cc" failed: .*no-such-flag/],
    ]) {
      const slow = await start(compiler, { operatorCache: temporaryFolder() });
      t.match(slow, { operators: 'typescript', warnings: [reason] });
      t.match(slow.warnings[0], /apt-get install gcc/);
      t.ok(largestGap(slow.scores, scores) < 1e-4);
    }
  },
);

t.test('a build that is asked for by name is used or refused', async (t) => {
  await t.rejects(start('absent-cc', { operators: 'portable', operatorCache: temporaryFolder() }), /was not found/);
  const foreign = process.arch === 'x64' ? 'neon' : 'avx2';
  await t.rejects(start('cc', { operators: foreign }), /but this processor runs/);
});

t.test('a cache that cannot be written only costs the time to compile', async (t) => {
  const file = join(temporaryFolder(), 'file');
  writeFileSync(file, '');
  t.match(await start(quickCompiler, { operatorCache: join(file, 'cache') }), {
    operators: /^(amx|avx|neon|portable)/,
    warnings: { length: 0 },
  });
});
