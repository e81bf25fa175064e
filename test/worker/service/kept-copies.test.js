import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import t from 'tap';
import { baseSet } from '#proto/kept-sets.js';
import { KeptCopies } from '#worker/service/kept-copies.js';
import { temporaryFolder } from '../../support/tiny-checkpoint.js';

t.test("before a fleet's first change, refused updates do not pile up, and an earlier run's copies stay", async (t) => {
  const folder = temporaryFolder();
  const start = async (digests) => {
    const copies = new KeptCopies(folder, 'name', () => undefined);
    for (const digest of digests) await copies.make(baseSet(digest), (into) => writeFile(join(into, 'file'), digest));
    await copies.tidy();
    copies.close();
    return copies;
  };
  await start(['a']);
  const copies = await start(['b', 'c', 'd', 'e']);
  t.same(
    [...'abcde'].filter((digest) => copies.find(baseSet(digest))),
    ['a', 'd', 'e'],
  );
});
