import { createHash } from 'node:crypto';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import t from 'tap';
import { FileDigest, readSet, writeSet } from '#proto/kept-sets.js';
import { temporaryFolder } from '../support/tiny-checkpoint.js';

const CHUNK = 8 * 2 ** 20;
const hash = (bytes) => createHash('sha256').update(bytes).digest();
const chunksOf = (bytes) => [0, CHUNK].flatMap((at) => (at < bytes.length ? [bytes.subarray(at, at + CHUNK)] : []));
const digestOf = (bytes) => hash(Buffer.concat(chunksOf(bytes).map(hash))).toString('hex');
const long = Buffer.alloc(CHUNK + 2, 'eleven byte');

t.test("a file's digest does not depend on how its bytes come", async (t) => {
  const place = fc.constantFrom(0, 1, 70_000, CHUNK - 1, CHUNK, CHUNK + 1, CHUNK + 2);
  const property = fc.property(place, fc.array(place, { maxLength: 3 }), (length, cuts) => {
    const [bytes, digest] = [long.subarray(0, length), new FileDigest()];
    const ends = [0, ...cuts.sort((a, b) => a - b), CHUNK + 2];
    for (let at = 1; at < ends.length; at++) digest.update(bytes.subarray(ends[at - 1], ends[at]));
    return digest.hex() === digestOf(bytes);
  });
  t.doesNotThrow(() => fc.assert(property, { seed: 1, numRuns: 25 }));
});

t.test('a set is taken only whole, and stays in its folder', async (t) => {
  const files = { a: long.subarray(0, 2 ** 20 + 5), empty: Buffer.alloc(0) };
  const digest = hash(JSON.stringify(Object.entries(files).map(([name, bytes]) => [name, digestOf(bytes)]))).toString(
    'hex',
  );
  const [from, to] = [temporaryFolder(), temporaryFolder()];
  for (const [name, bytes] of Object.entries({ ...files, 'tokenwire.json': '{}' }))
    writeFileSync(join(from, name), bytes);
  const pieces = [];
  for await (const piece of readSet(from)) pieces.push(piece);
  await writeSet(to, pieces, digest);
  t.same(readdirSync(to), ['a', 'empty']);
  t.ok(readFileSync(join(to, 'a')).equals(files.a));
  for (const index of pieces.keys()) {
    await t.rejects(writeSet(temporaryFolder(), pieces.toSpliced(index, 1), digest), /do not have the digest/);
  }
  for (const file of ['../a', 'b/a', '..', 'tokenwire.json']) {
    await t.rejects(writeSet(temporaryFolder(), [{ file, data: long }], digest), /cannot name a file/);
  }
});
