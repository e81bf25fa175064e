import { randomBytes } from 'node:crypto';
import { existsSync, mkdirSync, readdirSync, readFileSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { Checkpoints } from '#gateway/fleet/checkpoints.js';
import { temporaryFolder } from '../../support/tiny-checkpoint.js';

function files(content, name = 'model.safetensors') {
  const path = join(temporaryFolder(), name);
  writeFileSync(path, content);
  return new Map([[name, path]]);
}

t.test('a checkpoint is a copy, named by every byte and file name', async (t) => {
  const folder = join(temporaryFolder(), 'new');
  const checkpoints = new Checkpoints(folder);
  const bytes = randomBytes(9 << 20);
  const twins = await Promise.all([checkpoints.keep(files(bytes)), checkpoints.keep(files(bytes))]);
  const { digest } = twins[0];
  t.same([twins.map(({ created }) => created).sort(), readdirSync(folder)], [[false, true], [digest]]);
  t.ok(readFileSync(join(folder, digest, 'model.safetensors')).equals(bytes));
  t.not((await checkpoints.keep(files(bytes, 'other.safetensors'))).digest, digest);
  bytes[bytes.length - 1] ^= 1;
  t.not((await checkpoints.keep(files(bytes))).digest, digest);
});

t.test('a failed copy leaves nothing behind', async (t) => {
  const folder = temporaryFolder();
  const partial = new Map([...files('a'), ['gone.safetensors', join(folder, 'gone')]]);
  await t.rejects(new Checkpoints(folder).keep(partial), { message: /could not be copied.*ENOENT/ });
  t.same(readdirSync(folder), []);
});

t.test('a checkpoint that another update has claimed is not removed', async (t) => {
  const folder = temporaryFolder();
  const checkpoints = new Checkpoints(folder);
  const [shared, alone] = [await checkpoints.keep(files('a')), await checkpoints.keep(files('b'))];
  await checkpoints.keep(files('a'));
  for (const checkpoint of [shared, alone, alone]) await checkpoints.remove(checkpoint);
  t.same(readdirSync(folder), [shared.digest]);
  await t.rejects(checkpoints.claim(alone.digest), { status: 409 });
});

t.test('pruning spares the serving checkpoint, newer ones, the one before, and what is not ours', async (t) => {
  const folder = temporaryFolder();
  const checkpoints = new Checkpoints(folder, 2);
  const digests = [];
  for (let second = 1; second <= 5; second++) {
    digests.push((await checkpoints.keep(files(`${second}`))).digest);
    utimesSync(join(folder, digests.at(-1), 'tokenwire.json'), second, second);
  }
  const others = ['notes', 'f'.repeat(64), `.tokenwire-${Date.now()}-copying`];
  for (const name of [...others, '.tokenwire-1000-abandoned']) mkdirSync(join(folder, name));
  writeFileSync(join(folder, others[1], 'tokenwire.json'), '{"format":2}');
  utimesSync(join(folder, others[1], 'tokenwire.json'), 1, 1);

  await checkpoints.prune('0'.repeat(64));
  t.ok(existsSync(join(folder, digests[0])), 'nothing is older than a checkpoint that is not there');
  await checkpoints.prune(digests[3]);
  t.same(readdirSync(folder).sort(), [...digests.slice(2), ...others].sort());
});
