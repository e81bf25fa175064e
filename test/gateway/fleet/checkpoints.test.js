import { randomBytes } from 'node:crypto';
import { chmodSync, existsSync, mkdirSync, readdirSync, readFileSync, utimesSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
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
  const twins = await Promise.all([
    checkpoints.keep(files(bytes), '/runs/1'),
    checkpoints.keep(files(bytes), '/runs/1'),
  ]);
  const { digest } = twins[0];
  t.same([twins.map(({ created }) => created).sort(), readdirSync(folder)], [[false, true], [digest]]);
  t.ok(readFileSync(join(folder, digest, 'model.safetensors')).equals(bytes));
  t.not((await checkpoints.keep(files(bytes, 'other.safetensors'), '/runs/1')).digest, digest);
  bytes[bytes.length - 1] ^= 1;
  t.not((await checkpoints.keep(files(bytes), '/runs/1')).digest, digest);
});

t.test('a failed copy leaves nothing behind', async (t) => {
  const folder = temporaryFolder();
  const partial = new Map([...files('a'), ['gone.safetensors', join(folder, 'gone')]]);
  await t.rejects(new Checkpoints(folder).keep(partial, '/runs/1'), {
    status: 400,
    message: '/runs/1/gone.safetensors is a broken link, or was deleted during the update',
  });
  t.same(readdirSync(folder), []);
});

t.test("another user's files and folders are named, with the cause", async (t) => {
  const [source, folder] = [files('a'), temporaryFolder()];
  const [path] = source.values();
  const closed = temporaryFolder();
  const modes = { [dirname(path)]: 0o755, [path]: 0, [folder]: 0o777, [closed]: 0o555 };
  for (const [each, mode] of Object.entries(modes)) chmodSync(each, mode);
  // No mode holds root back.
  if (process.geteuid() === 0) {
    process.seteuid(65_534);
    t.teardown(() => process.seteuid(0));
  }
  await t.rejects(new Checkpoints(folder).keep(source, '/runs/1'), {
    status: 400,
    message: /as user \d+, cannot read \/runs\/1\/model.safetensors \(EACCES\).*0600/,
  });
  const unwritable = /cannot write to --checkpoint-dir .* \(EACCES\)/;
  await t.rejects(new Checkpoints(closed).keep(source, '/runs/1'), { status: 500, message: unwritable });
  t.match([new Checkpoints(closed).problem(), new Checkpoints(folder).problem()], [unwritable, undefined]);
});

t.test('a checkpoint that another update has claimed is not removed', async (t) => {
  const folder = temporaryFolder();
  const checkpoints = new Checkpoints(folder);
  const [shared, alone] = [
    await checkpoints.keep(files('a'), '/runs/1'),
    await checkpoints.keep(files('b'), '/runs/1'),
  ];
  await checkpoints.keep(files('a'), '/runs/1');
  for (const checkpoint of [shared, alone, alone]) await checkpoints.remove(checkpoint);
  t.same(readdirSync(folder), [shared.digest]);
  await t.rejects(checkpoints.claim(alone), { status: 409 });
});

t.test('pruning spares the serving checkpoint, newer ones, the one before, and what is not ours', async (t) => {
  const folder = temporaryFolder();
  const checkpoints = new Checkpoints(folder, 2);
  const digests = [];
  for (let second = 1; second <= 5; second++) {
    digests.push((await checkpoints.keep(files(`${second}`), '/runs/1')).digest);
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
